"""A progress bar that appears only when work turns out to be long."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tqdm.auto import tqdm


@dataclass(frozen=True)
class Progress:
    """A stretch of a bar, from `start` to `end` of the whole. Without a bar it does nothing."""

    bar: tqdm | None = None
    start: float = 0.0
    end: float = 1.0

    def part(self, start: float, end: float) -> "Progress":
        """The stretch between two fractions of this one."""
        span = self.end - self.start
        return Progress(self.bar, self.start + start * span, self.start + end * span)

    def report(self, fraction: float = 0.0, text: str | None = None) -> None:
        """Move to `fraction` of this stretch, never backwards."""
        if self.bar is not None:
            if text is not None:
                self.bar.set_postfix_str(text, refresh=False)
            self.bar.update(max(0.0, min(self.part(0, fraction).end, 1.0) - self.bar.n))


SILENT = Progress()


@contextmanager
def progress_bar(title: str, show: bool) -> Iterator[Progress]:
    """A bar on standard error, shown after the first second. The time left is from the mean pace so far."""
    if not show:
        yield SILENT
        return
    layout = "{l_bar}{bar}| {elapsed}, about {remaining} left{postfix}"
    with tqdm(desc=title, total=1.0, delay=1.0, mininterval=0.5, miniters=0, smoothing=0, bar_format=layout) as bar:
        progress = Progress(bar)
        yield progress
        progress.report(1.0, "done")
