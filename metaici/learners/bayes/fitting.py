"""Fitting the parameters of one plant or of many, and the noise model that they share, by maximum likelihood."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from metaici._util.threads import spread
from metaici.estimation.levenberg_marquardt import NEGLIGIBLE, Damping, damped_solve
from metaici.estimation.residuals import KNEE
from metaici.estimation.windows import Table
from metaici.learners.bayes.innovations import Innovations, Linearisation, Quadratic
from metaici.learners.bayes.noise import Noise
from metaici.learners.bayes.noise_fitting import first_noise, most_likely_noise
from metaici.learners.bayes.population import Gaussian
from metaici.operators.weights import Weights

# The noise model is fitted to the plants that make up about this many rows.
NOISE_ROWS = 1600
# The innovations' memory is judged over this many lags.
LAGS = 20
# On noise alone, each parameter raises the cost of held-out quarters by about 2.4. This allows for chance as well.
HELD_OUT_RISE = 3.5
# A model of another form has at least about this many further parameters.
LARGER_MODEL = 5
# Innovations under this share of an output's change in a sample are as small as the errors of a usual ODE solver.
SOLVER_ERROR = 0.02
# The -2 log likelihood that a parameter must gain, besides what it gains on noise alone. The first part pays for having
# been picked from hundreds. The second is for each row: a gain under this share of the variance is of no use.
PRICE, PRICE_PER_ROW = 14.0, 0.004


@dataclass(frozen=True, eq=False)
class LikelihoodFit:
    """Plants of one structure with the filter's pass over each one's data, under one noise model and one prior."""

    plants: list[Innovations]
    prior: Gaussian

    @classmethod
    def start(cls, weights: Weights, tables: list[Table], noise: Noise | None = None) -> "LikelihoodFit":
        """Start every plant at these weights, under the operator's belief.

        Without a noise model, the first one has much process noise. The filter then follows the data however wrong the
        weights are, and the cost is nearly quadratic in them.
        """
        plants = [Linearisation.first(weights, table) for table in tables]
        noise = noise or first_noise(plants)
        passes = spread(lambda plant: Innovations(plant, noise).relinearised().relinearised(True), plants)
        return cls(passes, Gaussian.belief_of(weights))

    @classmethod
    def approach(cls, weights: Weights, table: Table, noise: Noise, prior: Gaussian) -> "LikelihoodFit":
        """Fit one plant from these weights, which may be far off, under this noise model and prior."""
        rough = noise.with_much_process_noise(float(weights.constants["h"]))
        fit = replace(cls.start(weights, [table], rough), prior=prior).with_best_parameters(2)
        return fit.with_noise(noise).with_best_parameters(10)

    @property
    def noise(self) -> Noise:
        """The noise model that the plants share."""
        return self.plants[0].noise

    @property
    def form(self) -> Weights:
        """The first plant's weights under its dead times. The others have the same operator and constants."""
        return self.plants[0].plant.weights.with_dead_times(self.dead_times)

    @property
    def dead_times(self) -> np.ndarray:
        """The first plant's dead times."""
        return self.plants[0].plant.record.dead_times

    @cached_property
    def rows(self) -> int:
        """The number of steps in all the plants' data."""
        return sum(int(plant.table.steps.sum()) for plant in self.plants)

    @cached_property
    def cost(self) -> float:
        """-2 log posterior, up to a constant."""
        return sum(_posterior_cost(plant, self.prior) for plant in self.plants)

    @property
    def price(self) -> float:
        """What one more parameter in each plant must take off the cost."""
        return 2 * len(self.plants) + PRICE + PRICE_PER_ROW * self.rows

    @cached_property
    def overfit(self) -> float:
        """How many times as much the cost rises on held-out data as it would if the errors were noise; at least 1.

        Each quarter of a plant's data is predicted after a Gauss-Newton step on the other three. The figure is large
        if the parameters follow errors that are no noise, and that differ from one stretch to the next.
        """
        rises = []
        for plant in self.plants:
            (theta, information, gradient), whole = plant.quarters, plant.quadratic
            rest = Quadratic(theta, whole.information - information, whole.gradient - gradient)
            steps = self.prior.posterior(rest).mean - theta
            rises.append(np.sum(steps * (2 * gradient + (information @ steps[..., None])[..., 0]), axis=1))
        # The median passes over a quarter that alone shows some effect, which the others then cannot predict.
        return max(1.0, 4 * float(np.median(rises)) / (HELD_OUT_RISE * len(self.prior.mean)))

    @cached_property
    def score(self) -> float:
        """The cost with the price of the model's complexity. Of two fits to the same data, the lower is better."""
        choices = len(self.noise.parts) + np.any(self.dead_times) + np.log2(self.substeps)
        if self.cost == np.inf:
            return np.inf
        excess = HELD_OUT_RISE * len(self.plants) * len(self.prior.mean) * (self.overfit - 1)
        return self.cost + excess + self.price * (len(self.prior.mean) + choices) + 2 * len(self.noise.vector)

    @cached_property
    def autocorrelations(self) -> np.ndarray:
        """The (ny, LAGS) autocorrelations of each output's standardised innovations, from lag 1 on."""
        z = np.concatenate([plant.standardised for plant in self.plants]).clip(-KNEE, KNEE)
        products = [(z[lag:] * z[: max(len(z) - lag, 0)]).sum(axis=0) for lag in range(1, LAGS + 1)]
        return np.nan_to_num(np.transpose(products) / ((z * z).sum(axis=0)[:, None] + 1e-300))

    @property
    def is_white(self) -> bool:
        """Whether the innovations show no memory that another part of the noise model could be worth its price for."""
        return bool(self.rows * np.sum(self.autocorrelations**2) < self.autocorrelations.size + self.price)

    @cached_property
    def unexplained(self) -> float:
        """The cost that a perfect model would save: what the disturbances add to the innovations' log variances."""
        quiet = replace(self.noise, parts={"sensor": self.noise.parts["sensor"]})
        ours = sum(filtered.log_variances.sum() for filtered in self.plants)
        return float(ours - sum(Innovations(filtered.plant, quiet).log_variances.sum() for filtered in self.plants))

    @property
    def is_explained(self) -> bool:
        """Whether the fit leaves little but white sensor noise, so that no larger model could be worth its price."""
        return self.is_precise or (self.is_white and self.unexplained < LARGER_MODEL * self.price)

    @cached_property
    def is_precise(self) -> bool:
        """Whether the slopes of all states are right to a negligible share. More terms would fit a solver's errors.

        A hidden state's slope barely shows in one sample, so a plant that has any is never called precise.
        """
        tables = [filtered.table for filtered in self.plants]
        if self.plants[0].plant.states.shape[1] > tables[0].y.shape[1]:
            return False
        changes = np.concatenate([np.diff(table.y, axis=0)[table.age[1:] > 0] for table in tables])
        return bool(np.all(self.typical_variances < SOLVER_ERROR**2 * changes.var(axis=0)))

    @property
    def typical_variances(self) -> np.ndarray:
        """The median variance of each output's innovations."""
        variances = np.concatenate([plant.variances for plant in self.plants])
        return np.nanmedian(np.where(np.isinf(variances), np.nan, variances), axis=0)

    @property
    def work(self) -> float:
        """A measure of the time that it takes to make a fit of this size."""
        return self.rows * len(self.noise.state_spread) * len(self.prior.mean) * self.substeps

    @property
    def substeps(self) -> int:
        """The number of Runge-Kutta steps in a sample."""
        return getattr(self.plants[0].plant.weights.operator, "substeps", 1)

    @property
    def correlation_time(self) -> float:
        """How many innovations tell as much as one independent one."""
        return 1.0 if self.is_white else float(1 + 2 * self.autocorrelations.clip(0).sum(axis=1).max())

    def with_noise(self, noise: Noise) -> "LikelihoodFit":
        """Return the same plants under another noise model, which gives them other filtered states."""
        return replace(self, plants=spread(lambda old: Innovations(old.plant, noise).relinearised(), self.plants))

    def with_dead_times(self, samples: np.ndarray) -> "LikelihoodFit":
        """Return the same plants under other dead times."""
        plants = spread(lambda old: Innovations(old.plant.with_dead_times(samples), old.noise), self.plants)
        return replace(self, plants=plants)

    def with_best_parameters(self, iterations: int) -> "LikelihoodFit":
        """Move each plant towards its most probable parameters, under the present noise model."""
        return replace(self, plants=spread(lambda plant: _descend(plant, self.prior, iterations), self.plants))

    def with_best_noise(self, iterations: int) -> "LikelihoodFit":
        """Move the noise model towards its most likely values, under the present parameters."""
        if self.cost == np.inf:
            return self
        sample = self.plants[:: max(1, self.rows // NOISE_ROWS)]
        moved = self.with_noise(most_likely_noise(sample, iterations))
        return moved if moved.cost < self.cost + self.price else self

    def from_afar(self) -> "LikelihoodFit":
        """Move parameters that may be far off. Much process noise keeps the filter near the data in the first steps."""
        rough = self.with_noise(self.noise.with_much_process_noise(float(self.form.constants["h"])))
        return rough.with_best_parameters(2).with_noise(self.noise)

    def with_restarts(self) -> "LikelihoodFit":
        """Fit the worse half of the plants again from the best one's parameters, and keep what is better.

        With hidden states a plant can stop at a local minimum, and its misfit then passes for everyone's noise.
        """
        costs = np.array([plant.cost / len(plant.errors) for plant in self.plants])
        best, plants = self.plants[costs.argmin()].plant.weights.with_dead_times(self.dead_times), list(self.plants)
        for i in np.flatnonzero(costs > np.median(costs)):
            (again,) = self.approach(best, plants[i].table, self.noise, self.prior).plants
            plants[i] = min(plants[i], again, key=lambda plant: _posterior_cost(plant, self.prior))
        restarted = replace(self, plants=plants)
        return restarted.converge() if restarted.cost < self.cost - self.price / 4 else self

    def converge(self, rounds: int = 8) -> "LikelihoodFit":
        """Fit the parameters and the noise model in turn, until a round gains too little to affect any choice."""
        fit = self
        for _ in range(rounds):
            before, fit = fit.cost, fit.with_best_parameters(2).with_best_noise(3)
            if not before - fit.cost > self.price / 4:
                break
        return fit


def _posterior_cost(plant: Innovations, prior: Gaussian) -> float:
    return plant.cost + float(np.sum(prior.standardise(plant.plant.weights.theta) ** 2))


def _descend(plant: Innovations, prior: Gaussian, iterations: int) -> Innovations:
    """Take Levenberg-Marquardt steps on one plant's posterior, until they gain next to nothing."""
    damping = Damping(1e-9)
    for iteration in range(iterations if plant.cost < np.inf else 0):
        if (found := _step(plant, prior, damping, smooth_starts=iteration == 0)) is None:
            break
        plant, gain, _ = found
        if gain < 10 * NEGLIGIBLE:
            break
    return plant


def _step(
    plant: Innovations, prior: Gaussian, damping: Damping, smooth_starts: bool
) -> tuple[Innovations, float, float] | None:
    """Take one step, in the coordinates that make the prior N(0, I). See `Damping.descend` for the result."""
    (theta, information, slope), cost = plant.quadratic, _posterior_cost(plant, prior)
    matrix = prior.root.T @ information @ prior.root + np.eye(len(theta))
    gradient = prior.root.T @ slope + prior.standardise(theta)

    def trial(value: float) -> tuple[Innovations, float]:
        move = -damped_solve(matrix, gradient, value)
        promise = -float(move @ (2 * gradient + matrix @ move))
        if promise < NEGLIGIBLE:
            return plant, promise
        weights = plant.plant.weights.at(theta + prior.root @ move)
        # A step is judged along its own filtered states. Along the old ones it could seem better than it is.
        return Innovations(replace(plant.plant, weights=weights), plant.noise).relinearised(smooth_starts), promise

    return damping.descend(trial, lambda moved: cost - _posterior_cost(moved, prior), NEGLIGIBLE)
