"""Whether what a model leaves unexplained follows what drove the loop, and what error of its response that implies.

With e the logged signal less the model's free run, and G the model's response,

    e_y - G e_u = (true response - G) u + loads and noise.

Under feedback u follows the loads too, so the free run's own u serves as an instrument. In each octave, an F test
compares the part that it explains with the rest.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy.special

from metaici.models.evaluation import Run
from metaici.models.linearization import LinearPlant
from metaici.systems.profile import OCTAVES

# The chance of a false alarm, and the share of the response below which an error does not matter.
FALSE_ALARM, TOLERANCE = 0.01, 0.1


class ResidualTest(NamedTuple):
    """The test's result in each octave that the data reach. `edges` are in radians per sample."""

    edges: np.ndarray  # (bands, 2)
    error: np.ndarray  # (bands, ny, nu): the estimate of true response - G, without the dead time
    share: np.ndarray  # (bands, ny): the size of its effect on y, over that of G
    chance: np.ndarray  # (bands, ny): the share that chance could give
    matters: np.ndarray  # (bands,): whether a loop could act there

    @property
    def clear(self) -> np.ndarray:
        """Where the error is beyond both chance and the tolerance, with shape (bands, ny)."""
        return self.share > np.maximum(self.chance, TOLERANCE)

    @property
    def passes(self) -> bool:
        return not self.clear[self.matters].any()

    def correction(self, plant: LinearPlant, angles: np.ndarray) -> np.ndarray:
        """Return what to add to G for the errors that are `clear`, with shape (angles, ny, nu)."""
        inside = (self.edges[:, 0] < angles[:, None]) & (angles[:, None] <= self.edges[:, 1])
        late = np.exp(-1j * np.outer(angles, plant.input_dead_times))[:, None]
        return np.tensordot(inside, self.error * self.clear[..., None], 1) * late


def residual_test(runs: list[Run], plant: LinearPlant) -> ResidualTest | None:
    """Test the runs' errors. Returns None if the runs diverge or are too short, or if unknown feedback moved u."""
    spectra = []
    for run in runs:
        episode, rows = run.episode, len(run.u)
        unknown = episode.controller is None and episode.referenced and not episode.manual
        if rows < 16 or unknown or not np.all(abs(np.hstack([run.y[:-1], run.u])) < 1e100):
            continue
        y, u = (signal[run.warmup :][:rows] for signal in (episode.y_filled, episode.u))
        # Differences and a taper keep a drift, or the ends of the record, from leaking into every octave.
        taper = np.sin(
            np.pi / 2 * np.minimum(np.minimum(np.arange(1, rows), np.arange(rows - 1, 0, -1)) * 10 / rows, 1)
        )
        y_error, logged, free = (
            np.fft.rfft(np.diff(signal, axis=0) * taper[:, None] ** 2, axis=0)[1:]
            for signal in (y - run.y[:rows], u, run.u)
        )
        angles = 2 * np.pi * np.arange(1, len(free) + 1) / (rows - 1)
        gains, late = plant.response(angles), np.exp(-1j * np.outer(angles, plant.input_dead_times))
        left = y_error - (gains @ (logged - free)[..., None])[..., 0]
        spectra.append((angles, left, (gains @ free[..., None])[..., 0], logged * late, free * late))
    if not spectra:
        return None
    angles, *signals = map(np.concatenate, zip(*spectra, strict=True))
    nu, found = len(plant.input_dead_times), []
    bands = [(low, high) for low, high in pairwise(OCTAVES) if np.sum((low < angles) & (angles <= high)) >= nu + 3]
    for low, high in bands:
        left, effect, logged, free = (signal[(low < angles) & (angles <= high)] for signal in signals)
        basis, sizes, _ = np.linalg.svd(free, full_matrices=False)
        if not (rank := np.sum(sizes > 1e-9 * sizes.max(initial=0))):
            continue
        projection, rest = basis[:, :rank].conj().T, len(free) - rank
        explained, size = np.sum(abs(projection @ left) ** 2, axis=0), np.sum(abs(effect) ** 2, axis=0) + 1e-300
        limit = scipy.special.fdtri(2 * rank, 2 * rest, 1 - FALSE_ALARM / len(bands) / left.shape[1]) * rank / rest
        chance = limit * np.maximum(np.sum(abs(left) ** 2, axis=0) - explained, 0)
        # Where noise and loads move u far more than the instrument does, the estimate is only that of 1 / controller.
        if np.linalg.norm(projection @ logged) < 0.5 * np.linalg.norm(logged):
            continue
        error = np.linalg.lstsq(projection @ logged, projection @ left)[0].T
        found.append(((low, high), error, np.sqrt(explained / size), np.sqrt(chance / size)))
    if not found:
        return None
    edges, error, share, chance = map(np.array, zip(*found, strict=True))
    highest = plant.phase_crossover(max(run.episode.steps for run in runs))
    return ResidualTest(edges, error, share, chance, edges[:, 0] < highest)
