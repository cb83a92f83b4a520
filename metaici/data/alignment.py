"""Shifting a log's signals in time, for plants with direct feedthrough and for setpoints that arrive late."""

from typing import NamedTuple

import numpy as np

from metaici.data.episode import Episode


class Alignment(NamedTuple):
    """The time shifts that turn a log into data of a strictly causal plant whose controller acts at once.

    feedthrough: in open-loop data, y[k] already answers u[k].
    latency: where u was not logged, how many samples pass before the controller sees a logged setpoint.
    """

    feedthrough: bool = False
    latency: int = 0

    def inputs(self, u: np.ndarray) -> np.ndarray:
        """Return the (..., T, nu) open-loop inputs, one row earlier if there is feedthrough.

        The last row is repeated.
        """
        return _delayed(u, -int(self.feedthrough))

    def __call__(self, episode: Episode) -> Episode:
        """Return the episode with its inputs or its setpoint shifted by this alignment."""
        if self.feedthrough and episode.controller is None:
            u, measured = np.hsplit(self.inputs(episode.u), [episode.nu - episode.disturbances])
            return episode.with_signals(u=u, **{"disturbance": measured} if episode.disturbances else {})
        if self.latency and episode.u_assumed:
            return episode.with_signals(setpoint=_delayed(episode.setpoint, self.latency))
        return episode


def _delayed(signal: np.ndarray, rows: int) -> np.ndarray:
    return np.take(signal, np.arange(signal.shape[-2]) - rows, axis=-2, mode="clip") if rows else signal
