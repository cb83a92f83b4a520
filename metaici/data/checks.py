"""Checks on lists of episodes, made before anything is learned from them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from closedloop_envs.checks import same_period
from metaici.data.episode import Episode


class Signature(NamedTuple):
    """The numbers of outputs and inputs and the sample time, which all the data of one model must share."""

    ny: int
    nu: int
    dt: float

    @classmethod
    def of(cls, episode: Episode) -> "Signature":
        return cls(episode.ny, episode.nu, episode.dt)

    def require(self, episode: "Episode | Signature", name: str, source: str) -> None:
        """Raise ValueError unless the episode has this signature.

        `name` and `source` name the two sides in the message.
        """
        if (episode.ny, episode.nu) != (self.ny, self.nu):
            raise ValueError(
                f"{name} has {episode.ny} outputs and {episode.nu} inputs, but {source} has {self.ny} and "
                f"{self.nu}. Use the same channels, as (time, channel) arrays."
            )
        if not same_period(episode.dt, self.dt):
            raise ValueError(
                f"{name} has sample time dt={episode.dt:g}, but {source} has dt={self.dt:g}. "
                "Record or resample them at one rate."
            )


def as_episodes(episodes: Episode | Iterable[Episode], name: str = "episodes") -> list[Episode]:
    """Return the argument as a non-empty list of episodes with the same channels and sample time, or raise."""
    if isinstance(episodes, Episode):
        episodes = [episodes]
    if not isinstance(episodes, Iterable):
        raise ValueError(f"{name} must be a list of Episode; got {type(episodes).__name__}.")
    found = list(episodes)
    if not found:
        raise ValueError(f"{name} is empty. Pass at least one Episode.")
    for i, episode in enumerate(found):
        if not isinstance(episode, Episode):
            raise ValueError(
                f"{name}[{i}] must be an Episode; got {type(episode).__name__}. Wrap arrays as Episode(y, u, dt=...)."
            )
        if not episode.steps:
            raise ValueError(f"{name}[{i}] has a single row of y. An episode needs two or more.")
        Signature.of(found[0]).require(episode, f"{name}[{i}]", f"{name}[0]")
        require_disturbances(episode, found[0].disturbances, f"{name}[{i}]", f"{name}[0]")
    return found


def require_disturbances(episode: Episode, disturbances: int, name: str, source: str) -> None:
    """Raise ValueError unless the episode has this many measured disturbances among its inputs.

    Otherwise MPC could take a disturbance for an input that it can move.
    """
    if episode.disturbances != disturbances:
        raise ValueError(
            f"{name} has {episode.disturbances} measured disturbances among its inputs, but {source} has "
            f"{disturbances}. Pass the same signals as `disturbance` in both."
        )


def as_task(episodes: Episode | Iterable[Episode], name: str = "episodes", every_y: bool = True) -> list[Episode]:
    """Return the checked episodes of one plant, and refuse them if an input or an output is constant.

    With `every_y=False`, constant outputs are allowed as long as one output varies.
    """
    task = as_episodes(episodes, name)
    for symbol, rows in (("y", stack(task, "y_filled")), ("u", stack(task, "u"))):
        frozen = np.flatnonzero(np.ptp(rows, axis=0) <= 1e-12 * np.abs(rows).max(axis=0))
        if len(frozen) and (every_y or symbol == "u" or len(frozen) == task[0].ny):
            raise ValueError(
                f"{symbol}[:, {frozen[0]}] is constant ({rows[0, frozen[0]]:g}) over all of {name}, so it shows "
                "nothing of the dynamics. Drop that channel, or record with excitation or setpoint changes."
            )
    return task


def stack(task: list[Episode], name: str) -> np.ndarray:
    """Return the signal `name` of all the episodes, concatenated in time."""
    return np.concatenate([getattr(episode, name) for episode in task])


def in_fixed_order(task: list[Episode]) -> list[Episode]:
    """Return the episodes sorted by their content, so that no result depends on the order they were given in."""
    return sorted(task, key=lambda e: (e.steps, e.y_filled[:2].tolist(), e.y.tobytes(), e.u.tobytes()))
