"""Compiled twin of the search for a `StateSpace` plant's rest state."""

import numpy as np

from metaici.codegen.jit import few, inner, jit
from metaici.kernels.residuals import solve_in_place
from metaici.kernels.state_space import Network

# Where y0 is no equilibrium (a pendulum off its upright), a zero rate of y comes first by this factor.
PRIORITY = 30.0


@inner
def _motion(net: Network, z: np.ndarray, rows: np.ndarray) -> float:
    """Write the weighted dx/dt at z = (x, u), then its derivatives in z[ny:], to `rows`. Returns its square."""
    n, ny, width, square = net.n, net.ny, net.n + net.nu, 0.0
    for i in range(few(n)):
        rows[i, 0] = net.linear[i, width]
        for p in range(width):
            rows[i, 0] += net.linear[i, p] * z[p]
        for p in range(ny, width):
            rows[i, 1 + p - ny] = net.linear[i, p]
    for j in range(net.q):
        drive = net.bias[j]
        for p in range(net.m):
            drive += net.w[p, j] * z[p]
        tanh = np.tanh(drive)
        for i in range(n):
            rows[i, 0] += net.v[i, j] * tanh
            for p in range(ny, net.m):
                rows[i, 1 + p - ny] += net.v[i, j] * (1 - tanh * tanh) * net.w[p, j]
    for i in range(n):
        for p in range(rows.shape[1] if i < ny else 0):
            rows[i, p] *= PRIORITY
        square += rows[i, 0] ** 2
    return square


@jit
def rest(net: Network, y0: np.ndarray) -> np.ndarray:
    """The (N, n + delay nu) states at rest with the outputs y0, in the user's units."""
    n, ny, nu, free = net.n, net.ny, net.nu, net.n + net.nu - net.ny
    z, trial, states = np.empty(n + nu), np.empty(n + nu), np.empty((len(y0), n + net.delay * nu))
    rows, normal, move = np.empty((n, 1 + free)), np.empty((free, free)), np.empty((free, 1))
    for w in range(len(y0)):
        for i in range(n + nu):
            z[i] = trial[i] = (y0[w, i] - net.offset[i]) / net.scale[i] if i < ny else 0.0
        damping = 1e-3
        for _ in range(60):
            square = _motion(net, z, rows)
            for p in range(free):
                move[p, 0] = 0.0
                for j in range(free):
                    normal[p, j] = (damping + 1e-8) * (p == j)
                for i in range(few(n)):
                    move[p, 0] -= rows[i, 1 + p] * rows[i, 0]
                    for j in range(free):
                        normal[p, j] += rows[i, 1 + p] * rows[i, 1 + j]
            solve_in_place(normal, move)
            largest = 0.0
            for p in range(free):
                trial[ny + p], largest = z[ny + p] + move[p, 0], max(largest, abs(move[p, 0]))
            if largest < 1e-9:
                break
            better = _motion(net, trial, rows) <= square
            damping = damping / 10 if better else damping * 30
            for p in range(free if better else 0):
                z[ny + p] = trial[ny + p]
        for i in range(states.shape[1]):
            j = i if i < n else n + (i - n) % nu
            states[w, i] = y0[w, i] if i < ny else net.offset[j] + net.scale[j] * z[j]
    return states
