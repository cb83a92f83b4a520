"""The convex quadratic model of any smooth NumPy cost, from differences that take one call of that cost."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from metaici.codegen.jit import dense, kernel


class Stencil:
    """The finite-difference points around v at which a cost is evaluated.

    `scale` is the typical size of v's entries.
    """

    def __init__(self, scale: np.ndarray) -> None:
        m, self.scale = len(scale), scale
        # The steps are unequal, so that cross terms do not cancel in the step along all the axes together.
        self.steps = 1e-4 * scale * np.sqrt(1 + np.arange(m) / m)
        self._shifts = (self.steps * np.vstack([np.eye(m), -np.eye(m), np.ones(m), np.zeros(m)]))[:, None, None]

    def convex_forms(self, cost: Callable[[np.ndarray], np.ndarray], v: np.ndarray) -> tuple[np.ndarray, float]:
        """Return [[|Hessian|, gradient], [gradient', 0]] of the cost at each of the (N, H, m) points v.

        |.| flips any negative curvature. The second result is how much the cost changes over one `scale`, at most.
        """
        m, values = len(self.steps), dense(cost(v + self._shifts))
        forms = np.zeros((*v.shape[:-1], m + 1, m + 1))
        # Most costs are sums over the channels, which saves m^2 / 2 evaluations.
        is_separable, size = _fill_diagonal_forms(values, self.steps, self.scale, forms)
        if not is_separable:
            (i, j), shifts = self._pairs
            rises = np.nan_to_num(np.concatenate([values[: 2 * m], cost(v + shifts)]) - values[-1], posinf=0, neginf=0)
            up, down, paired = np.split(np.moveaxis(rises, 0, -1), [m, 2 * m], axis=-1)
            second_differences = (up + down)[..., None] * np.eye(m)
            second_differences[..., i, j] = second_differences[..., j, i] = paired - up[..., i] - up[..., j]
            curvature, axes = np.linalg.eigh(second_differences)
            forms[..., :m, :m] = (axes * np.abs(curvature)[..., None, :]) @ axes.mT / np.outer(self.steps, self.steps)
        return forms, size

    @cached_property
    def _pairs(self) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
        """The indices of every pair of axes, and the shift along both axes of each pair."""
        i, j = np.triu_indices(len(self.steps), 1)
        return (i, j), self._shifts[i] + self._shifts[j]


@kernel
def _fill_diagonal_forms(
    values: np.ndarray, steps: np.ndarray, scale: np.ndarray, forms: np.ndarray
) -> tuple[bool, float]:
    """Fill in the gradients and the Hessians' diagonals. Return whether the cost has no cross terms, and its size.

    `values` are those of the cost after a step up each axis, a step down each, a step up all of them, and no step.
    """
    m, separable, size = len(steps), True, 0.0
    for plan in range(values.shape[1]):
        for t in range(values.shape[2]):
            centre, summed, second_differences = values[-1, plan, t], 0.0, 0.0
            for i in range(m):
                up, down = values[i, plan, t] - centre, values[m + i, plan, t] - centre
                up, down = up if np.isfinite(up) else 0.0, down if np.isfinite(down) else 0.0
                forms[plan, t, i, i] = abs(up + down) / steps[i] ** 2
                forms[plan, t, i, m] = forms[plan, t, m, i] = (up - down) / (2 * steps[i])
                size = max(size, forms[plan, t, i, i] * scale[i] ** 2, abs(forms[plan, t, i, m]) * scale[i])
                summed, second_differences = summed + up, second_differences + abs(up + down)
            if abs(values[-2, plan, t] - centre - summed) > 1e-3 * second_differences + 1e-14 * m * abs(centre):
                separable = False
    return separable, size
