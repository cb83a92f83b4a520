"""The Levenberg-Marquardt iteration that every estimator uses, and the normal equations that it solves.

    (J'J + damping D) step = -J'e

e are the weighted errors and J their Jacobian. The damping falls while steps gain what the linearisation promises, and
rises when a step fails.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")

# A fall of -2 log likelihood by less than this is far within the noise.
NEGLIGIBLE = 0.1


class Normal(NamedTuple):
    """The normal equations in P shared unknowns, after N groups of n local unknowns have been eliminated.

    The elimination is a Schur complement. A group is, for example, the initial state of one window.
    """

    matrix: np.ndarray  # (P, P): J'J
    gradient: np.ndarray  # (P,): J'e
    solved: np.ndarray  # (N, n, 1 + P): each group's least-squares answer to the errors and to each shared unknown
    saving: float  # the fall in cost from moving the local unknowns alone

    @classmethod
    def of(cls, gram: np.ndarray, own: np.ndarray, damping: float = 0.0) -> "Normal":
        """Eliminate the groups, given the Gram matrix of [e, J] and the (N, n, n + 1 + P) J_own' [J_own, e, J]."""
        n = own.shape[1]
        with np.errstate(all="ignore"):
            block = own[..., :n].copy()
            diagonal = block.reshape(len(own), n * n)[:, :: n + 1]
            diagonal += (damping + 1e-11) * diagonal + 1e-200
            if not np.isfinite(diagonal.sum()):  # One group's overflow must not stop the others.
                block[~np.isfinite(block).all(axis=(1, 2))] = np.eye(n)
            solved, shape = np.linalg.solve(block, own[..., n:]), (len(own) * n, len(gram))
            removed = own[..., n:].reshape(shape).T @ solved.reshape(shape)
            rest = gram - removed
        return cls(rest[1:, 1:], rest[0, 1:], solved, float(removed[0, 0]))

    def without_last(self, size: int, damping: float) -> "Normal":
        """Eliminate the last `size` of the shared unknowns too, as one damped group."""
        kept, matrix = len(self.gradient) - size, self.matrix
        gram = np.zeros((1 + kept, 1 + kept))
        gram[0, 1:], gram[1:, 1:] = self.gradient[:kept], matrix[:kept, :kept]
        own = np.concatenate([matrix[kept:, kept:], self.gradient[kept:, None], matrix[kept:, :kept]], axis=1)
        return Normal.of(gram, own[None], damping)

    def own_step(self, step: np.ndarray, share: float = 1.0) -> np.ndarray:
        """Return the (N, n) step of the local unknowns: what follows from `step`, plus `share` of their own best."""
        return -share * self.solved[..., 0] - self.solved[..., 1:] @ step

    def gain(self, step: np.ndarray, share: float) -> float:
        """Return the fall in cost that the linearisation promises for `step` and its `own_step`."""
        return self.saving * share * (2 - share) - float(step @ (2 * self.gradient + self.matrix @ step))


def damped_solve(matrix: np.ndarray, right: np.ndarray, damping: float) -> np.ndarray:
    """Return (H + damping D)^-1 right, where D lies between Marquardt's diag(H) and Levenberg's identity.

    Pure diag(H) would let the weights that matter least take the wildest steps.
    """
    diagonal = np.abs(np.diag(matrix))
    scale = np.sqrt(diagonal * diagonal.mean())
    return np.linalg.solve(matrix + np.diag(damping * scale + 1e-13 * diagonal + 1e-200), right)


@dataclass
class Damping:
    """The damping of a run of iterations, under Nielsen's rule.

    After a step that gained the share rho of its promise, value *= max(floor, 1 - (2 rho - 1)^3). After each step that
    failed, the value rises ever faster.
    """

    value: float
    floor: float = 0.1

    def descend(
        self, step: Callable[[float], tuple[T, float]], gain_of: Callable[[T], float], negligible: float
    ) -> tuple[T, float, float] | None:
        """Make one iteration, and return the first trial that lowers the cost, with its gain and its rho.

        Return None if no trial does, or if the promised gain is below `negligible`.

        step: from a damping to a trial, and the fall in cost that the linearisation promises for it.
        gain_of: from a trial to the true fall in cost.
        """
        for attempt in range(8):
            trial, promise = step(self.value)
            if abs(promise) < negligible:
                break
            if (gain := gain_of(trial)) > 0:
                agreement = min(gain / abs(promise), 1.0)
                self.value = max(self.value * max(self.floor, 1 - (2 * agreement - 1) ** 3), 1e-12)
                return trial, gain, agreement
            self.value, self.floor = self.value * 4 * 2**attempt, 1 / 3  # From now on it falls gently.
        return None
