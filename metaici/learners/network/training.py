"""Training the shared layers and every source's context together, on minibatches."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from metaici._util import archive
from metaici._util.errors import FitError
from metaici.data.episode import Episode
from metaici.learners.checkpoint import State
from metaici.learners.contract import Job
from metaici.learners.network.forecasts import EpisodeRows, corrected, forecast, least_variance, mean_square
from metaici.learners.network.soap import soap
from metaici.operators.network import NetworkPlant
from metaici.operators.weights import Weights

# The share of the updates that are on single steps. They cost less, and a poor model's longer runs say little.
SINGLE = 0.6
# The share of the updates, at the end, that are on long forecasts, and the most steps of those. A real machine has
# states and loads that y does not show, and the best model of a few steps then drifts over many. A family has no such
# updates: each of its plants is adapted on short forecasts again, and they gained nothing on simulated robots.
LONG, LONG_HORIZON = 0.033, 50
# An update takes about as long as this many steps of a forecast, besides its own. It is for the progress bar.
OVERHEAD = 4
DECAY, CONTEXT_DECAY = 0.1, 1e-3
# Starts are moved at random by this share of the error of a step, which keeps a fit of contacts smooth.
JITTER = 0.3
# The rows on which the finished network is measured.
SURVEYED = 20_000


def schedule(updates: int, horizon: int, long_horizon: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps that each update forecasts, and its learning rate as a share of the largest.

    Single steps come first and `horizon` steps next, while the rate rises and falls to zero. The last few updates are
    on `long_horizon` steps, with a smaller rise and fall of their own.
    """

    def cycle(length: int, rise: int) -> np.ndarray:
        done = np.arange(length)
        return np.minimum((done + 1) / rise, (1 - done / max(length, 1)) / 0.8).clip(0, 1)

    single, long = int(SINGLE * updates), int(LONG * updates) * (long_horizon > horizon)
    horizons = np.repeat([1, horizon, long_horizon], [single, updates - single - long, long])
    return horizons, np.append(cycle(updates - long, 30), 0.3 * cycle(long, 10))


class Training:
    """Minimises the mean of log(1 + `mean_square`) over forecasts from random rows, each output by its own variance.

    A forecast starts from y as a filter corrects it, since sensor noise in a start would bias the fit. The filter's
    gain is learned, and its prediction for a row is the one that the last forecast to pass there left behind.
    Every rank draws the same batch, and takes the rows that it holds.
    """

    def __init__(self, first: Weights, tasks: list[list[Episode]], job: Job) -> None:
        self.first, self.job, ranks = first, job, job.ranks
        rows = EpisodeRows.of([episode for task in tasks for episode in task], first.constants)
        owner = np.repeat(ranks.share, [sum(len(episode.y) for episode in task) for task in tasks])
        self.rows, self.owner = EpisodeRows(*map(self._tensor, rows)), self._tensor(owner)
        self.starts = np.flatnonzero(rows.left)
        counts, sizes = zip(*ranks.gather([(len(self.starts), len(owner))]), strict=True)
        self.steps, self.steps_before, self.rows_before = (
            sum(counts),
            sum(counts[: ranks.rank]),
            sum(sizes[: ranks.rank]),
        )
        self.constants = {name: self._tensor(value) for name, value in first.constants.items()}
        ny, size = rows.y.shape[1], first.params["context"].size
        own = {
            "context": np.random.default_rng(job.seed).normal(0, 0.1, (ranks.tasks, size)),
            "doubt": np.zeros((ny, ny)),
        }
        self.matrices = {name: self._tensor(value) for name, value in (first.params | own).items()}
        self.moments: dict[str, dict[str, torch.Tensor]] = {name: {} for name in self.matrices}
        self.scale, self.floor = self.constants["scale"][:ny], least_variance(self.constants)
        self.predicted, self.variance, self.done = self.rows.y.clone(), self.floor[None], 0

    def run(self, updates: int, batch: int, horizon: int, rate: float) -> Weights:
        """Train, and return the family's mean plant with what adaptation needs. See `Minibatch` for the settings."""
        if saved := self.job.checkpoint.load():
            self._restore(saved)
        long_horizon = min(LONG_HORIZON, int(self.rows.left.max()) // 4) if self.job.ranks.tasks == 1 else horizon
        horizons, rates = schedule(updates, horizon, long_horizon)
        work = np.cumsum((OVERHEAD + horizons) * (np.arange(updates) >= self.done))
        while (done := self.done) < updates:
            runs = batch if done < int(SINGLE * updates) else max(batch // 4, 1)
            self._update(runs, int(horizons[done]), rate * float(rates[done]))
            self.done += 1
            if self.done % 20 == 0 or self.done == updates:
                self.job.checkpoint.save(self._state, now=self.done == updates)
                self.job.progress.report(work[done] / work[-1], "network")
        with torch.no_grad():
            return self._summary(horizon)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, dtype=torch.float32 if array.dtype.kind == "f" else None)

    def _own(self, picks: np.ndarray) -> tuple[np.ndarray, torch.Tensor]:
        """Return a mask of those of these steps of the family that this rank holds, and their rows in its data."""
        own = (picks >= self.steps_before) & (picks < self.steps_before + len(self.starts))
        return own, self._tensor(self.starts[picks[own] - self.steps_before])

    def _begin(self, at: torch.Tensor) -> tuple[NetworkPlant, torch.Tensor]:
        """Return the network with each row's own context, and the filtered states at these rows."""
        params = self.matrices | {"context": self.matrices["context"][self.owner[at]]}
        x = corrected(self.rows, at, self.predicted[at], params.pop("doubt"), self.constants)
        return NetworkPlant(params, self.constants), x

    def _total(self, *parts: torch.Tensor) -> list[torch.Tensor]:
        """Return each tensor summed over the ranks, in one exchange."""
        if self.job.ranks.size == 1:
            return list(parts)
        total = self._tensor(self.job.ranks.sum(torch.cat([part.flatten() for part in parts]).cpu().numpy()))
        return [a.reshape(b.shape) for a, b in zip(total.split([part.numel() for part in parts]), parts, strict=True)]

    def _variance(self, errors: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        """Return the (horizon, ny) variances of the errors. A step that no run reaches takes that of the one before."""
        squares, rows = self._total(errors.detach().square().sum(0), counts.sum(0))
        return (squares / rows.clamp(min=1)).cummax(0)[0] + self.floor

    def _update(self, runs: int, horizon: int, rate: float) -> None:
        rng = np.random.default_rng([self.job.seed, self.done])
        own, at = self._own(rng.integers(self.steps, size=runs))
        jitter = (
            JITTER * (self.variance[0].sqrt() / self.scale).mean() * self.scale * (self.constants["step_scale"] > 0)
        )
        with torch.enable_grad():
            matrices = [matrix.requires_grad_() for matrix in self.matrices.values()]
            plant, x = self._begin(at)
            x = x + jitter * self._tensor(rng.standard_normal((runs, len(jitter)))[own])
            after, errors, counts = forecast(plant, self.rows, at, x, horizon)
            variance = self._variance(errors, counts)
            same = self.done and variance.shape == self.variance.shape
            self.variance = self.variance.lerp(variance, 0.05) if same else variance
            loss = mean_square(errors, self.variance).log1p().sum() / (runs * horizon)
            loss = (
                loss
                + CONTEXT_DECAY * self.matrices["context"].square().sum() / self.job.ranks.tasks / self.job.ranks.size
            )
            gradients = self._total(*torch.autograd.grad(loss, matrices))
        with torch.no_grad():
            self.predicted[at + 1] = after
            # Only the gradient's direction counts, so that one wild run cannot undo the rest.
            size = torch.stack([gradient.norm() for gradient in gradients]).norm()
            if not size.isfinite():
                raise FitError(f"The network's loss became non-finite in update {self.done}. Lower Minibatch(rate=).")
            for (name, matrix), gradient in zip(self.matrices.items(), gradients, strict=True):
                if matrix.numel():
                    direction = soap(self.moments[name], gradient / (size + 1e-30), self.done)
                    matrix.mul_(1 - rate * DECAY).sub_(direction, alpha=rate)

    def _summary(self, horizon: int) -> Weights:
        _, at = self._own(np.arange(0, self.steps, -(-self.steps // SURVEYED)))
        plant, x = self._begin(at)
        variance = self._variance(*forecast(plant, self.rows, at, x, horizon)[1:])
        features = plant.features(plant.on_circles(x), self.rows.u[at]).double()
        ranks, params = self.job.ranks, {name: _array(matrix).astype(float) for name, matrix in self.matrices.items()}
        gram = ranks.sum(_array(features.T @ features)) / ranks.sum(len(at))
        sources = params["context"]
        params["context"] = sources.mean(axis=0)
        # A new plant lies further from the sources' mean than they do themselves.
        spread = (sources - params["context"]).T @ (sources - params["context"]) * 2 / len(sources)
        learned: Any = {
            "doubt": params.pop("doubt"),
            "variance": _array(variance).astype(float),
            "noise": np.append(_array(variance[0]), np.zeros(self.rows.u.shape[1])),
            "context_precision": np.linalg.inv(spread + 1e-6 * np.eye(len(spread))),
            "head_precision": min(self.steps, SURVEYED) * (gram + 1e-3 * np.diag(gram).mean() * np.eye(len(gram))),
        }
        return replace(self.first, params=params, learned=learned)

    def _state(self) -> State:
        groups = {"matrices": self.matrices, **{f"moments/{name}": own for name, own in self.moments.items()}}
        arrays = {name: _array(value) for name, value in archive.prefixed(**groups).items()}
        predicted = np.concatenate(self.job.ranks.gather([_array(self.predicted)]))
        return {"done": self.done}, arrays | {"variance": _array(self.variance), "predicted": predicted}

    def _restore(self, state: State) -> None:
        arrays: Any = {name: self._tensor(value) for name, value in state[1].items()}
        self.done, self.variance = state[0]["done"], arrays["variance"]
        self.predicted = arrays["predicted"][self.rows_before :][: len(self.predicted)]
        for name in self.matrices:
            self.matrices[name] = arrays[f"matrices/{name}"]
            self.moments[name] = archive.group(arrays, f"moments/{name}")  # type: ignore[assignment]


def _array(tensor: Any) -> np.ndarray:
    return tensor.detach().cpu().numpy()
