"""Proportional feedback."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs.arrays import Array, clip, times
from closedloop_envs.controllers.base import (
    BuiltinController,
    Limits,
    checked_limits,
    frozen_array,
    gain_matrix,
    magnitudes,
    per_channel,
)


class Gain(BuiltinController):
    """A proportional controller, C = clip(k (setpoint - y), +-feedback_limit)."""

    _LINEAR: ClassVar[dict[str, Any]] = {"limits": None, "feedback_limit": None}
    k: np.ndarray
    feedback_limit: np.ndarray | None

    def __init__(self, k: ArrayLike, *, feedback_limit: ArrayLike | None = None, limits: Limits = None) -> None:
        bound = None if feedback_limit is None else magnitudes("feedback_limit", feedback_limit, zero=False)
        self._store(k=frozen_array("k", k), feedback_limit=bound, limits=checked_limits(limits))

    def inputs(self, ny: int) -> int:
        nu = len(gain_matrix("k", self.k, ny))
        if self.feedback_limit is not None:
            per_channel("feedback_limit", self.feedback_limit, nu)
        return nu

    def init(self, y0: Array, setpoint0: Array, u0: Array | None = None) -> Array:
        return y0[..., :0]

    def _advance(self, xc: Array, y: Array, setpoint: Array) -> tuple[Array, Array]:
        c = times(gain_matrix("k", self.k, y.shape[-1]), setpoint - y)
        return xc, c if self.feedback_limit is None else clip(c, -self.feedback_limit, self.feedback_limit)
