"""Choosing the informative parts of a long log, on which the model's structure is then selected."""

import numpy as np

from metaici._util.differences import variation
from metaici.data.checks import stack
from metaici.data.episode import Episode

# This share of the excerpt is spread evenly over the log, however little excitation there is.
EVEN_SHARE = 0.1


def excerpt(task: list[Episode], rows: int) -> list[Episode]:
    """Return about `rows` steps from all over the data, as whole episodes or long stretches.

    A stretch is picked in proportion to how much r and the setpoint vary in it, since most of a long log is at rest.
    Going by y would pick the disturbances.
    """
    if sum(episode.steps for episode in task) <= 1.3 * rows:
        return task
    counts, owner, begin, sizes = even_pieces(np.array([len(episode.r) for episode in task]), rows // 4)

    signals = np.hstack([stack(task, "r"), stack(task, "setpoint")])
    signals = (signals - signals[0]) / variation(signals)
    sums, squares = (np.add.reduceat(signals**power, np.cumsum(sizes) - sizes) for power in (1, 2))
    energy = np.maximum(squares - sums**2 / sizes[:, None], 0).sum(axis=1)
    weights = EVEN_SHARE * sizes / sizes.sum() + (1 - EVEN_SHARE) * energy / (energy.sum() + 1e-6)

    picks = max(1, rows * len(sizes) // sizes.sum())
    for _ in range(20):  # No stretch can be picked twice.
        weights = np.minimum(weights, weights.sum() / picks)
    chosen = np.unique(np.searchsorted(np.cumsum(weights), (np.arange(picks) + 0.5) / picks * weights.sum()))
    end = begin + sizes
    return [task[owner[i]] if counts[owner[i]] == 1 else task[owner[i]][begin[i] : end[i]] for i in chosen]


def even_pieces(lengths: np.ndarray, longest: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Cut each of the `lengths` into the fewest nearly equal pieces of at most `longest`.

    Returns the number of pieces of each length, and then each piece's owner, start within it, and size.
    """
    counts = -(-lengths // longest)
    owner = np.repeat(np.arange(len(lengths)), counts)
    place = np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
    begin, end = ((place + side) * lengths[owner] // counts[owner] for side in (0, 1))
    return counts, owner, begin, end - begin
