"""The outer loop of the gradient learners: Adam (Kingma and Ba, 2015), shared between ranks and resumable."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from metaici._util.errors import FitError
from metaici.learners.contract import Job


def generator(job: Job, *place: int) -> np.random.Generator:
    """Return the random generator for one place in a run, such as (update, task).

    Its numbers depend only on the seed and the place, so resuming or adding processes does not change them.
    """
    return np.random.default_rng(np.random.SeedSequence(job.seed, spawn_key=place))


@dataclass(frozen=True)
class Adam:
    """The Adam optimiser: theta+ = theta - rate m / (sqrt(v) + 1e-8), for running means m of g and v of g^2.

    clip: the largest norm of g, if any.
    advice: the settings to change if the loss is not finite.
    """

    rate: float
    updates: int
    clip: float | None
    advice: str

    def run(
        self,
        theta: np.ndarray,
        gradient: Callable[[np.ndarray, int], tuple[float, np.ndarray]],
        job: Job,
        scores: Callable[[np.ndarray, int], np.ndarray] | None = None,
        every: int = 1,
    ) -> tuple[np.ndarray, int]:
        """Run all the updates, and return the final theta, or with `scores` the best one and the index of its score.

        gradient: (theta, update) -> this rank's part of the loss and of its gradient.
        scores: (theta, updates done) -> validation errors, the same on every rank. It is called after `every`
            updates, and after the last.
        """
        state = {"done": 0, "score": np.inf, "index": 0}
        arrays = {"theta": theta, "best": theta, "m": np.zeros_like(theta), "v": np.zeros_like(theta)}
        state, arrays = job.checkpoint.load() or (state, arrays)
        for done in range(int(state["done"]) + 1, self.updates + 1):
            total = job.ranks.sum(np.append(*gradient(arrays["theta"], done - 1)))
            if not np.isfinite(total).all():
                job.checkpoint.save(lambda: (state, arrays), now=True)
                raise FitError(f"The loss or its gradient became non-finite in update {done}. {self.advice}")
            g = total[1:] if self.clip is None else total[1:] * self.clip / max(np.linalg.norm(total[1:]), self.clip)
            m, v = 0.9 * arrays["m"] + 0.1 * g, 0.999 * arrays["v"] + 0.001 * g**2
            theta = arrays["theta"] - self.rate * m / (1 - 0.9**done) / (np.sqrt(v / (1 - 0.999**done)) + 1e-8)
            arrays.update(theta=theta, m=m, v=v)
            if scores is None:
                arrays["best"] = theta
            elif done % every == 0 or done == self.updates:
                errors = np.nan_to_num(scores(theta, done), nan=np.inf, posinf=np.inf)
                if errors.min() <= state["score"]:
                    state.update(score=float(errors.min()), index=int(errors.argmin()))
                    arrays["best"] = theta
            state["done"] = done
            job.checkpoint.save(lambda: (state, arrays), now=done == self.updates)
            job.progress.report(done / self.updates, f"loss {total[0]:.3g}")
        return arrays["best"], int(state["index"])


def final_weights(path: Iterable[tuple[np.ndarray, float]], job: Job, advice: str) -> np.ndarray:
    """Return the last (P,) weights of a gradient descent, or if it diverged its best weights, with a warning."""
    thetas, losses = zip(*path, strict=True)
    if losses[-1] <= 2 * losses[0]:
        return thetas[-1][0]
    best = int(np.argmin(np.nan_to_num(losses, nan=np.inf, posinf=np.inf)))
    outcome = f"rose from {losses[0]:.3g} to {losses[-1]:.3g}" if np.isfinite(losses[-1]) else "became non-finite"
    job.warnings.append(f"Adaptation diverged: its loss {outcome}. The weights after {best} steps were kept. {advice}")
    return thetas[best][0]
