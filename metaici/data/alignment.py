"""How the rows of a log line up with the plant's own clock."""

from typing import NamedTuple

import numpy as np

from metaici.data.episode import Episode


class Alignment(NamedTuple):
    """Systems are strictly causal, and act on what their controller is told. Some logs are not quite like that.

    feedthrough: in open-loop data, y[k] already answers u[k].
    latency: where u was not logged, how many samples pass before the controller sees a logged setpoint.
    """

    feedthrough: bool = False
    latency: int = 0

    def inputs(self, u: np.ndarray) -> np.ndarray:
        """The (..., T, nu) open-loop inputs as the plant takes them. The last is held."""
        return _later(u, -int(self.feedthrough))

    def __call__(self, episode: Episode) -> Episode:
        """The episode on the plant's clock."""
        if self.feedthrough and episode.controller is None:
            u, measured = np.hsplit(self.inputs(episode.u), [episode.nu - episode.disturbances])
            return episode.with_signals(u=u, **{"disturbance": measured} if episode.disturbances else {})
        if self.latency and episode.u_assumed:
            return episode.with_signals(setpoint=_later(episode.setpoint, self.latency))
        return episode


def _later(signal: np.ndarray, rows: int) -> np.ndarray:
    return np.take(signal, np.arange(signal.shape[-2]) - rows, axis=-2, mode="clip") if rows else signal
