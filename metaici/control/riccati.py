"""The two inner loops of iterative LQR under input and rate limits (after Tassa, Mansard and Todorov, 2014).

The state is z = (x, the last u). `limits` is (H, 3, nu): at each step the lowest u, the highest, and its
largest change.
"""

import numpy as np

from metaici.codegen.jit import jit


@jit
def _sandwich(target: np.ndarray, left: np.ndarray, middle: np.ndarray, right: np.ndarray) -> None:
    """target = left' middle right."""
    half = np.zeros((len(middle), right.shape[1]))
    for i in range(len(middle)):
        for p in range(len(right)):
            for j in range(right.shape[1]):
                half[i, j] += middle[i, p] * right[p, j]
    target[:] = 0.0
    for p in range(len(left)):
        for i in range(left.shape[1]):
            for j in range(right.shape[1]):
                target[i, j] += left[p, i] * half[p, j]


@jit
def _limited_law(q: np.ndarray, u: np.ndarray, last: np.ndarray, limits: np.ndarray, law: np.ndarray) -> None:
    """du = law (dz, 1) minimises the form q in (dz, 1, du), with u + du within the limits, by an active set."""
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
    z: np.ndarray, slopes: np.ndarray, forms: np.ndarray, move: np.ndarray, ridge: np.ndarray, limits: np.ndarray
) -> np.ndarray:
    """The (N, H, nu, m + 1) laws du = law (dz, 1) that minimise the cost's quadratic model about N plans.

    z: (N, H + 1, m). slopes: (N, H, n, m), the Jacobian of the next x in (x, u).
    forms: (N, H, m + 1, m + 1), the Hessian of each step's cost in the next z, bordered by its gradient.
    move, ridge: (nu,), the curvature of the cost in u minus the last u, and in du.
    """
    plans, horizon, n, m = slopes.shape
    nu = m - n
    laws, value = np.empty((plans, horizon, nu, m + 1)), np.empty((m + 1, m + 1))
    # `step` maps (dz, 1, du) to (next dz, 1), and `closed` maps (dz, 1) to (dz, 1, du).
    step, closed, q = np.zeros((m + 1, m + 1 + nu)), np.zeros((m + 1 + nu, m + 1)), np.empty((m + 1 + nu, m + 1 + nu))
    for i in range(m + 1):
        closed[i, i] = 1.0
    for i in range(nu):
        step[n + i, m + 1 + i] = 1.0
    step[m, m] = 1.0
    for plan in range(plans):
        value[:] = 0.0
        for t in range(horizon - 1, -1, -1):
            for i in range(m + 1):
                for j in range(i + 1):  # From one triangle: rounding would let an unstable plant skew it.
                    value[i, j] = value[j, i] = value[i, j] + forms[plan, t, i, j]
            for i in range(n):
                for j in range(m):
                    step[i, j if j < n else j + nu + 1] = slopes[plan, t, i, j]
            _sandwich(q, step, value, step)
            u, last = z[plan, t + 1, n:], z[plan, t, n:]
            for i in range(nu):
                for a, sign in ((m + 1 + i, 1.0), (n + i, -1.0)):
                    q[a, m] = q[m, a] = q[a, m] + sign * move[i] * (u[i] - last[i])
                    q[a, m + 1 + i] += sign * move[i]
                    q[a, n + i] -= sign * move[i]
                q[m + 1 + i, m + 1 + i] += ridge[i]
            _limited_law(q, u, last, limits[t], closed[m + 1 :])
            _sandwich(value, closed, q, closed)
            for i in range(nu):
                for j in range(m + 1):
                    laws[plan, t, i, j] = closed[m + 1 + i, j]
    return laws


@jit
def steer(z: np.ndarray, t: int, old: np.ndarray, laws: np.ndarray, strides: np.ndarray, limits: np.ndarray) -> None:
    """Write u[t] = clip(old u + law (z - old z, stride)) into z[t + 1]. z is (H + 1, N, strides, m)."""
    nu, m = laws.shape[2], z.shape[3]
    for plan in range(z.shape[1]):
        for s in range(z.shape[2]):
            for i in range(nu):
                u = old[plan, t + 1, m - nu + i] + strides[s] * laws[plan, t, i, m]
                for j in range(m):
                    u += laws[plan, t, i, j] * (z[t, plan, s, j] - old[plan, t, j])
                last = z[t, plan, s, m - nu + i]
                u = min(max(u if u == u else last, last - limits[t, 2, i]), last + limits[t, 2, i])
                z[t + 1, plan, s, m - nu + i] = min(max(u, limits[t, 0, i]), limits[t, 1, i])
