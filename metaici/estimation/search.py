"""Choosing the order, the dead time and the nonlinearity of a `StateSpace` plant on held-out data.

Orders are tried upwards. At each, linear plants are fitted from several starts and the best is given a tanh
layer. A larger model is kept only if it lowers the held-out closed-loop error by a clear margin.
"""

from dataclasses import dataclass, replace

import numpy as np

from metaici._util.errors import ADVICE, FitError
from metaici._util.progress import SILENT, Progress
from metaici.data.episode import Episode
from metaici.estimation import starts
from metaici.estimation.levenberg_marquardt import Fit
from metaici.estimation.priors import Single
from metaici.estimation.selection import Candidate, beats, is_white, score
from metaici.estimation.shooting import MultipleShooting
from metaici.estimation.staging import begin, followed, stages
from metaici.estimation.windows import Table
from metaici.operators.contract import Weights
from metaici.operators.state_space import FEATURES, StateSpace

DELAYS = (0, 1, 2, 3, 4, 6, 8, 11, 15, 20, 27, 36, 48, 64, 85)
SMOOTHING = (1, 5, 15, 45, 135)
# RK4 follows a pole faithfully only while |log z| is below about this.
RK4_REACH = 1.2
# With fewer rows, those that are held out cannot vouch for a tanh layer.
FEWEST_FOR_TANH = 32

# For a least-squares start: the states of each output, the smoothing and the dead time.
Recipe = tuple[np.ndarray, int, int]


def _simplest(candidates: list[Candidate]) -> Candidate:
    """The first, unless a later one improves on it."""
    best, *others = candidates
    for other in others:
        best = other if other.improves_on(best) else best
    return best


def _paid_off(linear: Fit[Single], lower: Fit[Single], chosen: list[Candidate]) -> bool:
    if is_white(chosen[-1].fit) and not beats(linear, chosen[-1].fit, 0):
        return False
    return score(linear) < score(lower) - linear.residuals.margin or linear.residuals.size < lower.residuals.size - 0.2


@dataclass(frozen=True)
class Search:
    """The search for one task. Settings that `wanted` fixes are not searched."""

    wanted: StateSpace
    form: Weights
    table: Table
    seed: int

    @classmethod
    def of(cls, wanted: StateSpace, constants: dict[str, np.ndarray], task: list[Episode], seed: int) -> "Search":
        blank = StateSpace(features=0, delay=0, method="euler", input_features=False, rates=False)
        return cls(wanted, Weights(blank, {}, constants), Table.of(task), seed)

    def best(self, progress: Progress) -> Candidate:
        """The chosen model, fitted without the held-out rows."""
        chosen: list[Candidate] = []
        orders, lower, misses = self.orders(), None, 0
        for i, order in enumerate(orders):
            part = progress.part(0.8 * i / len(orders), 0.8 * (i + 1) / len(orders))
            part.report(0, f"order {order}")
            if not (linears := self.linear(order, lower, part.part(0, 0.4))):
                continue
            found = [] if self.wanted.features else [self.plain(linears[-1])]
            # tanh is dear, so it is spent only where the new state has already paid off in the linear plant.
            if self.wanted.features or lower is None or _paid_off(linears[-1], lower, chosen):
                found += self.nonlinear(linears, bool(self.wanted.input_features), part.part(0.4, 1))
            lower, candidate = linears[-1], _simplest(found)
            if not chosen or candidate.improves_on(chosen[-1]):
                chosen, misses = [*chosen, candidate], 0
            else:
                misses += 1
            # An output may need a state that shows its worth only once the others have theirs.
            if misses >= max(2, self.table.y.shape[1]):
                break
            # With many rows, a further state can pay off although it is too faint to colour the errors.
            if is_white(chosen[-1].fit) and (misses or len(self.table.y) < 3000):
                break
        if not chosen or chosen[-1].fit.diverged:
            raise FitError(
                f"No model could be fitted: every start diverged, or the episodes are too short for the order. {ADVICE}"
            )
        return self.with_input_features(chosen, progress.part(0.8, 1))

    def reconsidered(self, plant: Candidate, progress: Progress) -> Candidate:
        """A linear plant that was chosen on less data, unless these can vouch for a tanh layer."""
        if self.wanted.features is not None or plant.fit is not plant.linear or is_white(plant.fit):
            return plant
        progress.report(0, "more data")
        linear = followed(plant.fit.weights[0], self.table.episodes, hold_out=True)
        if linear.diverged:
            return plant
        linear = linear.minimised(20, 1e-3)
        (other,) = self.nonlinear([linear], bool(self.wanted.input_features), progress)
        return other if other.improves_on(Candidate(linear, linear)) else plant

    def with_input_features(self, chosen: list[Candidate], progress: Progress) -> Candidate:
        """The last of `chosen`, unless u belongs in the tanh layer. Such a plant may then need fewer states.

        It takes a triple margin, because these models extrapolate worse.
        """
        best = chosen[-1]
        if self.wanted.input_features is not None:
            return best
        progress.report(0, "nonlinear input")
        for i, earlier in enumerate(chosen[:-3:-1]):
            for other in self.nonlinear([earlier.linear], True, progress.part(i / 2, (i + 1) / 2)):
                if not best.improves_on(other) if i else other.improves_on(best, 3):
                    best = other
            if best is chosen[-1]:
                break
        return best

    def orders(self) -> list[int]:
        ny, longest = self.table.y.shape[1], max(episode.steps for episode in self.table.episodes)
        if self.wanted.order is not None or self.wanted.rates:
            return [self.wanted.order or 2 * ny]
        depth = min(4 if ny == 1 else 3, max(1, longest // 4))
        return list(range(ny, min(depth * ny, ny + 8) + 1))

    def delays(self) -> list[int]:
        if self.wanted.delay is not None:
            return [self.wanted.delay]
        steps = [episode.steps for episode in self.table.episodes]
        return [delay for delay in DELAYS if 8 * delay <= np.average(steps, weights=steps)]

    def linear(self, order: int, lower: Fit[Single] | None, progress: Progress) -> list[Fit[Single]]:
        """The best linear plant of this order without dead time and then, if it is better, the best with.

        `lower` is the best of the order below.
        """
        ny, least = self.table.y.shape[1], self.delays()[0]
        even = order // ny + (np.arange(ny) < order % ny)
        shares = [np.roll(even, shift) for shift in range(min(ny, 3) if order % ny else 1)]
        widths = [width for width in SMOOTHING if width == 1 or width * self.form.constants["h"] < 4]
        screened = self.screened([(share, width, least) for share in shares for width in widths])
        candidates = [fit for fit, _ in screened[:2]]
        if screened:
            share, width, _ = screened[0][1]
            candidates += [fit for fit, _ in self.screened([(share, width, d) for d in self.delays()[1:]])[:1]]
        if lower is not None:
            below = lower.weights[0]
            for pole in (-0.1, -min(3.0, 0.5 / float(self.form.constants["h"]))):
                grown = starts.extended(starts.linear_part(below), pole, self.seed)
                candidates.append(begin(starts.reshaped(below, grown), self.table))
        fits = []
        for i, candidate in enumerate(candidates):
            progress.report(i / len(candidates))
            fits.append(self.trained(candidate, 25))
        fits = [fit for fit in fits if not fit.diverged] or self.from_a_stable_start(order, least)
        fits.sort(key=lambda fit: fit.residuals.size)
        found = [fit for fit in fits if fit.form.operator.dead_time() == least][:1]
        if fits:
            delayed = [fit.residuals.size for fit in fits if fit.form.operator.dead_time() != least]
            promising = min(delayed, default=-np.inf) < fits[0].residuals.size + 0.05
            best = self.with_best_delay(fits[0]) if promising else fits[0]
            if best.form.operator.dead_time() == least:
                found = [best]
            elif not found or beats(best, found[0]):
                found.append(best)
        return [self.standardised(fit.minimised(60, 1e-4)) for fit in found]

    def from_a_stable_start(self, order: int, delay: int) -> list[Fit[Single]]:
        """Straight on whole episodes. Under a slow disturbance, short windows can lead to an unstable plant."""
        first = replace(self.form.operator, order=order).setup([self.table.episodes], self.seed)[0]  # type: ignore[type-var]
        weights = starts.reshaped(self.form, np.column_stack([first[name] for name in ("A", "B", "c")]), delay=delay)
        fit = followed(weights, self.table.episodes, hold_out=True)
        return [] if fit.diverged else [fit.minimised(40, 1e-3)]

    def screened(self, recipes: list[Recipe]) -> list[tuple[Fit[Single], Recipe]]:
        """The least-squares start of each recipe, the best on short windows first."""
        found = []
        for orders, width, delay in recipes:
            if (linear := starts.regressed(self.form, self.table, orders, width, delay)) is not None:
                weights = starts.reshaped(self.form, linear, delay=delay)
                # All on the same windows, or their errors could not be compared.
                length = stages(starts.reshaped(self.form, linear), self.table.episodes)[0]
                fit = Fit(weights, Single.at(weights), [MultipleShooting.of(weights, self.table, 2 * length, True)])
                found.append((fit.settled(iterations=2), (orders, width, delay)))
        return sorted((pair for pair in found if not pair[0].diverged), key=lambda pair: pair[0].residuals.size)

    def with_best_delay(self, fit: Fit[Single]) -> Fit[Single]:
        """Climb to the neighbouring dead times while the error falls."""
        allowed = range(self.delays()[0], self.delays()[-1] + 1)
        tried = {fit.form.operator.dead_time()}
        stride = max(1, fit.form.operator.dead_time() // 4)
        while stride:
            centre = fit.form.operator.dead_time()
            for delay in (centre - stride, centre + stride):
                if delay in allowed and delay not in tried:
                    tried.add(delay)
                    weights = starts.reshaped(fit.form, starts.linear_part(fit.weights[0]), delay=delay)
                    other = self.trained(begin(weights, self.table), 10)
                    if not other.diverged and other.residuals.size < fit.residuals.size - 0.003:
                        fit = other
                        break
            else:
                stride //= 2
        return fit

    def standardised(self, fit: Fit[Single]) -> Fit[Single]:
        """The same linear plant, with hidden states of unit size for the tanh layer to work on."""
        problem, weights, units = fit.problems[0], fit.weights[0], self.form.constants
        matrix, shift = starts.standardising(weights, problem.states(weights))
        moved = starts.reshaped(weights, starts.transformed(starts.linear_part(weights), matrix, shift))
        ny, first = len(units["y_scale"]), problem.starts.copy()
        scaled = np.hstack([(first[:, :ny] - units["y_offset"]) / units["y_scale"], first[:, ny:]])
        first[:, ny:] = (scaled @ matrix.T + shift)[:, ny:]
        return Fit(moved, Single.at(moved), [replace(problem, starts=first)])

    def plain(self, linear: Fit[Single]) -> Candidate:
        """The linear plant under the step that was asked for."""
        if self.wanted.method == "rk4" or self.wanted.rates:
            return Candidate(self.trained(self.layered(linear, self.methods(linear)[0], 0, False), 25), linear)
        return Candidate(linear, linear)

    def nonlinear(self, linears: list[Fit[Single]], input_features: bool, progress: Progress) -> list[Candidate]:
        """The best of these plants once each has a tanh layer. Nonlinearity can pass for dead time."""
        if self.wanted.features == 0 or (self.wanted.features is None and len(self.table.y) < FEWEST_FOR_TANH):
            return []
        width, found = self.wanted.features or FEATURES, []
        for i, linear in enumerate(linears):
            part = progress.part(i / len(linears), (i + 1) / len(linears))
            fits = [
                self.trained(self.layered(linear, m, width, input_features), 30, part) for m in self.methods(linear)
            ]
            # Under heavy friction, the linear plant's hidden state may be too poor a start.
            if all(fit.diverged for fit in fits) and self.wanted.rates is None and self.suits_rates(linear):
                fits = [self.trained(self.layered(linear, self.methods(linear)[0], width, input_features, True), 30)]
            found.append(Candidate(min(fits, key=score), linear))
        return [_simplest(found)]

    def methods(self, linear: Fit[Single]) -> list[str]:
        """The steps worth trying: RK4 suits a sampled physical plant, but cannot hold very fast poles."""
        speed = starts.fastest_pole(starts.linear_part(linear.weights[0]), float(self.form.constants["h"]))
        usable = ["rk4"] * (speed < RK4_REACH) + ["euler"] * (speed > RK4_REACH / 2)
        return [self.wanted.method] if self.wanted.method else usable

    def suits_rates(self, linear: Fit[Single]) -> bool:
        """Whether this plant has one hidden state for each output."""
        return len(linear.form.params["A"]) == 2 * self.table.y.shape[1]

    def with_layer(self, linear: Fit[Single], method: str, features: int, input_features: bool, rates: bool) -> Weights:
        """The linear plant with a silent tanh layer. `rates` holds where it can."""
        matrices, h = starts.linear_part(linear.weights[0]), float(self.form.constants["h"])
        if method == "rk4" and starts.fastest_pole(matrices, h) < 2 * RK4_REACH:
            matrices = starts.continuous(matrices, h)
        settings = {"method": method, "features": features, "input_features": input_features}
        rates = bool(rates or self.wanted.rates) and self.suits_rates(linear)
        matrices = starts.in_rates(matrices) if rates else matrices
        weights = starts.reshaped(linear.form, matrices, self.seed, rates=rates, **settings)
        return starts.restrained(weights, starts.growth(linear.weights[0])) if features else weights

    def layered(
        self, linear: Fit[Single], method: str, features: int, input_features: bool, rates: bool = False
    ) -> Fit[Single]:
        """`with_layer`, back on the shortest windows."""
        weights = self.with_layer(linear, method, features, input_features, rates)
        if weights.fixed.any():  # The hidden states have a new meaning, so their old values do not serve.
            return begin(weights, self.table)
        short = linear.recut(stages(weights, self.table.episodes)[0])
        return Fit(weights, Single.at(weights), short.problems).settled()

    def trained(self, fit: Fit[Single], iterations: int, progress: Progress = SILENT) -> Fit[Single]:
        lengths = stages(fit.form, self.table.episodes)
        return fit.recut(lengths[0]).staged(lengths, iterations, progress)
