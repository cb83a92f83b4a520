"""The conditions under which a plant runs: its sensors, its loads, its limits, and what ends an episode."""

from typing import Any, NamedTuple

from closedloop_envs.checks import channel_limits, choice, finite, per_channel
from closedloop_envs.loads import ProcessNoise, checked_loads


class Conditions(NamedTuple):
    """The sensor noise and resolution, the loads, the output limits and the ending rule of a `PlantEnv`."""

    noise: Any = 0.0
    resolution: Any = 0.0
    loads: Any = ()
    output_limits: Any = None
    terminate_on: Any = ()

    def checked(self, ny: int) -> "Conditions":
        """Return these conditions in the forms that a simulator with `ny` outputs reads, or raise ValueError."""
        noise = finite("noise", self.noise)
        per_channel("noise, a standard deviation,", self.noise, ny)
        limits = None if self.output_limits is None else channel_limits("output_limits", self.output_limits, ny)
        listed = self.terminate_on if isinstance(self.terminate_on, list | tuple | set) else (self.terminate_on,)
        endings = tuple(choice("Each entry of terminate_on", name, "diverged", "violated") for name in listed)
        if "violated" in endings and limits is None:
            raise ValueError("terminate_on='violated' needs output_limits, (low, high).")
        resolution, loads = per_channel("resolution", self.resolution, ny), checked_loads(self.loads)
        return Conditions(noise if noise.ndim else float(noise), resolution, loads, limits, endings)

    def changed(self, **given: Any) -> "Conditions":
        """Return the conditions with those replaced that are given and are not None.

        Whoever asks for no noise wants clean outputs, so that turns the rounding off too, unless a resolution is given.
        """
        given = {name: value for name, value in given.items() if value is not None}
        if "noise" in given and not finite("noise", given["noise"]).any():
            given.setdefault("resolution", 0.0)
        return self._replace(**given)

    def for_another_plant(self) -> "Conditions":
        """Return the conditions without any process noise, which is stated in the states of one particular plant."""
        return self._replace(loads=tuple(load for load in self.loads if not isinstance(load, ProcessNoise)))
