"""The fit of one output's process model and disturbance model, by maximum likelihood.

    y = sum over paths of gains . responses  +  disturbances

The Kalman filter of the disturbances whitens y and the responses, and the gains then follow by least squares.
Levenberg-Marquardt moves the few other unknowns. The noise's overall size is estimated in closed form.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from closedloop_envs.arrays import Array
from metaici.estimation.levenberg_marquardt import Damping, damped_solve
from metaici.learners.process.parts import Disturbance, DisturbanceModel, Filter, Part, Unknown
from metaici.learners.process.paths import Path
from metaici.learners.process.record import Record

# The step of the differences, as a share of each unknown's stride.
NUDGE = 1e-5
# A fall of the cost by less than this ends the descent.
TOLERANCE = 0.3


class PlantPrior(NamedTuple):
    """A Gaussian prior on a fit's `plant_vector` v, whose cost is |whitener (v - mean)|^2."""

    mean: np.ndarray
    whitener: np.ndarray


@dataclass(frozen=True, eq=False)
class ProcessFit:
    """Paths and disturbances with values for their unknowns, on the record of one output.

    paths: that of the record's main input comes first. An input that does not move the output has none.
    was_off: whether u was 0 before each stretch. Otherwise it had its first value.
    has_fixed_paths: whether only the gains and the disturbances are fitted.
    """

    record: Record
    paths: tuple[Path, ...]
    disturbances: tuple[Disturbance, ...]
    was_off: bool = False
    prior: PlantPrior | None = None
    has_fixed_paths: bool = False

    @cached_property
    def filter(self) -> Filter:
        """The Kalman filter of the disturbances."""
        (main, *_), record = self.paths, self.record
        dead_time = main.delay / record.size if any(part.needs_dead_time for part in self.disturbances) else 0.0

        def make() -> Filter:
            model = DisturbanceModel(record, main.matrices(record.size), main.rate * record.size, dead_time)
            for part in self.disturbances:
                part.add_to(model)
            return model.filter()

        return record.cached((main.shape, *main.values.values(), dead_time, self.disturbances), make)

    def responses(self, path: Path) -> np.ndarray:
        """Return the (degree, blocks) responses along a path."""
        return self.record.cached((path, self.was_off), lambda: path.responses(self.record, self.was_off))

    @cached_property
    def columns(self) -> np.ndarray:
        """The (k, blocks) signals that enter y linearly: the responses along each path in turn."""
        return np.concatenate([self.responses(path) for path in self.paths])

    @cached_property
    def white(self) -> np.ndarray:
        """The whitened `columns`, and then the whitened y."""
        return self.filter.whiten(np.concatenate([self.columns, self.record.y[None]]))

    @cached_property
    def coefficients(self) -> np.ndarray:
        """The coefficient of each column, by least squares under any prior."""
        gram = self.white @ self.white.T
        normal, right = gram[:-1, :-1], gram[:-1, -1]
        found = damped_solve(normal, right, 0.0)
        if self.prior is not None:
            variance, k = self._variance_of(gram[-1, -1] - right @ found), self.gain_count
            rows = np.pad(self.prior.whitener[:, :k], ((0, 0), (0, len(right) - k)))
            at_zero = self._prior_errors(np.zeros(k))
            found = damped_solve(normal + variance * rows.T @ rows, right - variance * rows.T @ at_zero, 0.0)
        return found

    @property
    def plant_paths(self) -> tuple[Path, ...]:
        """The paths from the plant's own inputs. They come ahead of any from a signal that shows a load."""
        return tuple(path for path in self.paths if path.input < self.record.table.u.shape[1])

    @property
    def gain_count(self) -> int:
        """The number of the gains of the `plant_paths`, which are the first coefficients."""
        return sum(path.degree for path in self.plant_paths)

    @cached_property
    def errors(self) -> np.ndarray:
        """The whitened innovations, which are 0 where y is missing."""
        return self.white[-1] - self.coefficients @ self.white[:-1]

    @cached_property
    def variance(self) -> float:
        """The variance of the sensor's noise in a block, which is also that of the `errors`."""
        return float(self._variance_of(self.errors @ self.errors))

    @cached_property
    def _dither(self) -> np.ndarray:
        return self.filter.whiten(self.record.dither).ravel()

    def _variance_of(self, squares: Array) -> Array:
        return np.maximum((squares + self._dither @ self._dither) / self.record.count, self.record.least_variance)

    def _cost_of(self, squares: Array) -> Array:
        """Return -2 log likelihood under the present filter, for this sum of squared errors."""
        variance = self._variance_of(squares)
        return (squares + self._dither @ self._dither) / variance + self.record.count * np.log(
            variance * self.filter.inflation**2
        )

    @cached_property
    def cost(self) -> float:
        """-2 log posterior, up to a constant. It is infinite if the filter broke down."""
        prior = self._prior_errors(self.coefficients)
        cost = self._cost_of(self.errors @ self.errors) + prior @ prior
        return float(cost) if np.isfinite(cost) else np.inf

    @property
    def price(self) -> float:
        """What one more parameter must take off the cost, by Schwarz's criterion."""
        return float(np.log(max(self.record.count, 20)))

    @cached_property
    def score(self) -> float:
        """The cost with the price of the model's complexity. Of two fits to the same record, the lower is better."""
        return self.cost + self.price * sum(part.complexity(self.record) for part in self.parts)

    @property
    def work(self) -> float:
        """The search of a process needs no bound on its work, as its record is bounded."""
        return 0.0

    @property
    def parts(self) -> tuple[Part, ...]:
        """The paths, and then the disturbances."""
        return *self.paths, *self.disturbances

    def with_parts(self, parts: Iterable[Part]) -> "ProcessFit":
        """Return the fit of these paths and disturbances, at the values that they have."""
        parts = tuple(parts)
        paths = [part for part in parts if isinstance(part, Path)]
        paths.sort(key=lambda path: (path.input != self.record.main, path.input))
        return replace(
            self, paths=tuple(paths), disturbances=tuple(part for part in parts if isinstance(part, Disturbance))
        )

    def exchanged(self, old: Part | None, new: Part | None) -> "ProcessFit":
        """Return the fit with `new` in the place of `old`. Either may be None, which adds or removes a part."""
        parts = [*self.parts, new] if old is None else [new if part is old else part for part in self.parts]
        return self.with_parts(part for part in parts if part is not None)

    @cached_property
    def unknowns(self) -> list[tuple[Part, Unknown]]:
        """Each unknown that enters nonlinearly, with its part. Those of the paths come first."""
        free = self.disturbances if self.has_fixed_paths else self.parts
        return [(part, unknown) for part in free for unknown in part.unknowns(self.record)]

    def plant_vector(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the paths' gains from these coefficients, followed by the values of the paths' unknowns."""
        values = [value for path in self.plant_paths for value in (path.delay, *path.values.values())]
        return np.append(coefficients[: self.gain_count], values)

    def _prior_errors(self, coefficients: np.ndarray) -> np.ndarray:
        if self.prior is None:
            return np.zeros(0)
        return self.prior.whitener @ (self.plant_vector(coefficients) - self.prior.mean)

    def _residuals(self, about: "ProcessFit") -> np.ndarray:
        """Return a vector whose sum of squares changes as the cost does, near another fit and at its coefficients.

        The cost's log determinant enters as a factor on errors whose squares add up to the number of blocks.
        """
        errors = self.filter.whiten((self.record.y - about.coefficients @ self.columns)[None])[0] / about.variance**0.5
        shortfall = (
            max(self.record.count - (about.errors @ about.errors + about._dither @ about._dither) / about.variance, 0.0)
            ** 0.5
        )
        factor = self.filter.inflation / about.filter.inflation
        return np.concatenate(
            [
                factor * errors,
                factor * self._dither / about.variance**0.5,
                [factor * shortfall],
                self._prior_errors(about.coefficients),
            ]
        )

    @cached_property
    def normal_equations(self) -> tuple[np.ndarray, np.ndarray]:
        """J'J and J'r over the coefficients and then the `unknowns`, in their own units. J is found by differences."""
        residuals, (k, blocks) = self._residuals(self), self.columns.shape
        slopes = np.zeros((k + len(self.unknowns), len(residuals)))
        slopes[:k, :blocks] = -self.white[:-1] / self.variance**0.5
        if self.prior is not None:
            slopes[: self.gain_count, -len(self.prior.mean) :] = self.prior.whitener[:, : self.gain_count].T
        for row, (part, unknown) in zip(slopes[k:], self.unknowns, strict=True):
            step = NUDGE * unknown.stride
            nudged = self.exchanged(part, part.at(**{unknown.name: getattr(part, unknown.name) + step}))
            row[:] = (nudged._residuals(self) - residuals) / step
        return slopes @ slopes.T, slopes @ residuals

    def _step(self, damping: float) -> tuple["ProcessFit", float]:
        """Return the fit after one damped Gauss-Newton step, and the fall in cost that the step promises."""
        (normal, gradient), k = self.normal_equations, len(self.coefficients)
        value, stride, low, high = np.array([(getattr(p, u.name), u.stride, u.low, u.high) for p, u in self.unknowns]).T
        # The coefficients are projected out, and an unknown that presses on its bound is held there.
        mixed = damped_solve(normal[:k, :k], normal[:k, k:], 0.0)
        normal, gradient = normal[k:, k:] - normal[k:, :k] @ mixed, gradient[k:] - mixed.T @ gradient[:k]
        stride = np.where(np.where(gradient > 0, value <= low, value >= high), 0.0, stride)
        normal, gradient = normal * stride * stride[:, None], gradient * stride
        # The identity keeps an unknown that the data hardly see from leaping by many strides.
        step = -damped_solve(normal + (0.3 + damping) * np.eye(len(stride)), gradient, damping)
        step /= max(1.0, np.abs(step).max() / 3)
        moved: dict[int, dict[str, float]] = {id(part): {} for part in self.parts}
        for (part, unknown), new in zip(self.unknowns, np.clip(value + step * stride, low, high).tolist(), strict=True):
            moved[id(part)][unknown.name] = new
        promise = float(-step @ (2 * gradient + normal @ step))
        return self.with_parts(part.at(**moved[id(part)]) for part in self.parts), promise

    def refined(self, iterations: int = 12, rival: float = np.inf) -> "ProcessFit":
        """Return the fit after Levenberg-Marquardt. It gives up once it has no hope of reaching the score `rival`."""
        fit, damping = self, Damping(1e-3)
        for done in range(iterations if self.unknowns else 0):
            if fit.cost == np.inf or not (found := damping.descend(fit._step, fit._gain_of, TOLERANCE)):
                break
            fit, gain, _ = found
            if gain < TOLERANCE or (done and fit.score - 4 * gain > rival):
                break
        return fit

    def _gain_of(self, trial: "ProcessFit") -> float:
        return self.cost - trial.cost

    def savings(self, candidates: np.ndarray, without: slice = slice(0)) -> np.ndarray:
        """Return what each group of further columns would take off the cost, under the present filter.

        candidates: (groups, columns, blocks). without: the present columns that each group replaces.
        """
        kept = np.delete(self.white, without, axis=0)
        white = self.filter.whiten(candidates.reshape(-1, candidates.shape[-1]))
        basis = np.linalg.qr(kept[:-1].T)[0]
        white, y = ((rows - rows @ basis @ basis.T) for rows in (white, kept[-1]))
        white = white.reshape(candidates.shape)
        gram, right = white @ white.mT, white @ y
        ridge = (1e-10 * np.diagonal(gram, axis1=1, axis2=2) + 1e-200)[..., None] * np.eye(candidates.shape[1])
        explained = np.sum(right * np.linalg.solve(gram + ridge, right[..., None])[..., 0], axis=1)
        left = np.maximum(y @ y - explained, 0)
        return np.nan_to_num(self._cost_of(self.errors @ self.errors) - self._cost_of(left), nan=-np.inf)

    def columns_of(self, path: Path) -> slice:
        """Return where a path's responses lie among the `columns`."""
        start = sum(other.degree for other in self.paths[: self.paths.index(path)])
        return slice(start, start + path.degree)


def best_of(fits: Iterable[ProcessFit]) -> ProcessFit:
    """Return the fit with the lowest score."""
    return min(fits, key=lambda fit: fit.score)
