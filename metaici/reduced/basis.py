"""Proper orthogonal decomposition (POD): the few modes that hold most of the snapshots' energy."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs.checks import count, positive
from metaici.data.arrays import numbers
from metaici.reduced.runs import records

# With more snapshots and more states than this, the leading modes come from a randomised SVD.
LARGE = 600
# Left to itself, POD keeps this share of the energy, in no more than this many modes.
ENERGY = 0.9999
USUAL_RANK = 20
# It keeps this many states, or fewer, as they are.
FEW_STATES = 10


@dataclass(frozen=True, eq=False, repr=False)
class POD:
    """A basis of orthonormal (n, rank) modes, in which state = offset + modes x. `pod` makes one.

    energy: the share of the snapshots' squared distance from `offset` in each mode.
    """

    modes: np.ndarray
    offset: np.ndarray
    energy: np.ndarray

    @property
    def rank(self) -> int:
        """The number of modes."""
        return self.modes.shape[1]

    @property
    def reduces(self) -> bool:
        """Whether the coordinates differ from the state itself, apart from the offset."""
        return self.rank < len(self.modes) or not np.array_equal(self.modes, np.eye(self.rank))

    def project(self, states: ArrayLike, name: str = "states") -> np.ndarray:
        """Return the (..., rank) coordinates of the (..., n) states."""
        array = np.atleast_1d(numbers(name, states))
        if array.shape[-1] != len(self.modes):
            raise ValueError(f"{name} must have shape (..., {len(self.modes)}), the full state; got {array.shape}.")
        return (array - self.offset) @ self.modes

    def lift(self, x: np.ndarray) -> np.ndarray:
        """Return the (..., n) states that the (..., rank) coordinates x stand for."""
        return self.offset + x @ self.modes.T

    def __repr__(self) -> str:
        return f"POD({self.rank} modes of {len(self.modes)} states, {self.energy.sum():.4%} of the energy)"


def pod(
    states: Any, *, rank: int | None = None, energy: float | None = None, centre: Any = False, seed: int = 0
) -> POD:
    """Return the POD basis of some snapshots: their leading right singular vectors.

    states: a list of (time, n) arrays, one for each run.

    rank: the number of modes. With rank = n the states are kept as they are.
    energy: in place of `rank`, the share of the energy to keep, such as 0.999. With neither, it keeps up to 10
        states as they are. Of more it keeps 99.99%, in at most 20 modes and without those that are noise in time.
    centre: True subtracts the mean snapshot first, and an (n,) array subtracts that state.
    seed: seeds the randomised SVD that is used for large data.
    """
    runs, seed = records("states", states), count("seed", seed, least=0)
    snapshots = np.concatenate(runs)
    rank = None if rank is None else require_rank(rank, *snapshots.shape)
    if energy is not None and (rank is not None or positive("energy", energy) > 1):
        raise ValueError(f"Give rank, or energy in (0, 1], but not both; got rank={rank} and energy={energy}.")
    n = snapshots.shape[1]
    offset = snapshots.mean(axis=0) * centre if isinstance(centre, bool | np.bool_) else numbers("centre", centre)
    if offset.shape != (n,):
        raise ValueError(f"centre must be True, False or a state of shape ({n},); got shape {offset.shape}.")
    snapshots -= offset
    total = np.linalg.norm(snapshots) ** 2
    if not 0 < total < np.inf:
        raise ValueError(
            f"The states' sum of squares about the centre is {total:g}. Pass runs that move, in sane units."
        )

    if rank == n or (rank is None and energy is None and n <= FEW_STATES):
        sizes = np.linalg.norm(snapshots, axis=0)
        spanned = int(np.linalg.matrix_rank(snapshots / np.where(sizes > 0, sizes, 1)))
        if spanned == n:
            return POD(np.eye(n), offset, sizes**2 / total)
        rank = rank or spanned
        _require_span(rank, spanned)
    wanted, share = rank or USUAL_RANK, energy or ENERGY
    while True:
        values, modes = _leading_svd(snapshots, wanted, seed)
        spanned = int(np.sum(values > values[0] * max(snapshots.shape) * np.finfo(float).eps))
        shares = values[:spanned] ** 2 / total
        if energy is None or shares.sum() >= share or spanned < len(values) or len(values) == min(snapshots.shape):
            break
        wanted *= 2
    kept = rank or min(int(np.searchsorted(np.cumsum(shares), share)) + 1, spanned)
    _require_span(kept, spanned)
    # A mode's sign is arbitrary. Fixing it makes results repeat across linear algebra libraries.
    modes = modes[:, :kept] * np.sign(modes[np.abs(modes[:, :kept]).argmax(axis=0), np.arange(kept)])
    basis = POD(np.ascontiguousarray(modes), offset, shares[:kept])
    if rank is None and energy is None:
        kept = min(_smooth_modes(basis, runs), USUAL_RANK)
        basis = replace(basis, modes=basis.modes[:, :kept].copy(), energy=shares[:kept])
    return basis


def require_rank(rank: int, snapshots: int, n: int) -> int:
    """Return the rank as an int, or raise ValueError if data of this shape cannot have so many modes."""
    if count("rank", rank) > min(snapshots, n):
        raise ValueError(
            f"rank={rank} is above the data's: {snapshots} snapshots of {n} states have rank {min(snapshots, n)} "
            "at most. Lower the rank. Arrays are (time, n)."
        )
    return int(rank)


def _require_span(rank: int, spanned: int) -> None:
    if rank > spanned:
        raise ValueError(f"rank={rank} is above the data's rank, {spanned}. Use rank={spanned} or less, or add runs.")


def _leading_svd(snapshots: np.ndarray, rank: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return at least `rank` leading singular values and right vectors, by subspace iteration for large data."""
    width = 2 * rank + 10
    if min(snapshots.shape) > max(LARGE, 2 * width):
        sketch = np.random.default_rng(seed).normal(size=(width, snapshots.shape[1]))
        for _ in range(3):
            sketch = np.linalg.qr(snapshots @ sketch.T)[0].T @ snapshots
        snapshots = sketch
    elif len(snapshots) > snapshots.shape[1]:
        snapshots = np.asarray(np.linalg.qr(snapshots, mode="r"))
    _, values, vectors = np.linalg.svd(snapshots, full_matrices=False)
    return values, vectors.T


def _smooth_modes(basis: POD, runs: list[np.ndarray]) -> int:
    """Return the number of modes up to the last one that is not mostly noise in time, or all if none is smooth."""
    coordinates = [basis.project(run) for run in runs]
    jumps = sum((np.diff(x, axis=0) ** 2).sum(axis=0) for x in coordinates)
    sizes = sum((x[1:] ** 2 + x[:-1] ** 2).sum(axis=0) for x in coordinates)
    smooth = np.flatnonzero(jumps < 0.5 * sizes)  # The ratio is 1 for white noise.
    return int(smooth[-1]) + 1 if len(smooth) else basis.rank
