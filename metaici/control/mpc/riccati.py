"""The backward pass of iterative LQR under input and rate limits (after Tassa, Mansard and Todorov, 2014).

The state is z = (x, the last u). `limits` is (H, 3, nu): at each step the lowest u, the highest, and its
largest change. A quadratic form is a symmetric matrix whose variables include a constant 1, so that one row and one
column hold the gradient.
"""

import numpy as np

from metaici.codegen.jit import jit, kernel
from metaici.systems.recursions import multiply_rows


@kernel
def _add_congruence(target: np.ndarray, form: np.ndarray, change: np.ndarray, scratch: np.ndarray) -> None:
    """Add change' form change to `target`, for a symmetric form. Zeros are skipped, as dead time makes many."""
    rows, columns = change.shape
    half, transposed = scratch[0], scratch[1]
    multiply_rows(change.T, rows, form, half)
    for j in range(columns):
        for i in range(rows):
            transposed[i, j] = half[j, i]
    for p in range(rows):
        for i in range(columns):
            factor = change[p, i]
            if factor != 0.0:
                for j in range(columns):
                    target[i, j] += factor * transposed[p, j]


@kernel
def _copy_finite(target: np.ndarray, source: np.ndarray, column: int) -> None:
    """Copy the source into the first rows of the target, from this column on. An overflowed slope counts as 0."""
    for i in range(source.shape[0]):
        for j in range(source.shape[1]):
            target[i, column + j] = source[i, j] if np.isfinite(source[i, j]) else 0.0


@jit
def _limited_law(q: np.ndarray, u: np.ndarray, last: np.ndarray, limits: np.ndarray, law: np.ndarray) -> None:
    """Find the du = law (dz, 1) that minimises the form q in (dz, 1, du) within the limits, by an active set."""
    nu, width = law.shape
    side, system = np.zeros(nu), np.empty((nu, width + nu))
    for _ in range(4 * nu):
        for i in range(nu):
            for j in range(width + nu):
                system[i, j] = 0.0 if side[i] else q[width + i, j]
            if side[i]:  # An input at its rate limit follows the last one; at its level limit it stays.
                level, rate = limits[int(side[i] > 0), i], last[i] + side[i] * limits[2, i]
                follows = side[i] * rate < side[i] * level
                system[i, width + i], system[i, width - 1] = 1.0, u[i] - (rate if follows else level)
                system[i, width - 1 - nu + i] = -1.0 if follows else 0.0
        for i in range(nu):  # Gauss-Jordan. The free block is positive definite, so no pivot is zero.
            for p in range(nu):
                factor = (system[p, width + i] - (p == i)) / system[i, width + i]
                for j in range(width + nu):
                    system[p, j] -= factor * system[i, j]
        for i in range(nu):
            for j in range(width):
                law[i, j] = -system[i, j]
        settled = True
        for i in range(nu):
            new, slope = u[i] + law[i, -1], q[width + i, width - 1]
            for p in range(nu):
                slope += q[width + i, width + p] * law[p, -1]
            low, high = max(limits[0, i], last[i] - limits[2, i]), min(limits[1, i], last[i] + limits[2, i])
            if side[i] * slope > 0 or not (side[i] or low <= new <= high):
                side[i], settled = 0.0 if side[i] else np.sign(new - low), False
                break
        if settled:
            return


@jit
def backward(
    z: np.ndarray,
    step_slopes: np.ndarray,
    output_slopes: np.ndarray,
    forms: np.ndarray,
    move: np.ndarray,
    ridge: np.ndarray,
    limits: np.ndarray,
) -> np.ndarray:
    """Return the (N, H, nu, m + 1) laws du = law (dz, 1) that minimise the cost's quadratic model about N plans.

    z: (N, H + 1, m), the plans.
    step_slopes: (N, H, n, m), the Jacobian of the next x in (x, u).
    output_slopes: (N, H, ny, n), that of the next y in the next x.
    forms: (N, H, ny + nu + 1, ny + nu + 1), each step's cost as a form in (next dy, du, 1).
    move, ridge: (nu,), the curvature of the cost in u minus the last u, and in du.
    """
    plans, horizon, n, m = step_slopes.shape
    nu, ny = m - n, output_slopes.shape[2]
    laws, value, q = np.empty((plans, horizon, nu, m + 1)), np.empty((m + 1, m + 1)), np.empty((m + 1 + nu, m + 1 + nu))
    step = np.zeros((m + 1, m + 1 + nu))  # maps (dz, 1, du) to (next dz, 1)
    to_cost = np.zeros((ny + nu + 1, m + 1))  # maps (next dz, 1) to (next dy, du, 1)
    closed = np.zeros((m + 1 + nu, m + 1))  # maps (dz, 1) to (dz, 1, du)
    scratch = np.empty((2, m + 1 + nu + ny, m + 1 + nu + ny))
    for i in range(m + 1):
        closed[i, i] = 1.0
    for i in range(nu):
        step[n + i, m + 1 + i] = to_cost[ny + i, n + i] = 1.0
    step[m, m] = to_cost[ny + nu, m] = 1.0
    for plan in range(plans):
        value[:] = 0.0
        for t in range(horizon - 1, -1, -1):
            _copy_finite(to_cost, output_slopes[plan, t], 0)
            _add_congruence(value, forms[plan, t], to_cost, scratch)
            for i in range(m + 1):
                for j in range(i):  # From one triangle: rounding would let an unstable plant skew it.
                    value[j, i] = value[i, j]
            _copy_finite(step, step_slopes[plan, t, :, :n], 0)
            _copy_finite(step, step_slopes[plan, t, :, n:], m + 1)
            q[:] = 0.0
            _add_congruence(q, value, step, scratch)
            u, last = z[plan, t + 1, n:], z[plan, t, n:]
            for i in range(nu):
                for a, sign in ((m + 1 + i, 1.0), (n + i, -1.0)):
                    q[a, m] = q[m, a] = q[a, m] + sign * move[i] * (u[i] - last[i])
                    q[a, m + 1 + i] += sign * move[i]
                    q[a, n + i] -= sign * move[i]
                q[m + 1 + i, m + 1 + i] += ridge[i]
            _limited_law(q, u, last, limits[t], closed[m + 1 :])
            value[:] = 0.0
            _add_congruence(value, q, closed, scratch)
            for i in range(nu):
                for j in range(m + 1):
                    laws[plan, t, i, j] = closed[m + 1 + i, j]
    return laws
