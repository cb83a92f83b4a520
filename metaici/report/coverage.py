"""Which stretches of a log the fit used, which it left out, and which disturbances it found there."""

from typing import NamedTuple

import numpy as np

from metaici._util.wording import duration, listed
from metaici.learners.process.findings import LogFinding
from metaici.models.description import channel_names
from metaici.report import figures
from metaici.report.verdict import Evidence

# How each kind of finding that has rows is marked in the plot.
MARKS = {"used": "used", "shutdown": "left out", "event": "left out", "step": "step of load"}
# A sentence lists at most this many places.
MOST_PLACES = 6


class Coverage(NamedTuple):
    """Sentences, and a plot of the log. The plot is empty unless it has something to mark in the model's own log."""

    sentences: list[str]
    plot: str

    @classmethod
    def of(cls, evidence: Evidence) -> "Coverage | None":
        """Return the coverage of the evidence's model, or None if its learner keeps no such record."""
        model, episodes = evidence.model, evidence.episodes
        if not (findings := model.findings()):
            return None
        if not evidence.is_own_log:  # The rows are those of another log, so they cannot be turned into times.
            return cls(["In the log that the model was fitted on:", *map(str, findings[: 3 * MOST_PLACES])], "")
        starts = np.cumsum([0, *map(len, episodes)]).tolist()

        def rows(*kinds: str) -> list[tuple[int, int]]:
            own: list[LogFinding] = [each for each in findings if each.kind in kinds]
            return sorted((starts[each.episode] + each.start, starts[each.episode] + each.stop) for each in own)

        def places(kind: str) -> str:
            times = [[duration(row * model.dt) for row in span] for span in rows(kind)]
            words = [f"at {start}" if kind == "step" else f"from {start} to {stop}" for start, stop in times]
            further = len(words) - MOST_PLACES
            return listed(words[:MOST_PLACES] + [f"{further} more"] * (further > 0))

        share = sum(stop - start for start, stop in rows("used")) / starts[-1]
        sentences = [
            f"The fit used {share:.0%} of the log: {places('used')}." if share < 0.99 else "The fit used the whole log."
        ]
        templates = {
            "shutdown": "It left out the time {}, when the measurement was far from every setpoint, as in a shutdown.",
            "event": "No plant explains what happened {}, so that counts for almost nothing.",
            "step": "An unmeasured load steps {}.",
        }
        sentences += [template.format(places(kind)) for kind, template in templates.items() if rows(kind)]
        sentences += [str(each) for each in findings if each.kind not in MARKS]
        if share >= 0.99 and not rows(*templates):
            return cls(sentences, "")
        spans = {mark: rows(*(kind for kind in MARKS if MARKS[kind] == mark)) for mark in MARKS.values()}
        y = np.concatenate([episode.y_filled[: len(episode), 0] for episode in episodes])
        return cls(sentences, figures.stretches(y, model.dt, channel_names(model)[0][0], spans))
