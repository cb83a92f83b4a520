"""A progress bar that appears only when work turns out to be long."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tqdm.auto import tqdm


@dataclass(frozen=True)
class Progress:
    """The part of a progress bar, from `start` to `end`, that one stage of the work fills. `bar` may be None."""

    bar: tqdm | None = None
    start: float = 0.0
    end: float = 1.0

    def part(self, start: float, end: float) -> "Progress":
        """Return the sub-range of this progress range between the fractions `start` and `end`."""
        span = self.end - self.start
        return Progress(self.bar, self.start + start * span, self.start + end * span)

    def report(self, fraction: float = 0.0, text: str | None = None) -> None:
        """Advance the bar to `fraction` of this range, and show `text` beside it. The bar never moves backwards."""
        if self.bar is not None:
            if text is not None:
                self.bar.set_postfix_str(text, refresh=False)
            self.bar.update(max(0.0, min(self.part(0, fraction).end, 1.0) - self.bar.n))


SILENT = Progress()


@contextmanager
def progress_bar(title: str, show: bool) -> Iterator[Progress]:
    """Open a progress bar on standard error, which appears only if the work lasts longer than a second."""
    if not show:
        yield SILENT
        return
    layout = "{l_bar}{bar}| {elapsed}, about {remaining} left{postfix}"
    with tqdm(desc=title, total=1.0, delay=1.0, mininterval=0.5, miniters=0, smoothing=0, bar_format=layout) as bar:
        progress = Progress(bar)
        yield progress
        progress.report(1.0, "done")
