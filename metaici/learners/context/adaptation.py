"""`Context`'s adaptation: a plant as a member of the family or, where the data say otherwise, outside it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.special

from metaici.estimation.comparison import advantage, best_of, improvements, probabilities
from metaici.estimation.diagnostics import can_simulate, controllers_are_exact
from metaici.estimation.fit import Fit
from metaici.estimation.posterior import embed, greatest_gain, mixture, square_root, with_posterior
from metaici.estimation.prediction import can_predict
from metaici.estimation.priors import Member
from metaici.estimation.residuals import rough_weighting
from metaici.estimation.shooting import MultipleShooting
from metaici.estimation.staging import best_predictor, require_convergence, window_lengths
from metaici.estimation.windows import Table
from metaici.learners.context.cross_validation import GAUGE_STD, WIDTHS, MarginalCost, error_at
from metaici.learners.context.dead_times import dead_time_move, scan_dead_times
from metaici.learners.context.linear import other_loads
from metaici.operators.state_space import StateSpace
from metaici.operators.weights import Weights

# How far -2 log evidence must fall before a plant may leave the family.
RELEASE_EVIDENCE = 20.0
# A plant is outside if leaving the family lowers its log rms error by this much, or if its z is this unlikely.
OUTSIDE_GAIN = 0.1
OUTSIDE_CHANCE = 1e-3
# The sources, and the dead times among theirs, that are tried as a start.
STARTS = 6


class Adapted(NamedTuple):
    """A member of the family, and the fit that grew from it when its weights were freed by `width`."""

    member: Fit[Member]
    fit: Fit[Member]
    width: float


class Outcome(NamedTuple):
    """An adapted plant, the members under other dead times that are as plausible, and any reason why it is outside."""

    adaptation: "Adaptation"
    best: Adapted
    rivals: list[tuple[Fit[Member], float]]
    outside: str

    @property
    def fit(self) -> Fit[Member]:
        """The fit of the adapted plant."""
        return self.best.fit

    def weights(self) -> Weights:
        """Return the weights with their posterior, and with the rivals as alternatives."""
        found = [(self.best, 1.0), *((self.adaptation.refine(member), weight) for member, weight in self.rivals)]
        by_fit = {id(adapted.fit): adapted for adapted, _ in found}
        shares = probabilities([(adapted.fit, weight) for adapted, weight in found])
        return mixture([(share, self.adaptation.posterior(by_fit[id(fit)])) for share, fit in shares])


def adapt(prior: Weights, table: Table) -> Outcome:
    """Adapt by the family's own criterion, or by the prediction error if the plant has a load or an unknown loop."""
    if not can_predict(table):
        return Adaptation(prior, table, False).outcome()
    if prior.noise_model is not None or not controllers_are_exact(table):
        return Adaptation(prior, table, True).outcome()
    simulated = Adaptation(prior, table, False).outcome()
    if simulated.fit.is_white or simulated.best.member.residuals.excess(prior.learned["noise"]) < 1.3:
        return simulated
    predicted = Adaptation(prior, table, True).outcome()
    return simulated if can_simulate(predicted.fit) and advantage(simulated.fit, predicted.fit) > 0 else predicted


@dataclass(frozen=True, eq=False)
class Adaptation:
    """A prior of `Context`, the data of one more plant, and whether the criterion is the prediction error."""

    prior: Weights
    table: Table
    predicted: bool

    def outcome(self) -> Outcome:
        """Return the best member, with its weights freed as far as the evidence asks."""
        longest = int(self.table.steps.max()) // 3 * isinstance(self.prior.operator, StateSpace)
        known = np.unique(self.prior.learned["dead_times"], axis=0)
        picks = known[np.linspace(0, len(known) - 1, min(STARTS, len(known))).round().astype(int)]
        usual = best_of(map(self.member, picks[picks.max(axis=1) <= max(longest, picks.max(axis=1).min())]))
        rivals = []
        if len(known) > 1:
            rivals = scan_dead_times(usual := improvements(usual, [dead_time_move(longest)])[-1], longest)[1:]
        found = self.refine(usual)
        if len(known) == 1 and self._excess(usual) > 1.3:
            # Other misfits can pass for dead time, so it must do better than they do.
            member = improvements(usual, [dead_time_move(longest)])[-1]
            if member is not usual and advantage((delayed := self.refine(member)).fit, found.fit) > 0:
                found = delayed
        freed = found.member is not usual or found.width > 0
        unexplained = found.fit.diverged or min(self._excess(found.fit), found.fit.residuals.correlation_time) > 3
        gained = freed and _size(found.fit) < _size(usual) - OUTSIDE_GAIN
        z, outside = found.member.point.z, ""
        if self._excess(usual) > 1 and (unexplained or gained):
            outside = "no member of the family explains its data"
        elif z.size and scipy.special.chdtrc(len(z), z @ z) < OUTSIDE_CHANCE:
            outside = "it lies far beyond the source plants"
        return Outcome(self, found, rivals, outside)

    def member(self, dead_times: np.ndarray) -> Fit[Member]:
        """Fit a member of the family under these dead times, from the source that suits the data best."""
        form = self.prior.with_dead_times(dead_times)
        if self.predicted:
            fit = self._from_nearest(form, best_predictor(form, self.table)).minimise(20, 3e-4)
            return improvements(fit, [other_loads])[-1]

        def in_stages(lengths: list[int]) -> Fit[Member]:
            start = self._from_nearest(form, MultipleShooting.of(form, self.table, lengths[0]))
            return start.minimise_in_stages(lengths, 20)

        lengths = window_lengths(form, self.table)
        whole = in_stages(lengths[-1:])
        return whole if len(lengths) == 1 or self._excess(whole) < 1.2 else best_of([whole, in_stages(lengths)])

    def _from_nearest(self, form: Weights, problem: MultipleShooting) -> Fit[Member]:
        learned, weighting = self.prior.learned, rough_weighting(self.table.variation)
        basis, problem = learned["basis"] * learned["scale"], problem.with_best_starts(form, weighting)
        starts = far_apart(learned["sources"], STARTS) / learned["scale"]
        z = min(starts, key=lambda z: problem.costs(form.at(form.theta + basis @ z), weighting).sum())
        return Fit(form, Member(form.theta, basis, z), [problem], self._greatest_gain, damping=1e-6)

    @property
    def _greatest_gain(self) -> np.ndarray | float:
        """The cap on each channel's weight. Innovations have none, as their size may well differ from the sources'."""
        return np.inf if self.predicted else greatest_gain(self.prior)

    def refine(self, member: Fit[Member]) -> Adapted:
        """Return the member with the other weights freed as far as the evidence asks.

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
            if round_ and not self.predicted:
                gain = np.minimum(gain, (errors.variance * learned["memory"]) ** -0.5)
            elif not self.predicted:
                gain = np.where(learned["noise"] > 0, greatest_gain(self.prior), gain) * errors.active
            normal = fit.normals(np.array([gain, knee]))[0]
            pull = normal.gradient - normal.matrix @ (fit.point.thetas[0] - self.prior.theta)
            costs = MarginalCost.of(normal.matrix, pull, known).costs(learned["release"], WIDTHS)
            clear = costs.min() < costs[0] - RELEASE_EVIDENCE
            wanted = float(WIDTHS[costs.argmin()]) if clear else usual
            if width / 1.5 < wanted < 1.5 * width and (round_ != 1 or not clear):
                break
            start = replace(fit if clear else member, least_gain=0.0 if round_ else gain)
            fit, width = replace(self._within(start, known, wanted), least_gain=0.0), wanted
        return Adapted(member, fit, width * (width > usual))

    def _excess(self, fit: Fit[Member]) -> float:
        """Return the ratio of the fit's rms error to that of the sources."""
        return fit.residuals.excess(self.prior.learned["noise"])

    def posterior(self, found: Adapted) -> Weights:
        """Return the weights with their posterior. It holds W and b, so that the plant is linear in what is drawn."""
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
        return with_posterior(fit, root, float(self.prior.learned["memory"]))

    def _error(self, member: Fit[Member]) -> np.ndarray:
        return error_at(self.prior.learned["error"], member.point.z * self.prior.learned["scale"])

    def _root(self, covariance: np.ndarray) -> np.ndarray:
        return embed(square_root(covariance), self.prior.learned["adaptable"], len(self.prior.theta))

    def _within(self, fit: Fit[Member], known: np.ndarray, width: float) -> Fit[Member]:
        """Minimise under the prior N(mean, known known' + width^2 diag(release^2))."""
        root = np.transpose(np.linalg.qr(np.vstack([known.T, np.diag(width * self.prior.learned["release"])]), "r"))
        z = np.linalg.solve(root, fit.point.thetas[0] - self.prior.theta)
        return replace(fit, point=Member(self.prior.theta, root, z), damping=1e-7).minimise(40, 2 * fit.tolerance)


def _size(fit: Fit) -> float:
    return np.inf if fit.diverged else fit.residuals.size


def far_apart(points: np.ndarray, count: int) -> np.ndarray:
    """Return `count` points: the one nearest the origin, and then each time the one furthest from those chosen."""
    chosen, distance = [np.linalg.norm(points, axis=1).argmin()], np.full(len(points), np.inf)
    while len(chosen) < min(count, len(points)) and points.size:
        distance = np.minimum(distance, np.linalg.norm(points - points[chosen[-1]], axis=1))
        chosen.append(distance.argmax())
    return points[chosen]
