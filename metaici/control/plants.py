"""Learned plants in the form that envs and planners step fastest: one for a whole batch, or one for each row."""

from collections.abc import Sequence

import numpy as np

from closedloop_envs.channels import Channels
from closedloop_envs.system import System
from metaici.kernels import columns
from metaici.kernels.plant import CompiledPlant


def batched(plants: Sequence[System]) -> System:
    """One plant, for any batch; or several of one structure, of which plant i takes row i."""
    compiled = [plant for plant in plants if isinstance(plant, CompiledPlant)]
    if len(compiled) == len(plants):
        return _Networks(compiled)
    return plants[0] if len(plants) == 1 else _Rows(plants)


class _Rows:
    def __init__(self, plants: Sequence[System]) -> None:
        self.plants = plants

    def init(self, y0: np.ndarray) -> np.ndarray:
        return self._each("init", y0)

    def output(self, x: np.ndarray) -> np.ndarray:
        return self._each("output", x)

    def step(self, x: np.ndarray, v: np.ndarray) -> np.ndarray:
        return self._each("step", x, v)

    def _each(self, method: str, *arrays: np.ndarray) -> np.ndarray:
        if len(self.plants) == 1:
            return getattr(self.plants[0], method)(*arrays)
        return np.stack([getattr(plant, method)(*rows) for plant, *rows in zip(self.plants, *arrays, strict=True)])


class _Networks(_Rows):
    def __init__(self, plants: Sequence[CompiledPlant]) -> None:
        super().__init__(plants)
        net = plants[0].network
        self._ny, self._width = net.ny, net.n + (net.delay + 1) * net.nu
        self._packed = np.stack([columns.pack(plant.network) for plant in plants])

    def output(self, x: np.ndarray) -> np.ndarray:
        return x[..., : self._ny]

    def step(self, x: np.ndarray, v: np.ndarray) -> np.ndarray:
        given = np.concatenate([x, v], axis=-1, dtype=float)
        return self._step(given.reshape(-1, given.shape[-1]).T.copy()).T.reshape(x.shape)

    def step_channels(self, x: Channels, u: Channels) -> tuple[Channels, Channels]:
        given = np.array([*x, *u])
        x = self._step(given[:, None]).ravel().tolist() if given.ndim == 1 else self._step(given)
        return x, x[: self._ny]

    def _step(self, given: np.ndarray) -> np.ndarray:
        if len(given) != self._width or len(self._packed) not in (1, given.shape[1]):  # The kernel checks no bounds.
            raise ValueError(
                f"Expected {self._width} states and inputs, for {len(self._packed)} plants; got shape {given.T.shape}."
            )
        return columns.step(self._packed, given)
