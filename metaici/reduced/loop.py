"""The system that `Quadratic` builds, and the derivatives of its runs."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from closedloop_envs.arrays import Array, join, like, namespace
from metaici.codegen.jit import dense
from metaici.reduced.splitting_kernel import rollout
from metaici.reduced.stepping import Rotation, Splitting


@dataclass(frozen=True, eq=False)
class QuadraticLoop:
    """The loop x' = (J - R + S(x)) x + B r + d,  y = offset + x decoder, on NumPy arrays or torch tensors.

    [A B d] and the blocks of S are the first of the `constants` stacks plus theta times the rest.
    """

    theta: Array
    constants: dict[str, Array]

    def linear(self, theta: Array) -> Array:
        """Return the matrix [J - R, B, d] at theta, with each eigenvalue of R raised smoothly above the least rate."""
        raw, rate, xp = _combine(self.constants["linear"], theta), self.constants["rate"], namespace(theta)
        a = raw[:, : len(raw)]
        values, vectors = xp.linalg.eigh(-(a + a.T) / 2)
        losses = rate + (values - rate + xp.sqrt((values - rate) ** 2 + rate**2)) / 2
        return join((a - a.T) / 2 - vectors * losses @ vectors.T, raw[:, len(raw) :])

    @cached_property
    def rotation(self) -> Rotation:
        """The energy-preserving integrator of the quadratic part x' = S(x) x."""
        skew = _combine(self.constants["skew"], self.theta)
        return Rotation((skew - skew.mT) / 2)

    def _splitting(self, theta: Array) -> Splitting:
        return Splitting.of(
            self.linear(theta), self.rotation, float(self.constants["dt"]), int(self.constants["substeps"])
        )

    @cached_property
    def splitting(self) -> Splitting:
        """The integrator of one whole sample, which alternates the linear and the quadratic part."""
        return self._splitting(self.theta)

    def init(self, y0: Array) -> Array:
        return (y0 - self.constants["offset"]) @ self.constants["encoder"]

    def output(self, x: Array) -> Array:
        return self.constants["offset"] + x @ self.constants["decoder"]

    def step(self, x: Array, v: Array) -> Array:
        return self.splitting.step(x, v)


class CompiledLoop(QuadraticLoop):
    """A `QuadraticLoop` on NumPy arrays, with a compiled step and fast whole runs and sensitivities."""

    def step(self, x: np.ndarray, v: np.ndarray) -> np.ndarray:
        rows = self._rollout(x.reshape(-1, x.shape[-1]), v.reshape(-1, 1, v.shape[-1]), self.splitting.substeps)
        return rows[:, 1].reshape(x.shape)

    def run(self, x0: np.ndarray, r: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the outputs and the states, each with T + 1 rows, from the states x0 under the (N, T, nu) inputs r."""
        x = self._rollout(x0, r, self.splitting.substeps)
        return self.output(x), x

    def sensitivities(self, y0: np.ndarray, r: np.ndarray) -> np.ndarray:
        """Return the (N, T + 1, ny, P) derivatives of y by the weights, for runs that start from `init(y0)`."""
        r = np.repeat(r, self.splitting.substeps, axis=1)
        x = self._rollout(self.init(y0), r, 1)
        slopes, (by_state, by_theta) = np.zeros((*x.shape, len(self.theta))), self._jacobians(x[:, :-1], r)
        for k in range(r.shape[1]):
            slopes[:, k + 1] = by_state[:, k] @ slopes[:, k] + by_theta[:, k]
        return self.constants["decoder"].T @ slopes[:, :: self.splitting.substeps]

    def _rollout(self, x0: np.ndarray, r: np.ndarray, substeps: int) -> np.ndarray:
        half, (n, width) = self.splitting.half, self.splitting.half.shape
        # Compiled code checks no bounds.
        if x0.shape != (len(r), n) or r.shape[2] != width - n - 1:
            raise ValueError(
                f"Expected as many states of {n} as inputs of {width - n - 1}; got {x0.shape} and {r.shape}."
            )
        return rollout(
            dense(half), dense(self.rotation.skew.reshape(n, -1)), self.splitting.h, substeps, dense(x0), dense(r)
        )

    def _jacobians(self, x: np.ndarray, r: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the Jacobians of one substep by x and by theta.

        With M(p) = I - h/2 S(p), the substep solves M(y) p = y and then M(p) q = y.
        """
        split, n, size = self.splitting, x.shape[-1], len(self.theta)
        # The small map from theta to the half step's matrix is differenced.
        shifts = 1e-6 * np.eye(size)
        halves = [(self._splitting(self.theta + s).half - self._splitting(self.theta - s).half) / 2e-6 for s in shifts]
        by_half = np.transpose(halves).reshape(-1, n * size)
        own = split.h / 2 * self.rotation.skew.transpose(2, 1, 0).reshape(n, n * n)
        blocks = self.constants["skew"][1:]
        moving = np.flatnonzero(blocks.any(axis=(1, 2, 3)))
        by_skew = split.h / 2 * blocks[moving].transpose(1, 3, 2, 0).reshape(n * n, -1)

        def half_step(x: np.ndarray) -> np.ndarray:
            return (np.concatenate([x, r, np.ones_like(x[..., :1])], axis=-1) @ by_half).reshape(*x.shape, size)

        def solve_with_slopes(at: np.ndarray, d_at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Return M(at)^-1 y and its derivatives, given the derivatives of `at` and of y."""
            inverse = np.linalg.inv(self.rotation.implicit(at, split.h))
            value = (inverse @ y[..., None])[..., 0]
            push = d_y + (value @ own).reshape(*x.shape, n) @ d_at
            pairs = (at[..., :, None] * value[..., None, :]).reshape(-1, n * n)
            push[..., n + moving] += (pairs @ by_skew).reshape(*x.shape, -1)
            return value, inverse @ push

        y, e = split.half_step(x, r), split.half[:, :n]
        d_y = np.concatenate([np.broadcast_to(e, (*x.shape, n)), half_step(x)], axis=-1)
        q, d_q = solve_with_slopes(*solve_with_slopes(y, d_y))
        d_next = e @ (2 * d_q - d_y)
        return d_next[..., :n], d_next[..., n:] + half_step(2 * q - y)


def _combine(stack: Array, theta: Array) -> Array:
    weights = join(like(np.ones(1), theta), theta)
    return (weights @ stack.reshape(len(stack), -1)).reshape(stack.shape[1:])
