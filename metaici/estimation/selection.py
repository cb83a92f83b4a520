"""Deciding between two fitted models of the same data."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from metaici.estimation.levenberg_marquardt import Fit
from metaici.estimation.priors import Single
from metaici.estimation.staging import fragile
from metaici.estimation.windows import Windows
from metaici.systems.profile import Profile, leading
from metaici.systems.stability import Loop

# A held-out error lower by this much outweighs doubts about a model's behaviour.
DECISIVE = 0.15


def score(fit: Fit) -> float:
    """The held-out error, as a mean log rms; infinite for a fit that diverged."""
    return np.inf if fit.diverged else fit.residuals.held_size


def forecast(fit: Fit) -> float:
    """The `score` when each window's first state is fitted to its first fifth alone."""

    def opened(batch: Windows) -> Windows:
        early = (5 * np.arange(batch.role.shape[1]) <= np.maximum(batch.drive.steps, 50)[:, None])[..., None]
        return batch._replace(role=np.where(early, batch.scored, 2 * (batch.role == 2)).astype(np.int8))

    problems = [replace(problem, batches=[opened(batch) for batch in problem.batches]) for problem in fit.problems]
    blind = replace(fit, problems=problems).settled(fit.weighting, 5)
    return score(blind) if blind.residuals.held_rows else score(fit)


def beats(larger: Fit, smaller: Fit, margins: float = 1.0) -> bool:
    """Whether the larger model is worth its size."""
    if larger.diverged or smaller.diverged:
        return not larger.diverged
    new, old = larger.residuals, smaller.residuals
    held_gain, trained_gain = old.held_size - new.held_size, old.size - new.size
    # A further state has a free start in every window, which soaks up slow noise around the held-out rows too.
    if added := larger.problems[0].order - smaller.problems[0].order:
        held_gain = (min if added > 0 else max)(held_gain, forecast(smaller) - forecast(larger))
    # A linear plant has so few weights that the trained rows can vouch for it (Schwarz's criterion).
    samples = 3 * np.sqrt(old.independent * new.independent)
    price = max(1, len(larger.form.theta) - len(smaller.form.theta)) * np.log(samples + 2)
    if _is_linear(larger) and 2 * trained_gain * samples > price:
        return held_gain > 0.005 * margins
    # A gain on the trained rows that the held-out ones do not share is overfitting.
    margin = margins * max(new.margin, old.margin)
    return held_gain > max(margin, min(margin + 0.2 * (trained_gain - held_gain), DECISIVE * max(1.0, margins)))


def _is_linear(fit: Fit) -> bool:
    return getattr(fit.form.operator, "features", None) == 0


def is_white(fit: Fit) -> bool:
    """Whether the errors have no memory left for a further state to explain."""
    return not fit.diverged and fit.residuals.correlation_time < 1.3


@dataclass(frozen=True, eq=False)
class Candidate:
    """A fitted plant, and the linear plant that it grew from."""

    fit: Fit[Single]
    linear: Fit[Single]

    def improves_on(self, old: "Candidate", margins: float = 1.0) -> bool:
        """Whether to prefer it to an earlier one. The held-out error decides, unless one of them misbehaves."""
        if _is_linear(self.fit) and not _is_linear(old.fit):  # One more state is less than a tanh layer.
            return not old.improves_on(self, margins)
        # With a tanh layer, each further state is also a further way to extrapolate badly.
        margins += 0.5 * max(0, self.fit.problems[0].order - old.fit.problems[0].order) * (not _is_linear(old.fit))
        if not beats(self.fit, old.fit, margins):
            return old.runs_away and not self.runs_away
        if self.runs_away or old.runs_away:
            return old.runs_away
        hunts = self._loop and old._loop and self._loop.spectral_radius > 1 > old._loop.spectral_radius
        drifts = old._open_loop_miss < 0.2 and self._open_loop_miss > 2 * old._open_loop_miss + 0.02
        return not (hunts or drifts) or score(self.fit) < score(old.fit) - DECISIVE

    @cached_property
    def runs_away(self) -> bool:
        """Whether its loop diverges on its data, or when it runs on past them."""
        return self.fit.diverged or (fragile(self.fit) if self._loop is None else self._loop.diverges())

    @cached_property
    def _loop(self) -> Loop | None:
        plant, controller = self.fit.weights[0].system, leading(self.fit.problems[0].table.episodes).controller
        profile = Profile.of(plant, self.fit, tuned=False)
        return None if controller is None else Loop(plant, controller, profile.setpoint, profile)

    @cached_property
    def _open_loop_miss(self) -> float:
        """The rms error under the logged u, as a share of y's spread. It is small only if the disturbances are."""
        problem, ny = self.fit.problems[0], len(self.fit.form.constants["y_scale"])
        opened = [b._replace(drive=b.drive._replace(closed=np.zeros_like(b.drive.closed))) for b in problem.batches]
        loss = replace(self.fit, problems=[replace(problem, batches=opened)]).residuals.loss
        return float(np.max(np.sqrt(loss[:ny]) / self.fit.variation[:ny]))
