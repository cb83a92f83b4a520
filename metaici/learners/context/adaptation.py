"""`Context`'s adaptation: a plant as a member of the family or, where the data say otherwise, outside it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.special

from metaici.data.episode import Episode
from metaici.estimation.levenberg_marquardt import Fit
from metaici.estimation.posterior import embedded, greatest_gain, posterior, square_root
from metaici.estimation.priors import Member
from metaici.estimation.residuals import rough_weighting
from metaici.estimation.shooting import MultipleShooting
from metaici.estimation.staging import require_convergence, stages
from metaici.estimation.windows import Table
from metaici.learners.context.cross_validation import GAUGE_STD, WIDTHS, Remainder, error_at
from metaici.operators.contract import Weights
from metaici.operators.state_space import StateSpace

# How far -2 log evidence must fall before a plant may leave the family.
RELEASE_EVIDENCE = 20.0
# A plant is outside if leaving the family lowers its log rms error by this much, or if its z is this unlikely.
OUTSIDE_GAIN = 0.1
OUTSIDE_CHANCE = 1e-3
# The sources that are tried as a start.
STARTS = 6


class Adapted(NamedTuple):
    """A member of the family, and the fit that grew from it when its weights were freed by `width`."""

    member: Fit[Member]
    fit: Fit[Member]
    width: float


@dataclass(frozen=True, eq=False)
class Adaptation:
    """A prior of `Context`, and the data of one more plant."""

    prior: Weights
    task: list[Episode]

    def best(self) -> tuple[Adapted, str]:
        """The adapted plant and, if it is outside the family, the reason for saying so."""
        usual = self.member()
        found = self.refined(usual)
        if self._excess(usual) > 1.3 and (member := self.with_best_delay(usual)) is not usual:
            independent = len(self._table.y) / self.prior.learned["memory"]
            if _size(member) < _size(usual) - 4 / independent:
                # Other misfits can pass for dead time, so it must do better than they do.
                delayed = self.refined(member)
                if _size(delayed.fit) < _size(found.fit) + (0.02 if delayed.width < found.width else -0.02):
                    found = delayed
        freed = found.member is not usual or found.width > 0
        unexplained = found.fit.diverged or min(self._excess(found.fit), found.fit.residuals.correlation_time) > 3
        gained = freed and _size(found.fit) < _size(usual) - OUTSIDE_GAIN
        if self._excess(usual) > 1 and (unexplained or gained):
            return found, "no member of the family explains its data"
        z = found.member.point.z
        if z.size and scipy.special.chdtrc(len(z), z @ z) < OUTSIDE_CHANCE:
            return found, "it lies far beyond the source plants"
        return found, ""

    def member(self, delay: int | None = None) -> Fit[Member]:
        """The best member of the family, from the source that suits the data best. `delay` replaces the prior's."""
        form = self.prior
        if delay is not None:
            form = replace(form, operator=replace(form.operator, delay=delay))  # type: ignore[type-var]
        lengths = stages(form, self.task)
        whole = self._from_nearest(form, lengths[-1:])
        if len(lengths) == 1 or self._excess(whole) < 1.2:
            return whole
        return min(whole, self._from_nearest(form, lengths), key=_size)

    def _from_nearest(self, form: Weights, lengths: list[int]) -> Fit[Member]:
        learned, weighting = self.prior.learned, rough_weighting(self._table.variation)
        basis, problem = learned["basis"] * learned["scale"], MultipleShooting.of(form, self._table, lengths[0])
        problem = problem.settle(form, weighting)
        starts = far_apart(learned["sources"], STARTS) / learned["scale"]
        z = min(starts, key=lambda z: problem.costs(form.at(form.theta + basis @ z), weighting).sum())
        fit = Fit(form, Member(form.theta, basis, z), [problem], greatest_gain(self.prior), damping=1e-6)
        return fit.staged(lengths, 20)

    def refined(self, member: Fit[Member]) -> Adapted:
        """The member with the other weights freed as far as the evidence asks.

        A misfit passes for noise and so hides itself. The first round therefore takes the noise to be no more
        than the sources'. Later ones see what is left of it, and may take the release back.
        """
        if member.diverged:
            return Adapted(member, member, 0.0)
        learned, usual = self.prior.learned, float(WIDTHS[0])
        known = np.hstack([member.point.root, self._root(self._error(member))])
        fit, width = self._within(member, known, usual), usual
        for round_ in range(5):
            if fit.diverged:
                break
            (gain, knee), errors = fit.residuals.weighting, fit.residuals
            if round_:
                gain = np.minimum(gain, (errors.variance * learned["memory"]) ** -0.5)
            else:
                gain = np.where(learned["noise"] > 0, greatest_gain(self.prior), gain) * errors.active
            normal = fit.normals(np.array([gain, knee]))[0]
            pull = normal.gradient - normal.matrix @ (fit.point.thetas[0] - self.prior.theta)
            costs = Remainder.of(normal.matrix, pull, known).costs(learned["release"], WIDTHS)
            clear = costs.min() < costs[0] - RELEASE_EVIDENCE
            wanted = float(WIDTHS[costs.argmin()]) if clear else usual
            if width / 1.5 < wanted < 1.5 * width and (round_ != 1 or not clear):
                break
            start = replace(fit if clear else member, least_gain=0.0 if round_ else gain)
            fit, width = replace(self._within(start, known, wanted), least_gain=0.0), wanted
        return Adapted(member, fit, width * (width > usual))

    def _excess(self, fit: Fit[Member]) -> float:
        """The rms error over the sources', in a typical channel."""
        return fit.residuals.excess(self.prior.learned["noise"])

    def with_best_delay(self, member: Fit[Member]) -> Fit[Member]:
        """The member under the dead time that suits the data best."""
        if not isinstance(self.prior.operator, StateSpace):
            return member
        own, best = self.prior.operator.dead_time(), member
        longest = max(episode.steps for episode in self.task)
        for direction in (1, -1):
            delay = own
            while 0 <= (delay := delay + direction * max(1, abs(delay - own) // 3)) <= longest // 3:
                other = self.member(delay)
                if _size(other) < _size(best) - 0.01:
                    best = other
                elif abs(delay - own) > 1 and (not best.diverged or abs(delay - own) > 8):
                    break
        return best

    def weights(self, found: Adapted) -> Weights:
        """The fit with its posterior. W and b are held there, so that the plant is linear in what is drawn."""
        member, fit, width = found
        require_convergence(fit)
        a, release = self.prior.learned["adaptable"], self.prior.learned["release"]
        basis = member.point.root[a]
        root = self._root(basis @ basis.T + self._error(member) + np.diag((width * release[a]) ** 2))
        # The basis may turn the hidden coordinates. In a draw, other weights must give that effect instead.
        held = np.flatnonzero(release == GAUGE_STD)
        if len(held):
            free, matrix = np.setdiff1d(a, held), fit.normals()[0].matrix
            ridged = matrix[free][:, free] + np.diag(release[free] ** -2.0)
            root[free] += np.linalg.solve(ridged, matrix[free][:, held] @ root[held])
            root[held] = 0.0
        return replace(fit.weights[0], learned=posterior(fit, root, float(self.prior.learned["memory"])))

    @cached_property
    def _table(self) -> Table:
        return Table.of(self.task, self.prior.operator.kind == "loop")

    def _error(self, member: Fit[Member]) -> np.ndarray:
        return error_at(self.prior.learned["error"], member.point.z * self.prior.learned["scale"])

    def _root(self, covariance: np.ndarray) -> np.ndarray:
        return embedded(square_root(covariance), self.prior.learned["adaptable"], len(self.prior.theta))

    def _within(self, fit: Fit[Member], known: np.ndarray, width: float) -> Fit[Member]:
        """Minimise under the prior N(mean, known known' + width^2 diag(release^2))."""
        root = np.transpose(np.linalg.qr(np.vstack([known.T, np.diag(width * self.prior.learned["release"])]), "r"))
        z = np.linalg.solve(root, fit.point.thetas[0] - self.prior.theta)
        return replace(fit, point=Member(self.prior.theta, root, z), damping=1e-7).minimised(40, 2e-3)


def _size(fit: Fit) -> float:
    return np.inf if fit.diverged else fit.residuals.size


def far_apart(points: np.ndarray, count: int) -> np.ndarray:
    """The point nearest the origin, and then each time the one furthest from those chosen."""
    chosen, distance = [np.linalg.norm(points, axis=1).argmin()], np.full(len(points), np.inf)
    while len(chosen) < min(count, len(points)) and points.size:
        distance = np.minimum(distance, np.linalg.norm(points - points[chosen[-1]], axis=1))
        chosen.append(distance.argmax())
    return points[chosen]
