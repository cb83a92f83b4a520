"""The lead, lag and dead time through which a controller's feedforward sees the measured disturbances."""

from typing import Any, NamedTuple

import numpy as np

from closedloop_envs.arrays import Array, join, like
from closedloop_envs.controllers.base import BuiltinController, per_channel

SETTINGS = ("feedforward_lead", "feedforward_lag", "feedforward_delay")


class LeadLag(NamedTuple):
    """A lead-lag filter with dead time, for the feedforward of measured disturbances.

    f = (lead s + 1) exp(-delay s) / (lag s + 1) d for each disturbance d, by backward differences:

        f[k] = (lag f[k-1] + dt v[k] + lead (v[k] - v[k-1])) / (lag + dt),    v[k] = d[k - delay]

    `lead`, `lag` and `delay` have shape (disturbances,) and count samples. The filter starts at rest with the first d
    that it meets. Its state is a flag that it has started, then lag f - lead v, then the past d, oldest first.
    """

    lead: np.ndarray
    lag: np.ndarray
    delay: np.ndarray

    @classmethod
    def of(cls, controller: Any, disturbances: int) -> "LeadLag | None":
        """Return the filter of a built-in controller's feedforward, or None if that is static or absent."""
        loop = getattr(controller, "inner", controller)
        if not isinstance(loop, BuiltinController) or getattr(loop, "feedforward", None) is None:
            return None
        lead, lag, delay = (per_channel(name, getattr(loop, name), disturbances) / loop.dt for name in SETTINGS)
        return cls(lead, lag, np.round(delay).astype(int)) if np.any([lead, lag, delay]) else None

    @property
    def states(self) -> int:
        """The length of the state, which starts as zeros."""
        return 1 + len(self.lag) * (1 + int(self.delay.max()))

    def step(self, state: Array, d: Array) -> tuple[Array, Array]:
        """Return the next state and f, for the (..., disturbances) sample d."""
        n, longest = len(self.lag), int(self.delay.max())
        lead, lag, started = like(self.lead, d), like(self.lag, d), state[..., :1]
        memory = state[..., 1:] + (1 - started) * join((lag - lead) * d, *[d] * longest)
        queue = join(memory[..., n:], d)
        v = queue[..., [int(longest - delay) * n + i for i, delay in enumerate(self.delay)]]
        f = (memory[..., :n] + (1 + lead) * v) / (1 + lag)
        return join(0 * started + 1, lag * f - lead * v, queue[..., n:]), f

    def along(self, d: np.ndarray) -> np.ndarray:
        """Return f along the (T, disturbances) record d."""
        state, f = np.zeros(self.states), np.empty(d.shape)
        for k, sample in enumerate(d):
            state, f[k] = self.step(state, sample)
        return f

    def response(self, angles: np.ndarray) -> np.ndarray:
        """Return the frequency response at these angles, in radians per sample, as (len(angles), disturbances)."""
        difference = 1 - np.exp(-1j * angles[:, None])
        return (1 + self.lead * difference) / (1 + self.lag * difference) * np.exp(-1j * angles[:, None] * self.delay)
