"""The state of a batch of episodes at one step."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from closedloop_envs.channels import Channels


class Members(NamedTuple):
    """The family member that each row of a batch simulates. A field is None if all the rows share that part."""

    values: np.ndarray  # (batch, parameters), at the start of the episode
    changes: np.ndarray  # what the schedule drew for the episode
    tasks: np.ndarray | None = None  # (batch,) of Task
    own_reward: np.ndarray | None = None  # (batch,): whether the row's reward differs from the simulator's
    controllers: np.ndarray | None = None  # (batch,) of Controller
    gains: np.ndarray | None = None  # (batch, nu * ny); NaN unless the controller differs in its gain matrix alone


@dataclass(slots=True, eq=False)
class Snapshot:
    """A batch of episodes at step k. Nothing in it is changed once the simulator has returned it."""

    k: Any  # an int, or (batch,) ints once the rows have started at different times
    x: Channels
    xc: Channels
    output: Channels
    unit_noise: Channels
    y: Channels
    u: Channels
    load: Channels  # the state of the loads
    parameters: Channels  # those that act in the next step; none if they are fixed in the plant
    setpoint: np.ndarray  # (batch, ny)
    setpoint_due: Any  # the setpoint cannot change before this step: a number, or (batch,)
    valid: Any  # one channel of flags: the run has not diverged
    inside: Any  # one channel of flags: the run is within the domain
    allowed: Any  # one channel of flags: the outputs are within their limits
    members: Members | None

    def with_rows(self, rows: np.ndarray, fresh: "Snapshot") -> "Snapshot":
        """Return this batch with the episodes of `fresh` in the rows that have these indices."""
        batch, merged = len(self.setpoint), {}

        def by_row(old: Any, new: Any) -> Any:
            if old is None:
                return None
            array = np.array(old) if np.ndim(old) else np.full(batch, old)
            array[rows] = new
            return array

        for name in ("x", "xc", "output", "unit_noise", "y", "u", "load", "parameters"):
            old = getattr(self, name)
            merged[name] = np.array(old, dtype=float).reshape(len(old), batch)
            merged[name][:, rows] = np.reshape(getattr(fresh, name), (len(old), len(rows)))
        for name in ("k", "setpoint", "setpoint_due", "valid", "inside", "allowed"):
            merged[name] = by_row(getattr(self, name), getattr(fresh, name))
        members = self.members and fresh.members and Members(*map(by_row, self.members, fresh.members))
        return Snapshot(**merged, members=members)
