"""Compiled twin of one `StateSpace` step, vectorised over the batch. Envs and planners call it at every sample.

The weights come as one vector, because each array argument adds to the cost of a call.
"""

import numpy as np

from metaici.codegen.jit import inner, jit
from metaici.kernels.state_space import Network
from metaici.kernels.tanh import tanh_in_place

# So many runs at a time keep the tanh layer in the first-level cache.
BLOCK = 128


def pack(net: Network) -> np.ndarray:
    """The weights as `step` reads them."""
    layer = np.vstack([net.bias, net.w])
    slope = np.column_stack([net.linear[:, -1], net.linear[:, :-1], net.v]).T
    parts = ((net.n, net.nu, net.q, net.m, len(net.tableau)), net.offset, net.scale, net.tableau, layer, slope)
    return np.concatenate([np.ravel(part) for part in parts])


@inner
def _affine(target: np.ndarray, height: int, matrix: np.ndarray, source: np.ndarray, width: int, size: int) -> None:
    """target = M (1, source) for `size` runs. M is (height, 1 + width), stored by columns."""
    if size == 1:  # One run vectorises over the rows of M instead.
        for i in range(height):
            target[i] = matrix[i]
        for p in range(width):
            column, value = matrix[(p + 1) * height :], source[p]
            for i in range(height):
                target[i] += column[i] * value
        return
    for i in range(height):
        row, bias = target[i * size :], matrix[i]
        for r in range(size):
            row[r] = bias
        for p in range(width):
            values, weight = source[p * size :], matrix[(p + 1) * height + i]
            for r in range(size):
                row[r] += weight * values[r]


@inner
def _block(packed: np.ndarray, given: np.ndarray, result: np.ndarray, first: int, size: int, work: np.ndarray) -> None:
    """Step the runs from `first` on. Each part of `work` holds rows of `size` numbers, end to end."""
    n, nu, q, m, stages = int(packed[0]), int(packed[1]), int(packed[2]), int(packed[3]), int(packed[4])
    offset, scale, tableau = packed[5:], packed[5 + n + nu :], packed[5 + 2 * (n + nu) :]
    layer = tableau[2 * stages :]
    slope = layer[q * (m + 1) :]
    # z is (x, u, tanh), so that dx/dt is one product.
    old, x, k, z = work, work[n * size :], work[2 * n * size :], work[3 * n * size :]
    tanh = z[(n + nu) * size : (n + nu + q) * size]
    for i in range(n + nu):  # Under dead time, the rows after x hold the oldest input.
        source, row = given[i, first:], z[i * size :]
        for r in range(size):
            row[r] = (source[r] - offset[i]) / scale[i]
    for r in range(n * size):
        old[r] = x[r] = z[r]
    for stage in range(stages):
        node, weight = tableau[2 * stage], tableau[2 * stage + 1]
        for r in range(n * size if stage else 0):
            z[r] = old[r] + node * k[r]
        _affine(tanh, q, layer, z, m, size)
        tanh_in_place(tanh)
        _affine(k, n, slope, z, n + nu + q, size)
        for r in range(n * size):
            x[r] += weight * k[r]
    for i in range(len(result)):
        row, source = result[i, first:], x[i * size :] if i < n else given[i + nu, first:]
        shift, factor = (offset[i], scale[i]) if i < n else (0.0, 1.0)
        for r in range(size):
            row[r] = shift + factor * source[r]


@jit
def step(packed: np.ndarray, given: np.ndarray) -> np.ndarray:
    """The next (states, batch) state from `given`, the state stacked on u, in the user's units.

    `packed` has one row of weights for all the runs, or one for each.
    """
    n, nu, q, batch = int(packed[0, 0]), int(packed[0, 1]), int(packed[0, 2]), given.shape[1]
    block = min(BLOCK, batch) if len(packed) == 1 else 1
    result, work = np.empty((len(given) - nu, batch)), np.empty((4 * n + nu + q) * block)
    for first in range(0, batch, max(block, 1)):
        _block(packed[first % len(packed)], given, result, first, min(block, batch - first), work)
    return result
