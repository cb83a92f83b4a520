"""The stability of a model's closed loop, checked on the discrete step that users run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from closedloop_envs.system import Controller, System
from metaici._util.differences import jacobian
from metaici.systems.certificate import Claim
from metaici.systems.compiled import Compiled
from metaici.systems.equilibria import engaged, least_squares
from metaici.systems.loops import Drive, close_loop, run, split_delay
from metaici.systems.profile import Profile

# A radius nearer to 1 than this is within the error of a Jacobian from differences.
MARGIN = 1e-7
# The cost of eigenvalues is cubic in the number of past inputs that a state holds.
LONGEST_QUEUE = 400


@dataclass(frozen=True, eq=False)
class Loop:
    """A plant under a controller, with the setpoint held and r at its mean in the data."""

    plant: System
    controller: Controller
    setpoint: np.ndarray
    profile: Profile

    @cached_property
    def _controller_states(self) -> np.ndarray:
        y, p = self.plant.output(self.profile.states), self.profile
        return engaged(
            self.controller, y, np.tile(self.setpoint, (len(y), 1)), np.tile(p.u_mean - p.r_mean, (len(y), 1))
        )

    @cached_property
    def _queue(self) -> int:
        """How many of the plant's states are past inputs."""
        return int(split_delay(self.plant)[1].max(initial=0)) * len(self.profile.u_mean)

    def _scale(self, states: int) -> np.ndarray:
        xc, least = np.abs(self._controller_states).max(axis=0), np.ptp(self.profile.u_range, axis=0).min() * 1e-3
        return np.concatenate([self.profile.state_scale[:states], np.maximum(xc, least)])

    def _stepper(self, plant: System) -> Callable[[np.ndarray], np.ndarray]:
        loop, r = close_loop(plant, self.controller, self.setpoint), self.profile.r_mean
        return lambda x: loop.step(x, np.broadcast_to(r, (*x.shape[:-1], len(r))))

    @cached_property
    def equilibrium(self) -> np.ndarray | None:
        """The closed loop's equilibrium (plant state, then controller state) nearest the data's mean y, or None."""
        p, y, core = self.profile, np.stack([self.setpoint, self.profile.y_mean]), split_delay(self.plant)[0]
        n, step = len(p.state_scale) - self._queue, self._stepper(core)  # Dead time moves no equilibrium.
        xc, scale = engaged(self.controller, y, y[[0, 0]], np.tile(p.u_mean - p.r_mean, (2, 1))), self._scale(n)
        points = least_squares(lambda x: (step(x) - x) / scale, np.hstack([core.init(y), xc]), scale)
        with np.errstate(all="ignore"):
            points = points[np.abs((step(points) - points) / scale).max(axis=1) < 1e-9]
        if not len(points):
            return None
        distance = np.abs((core.output(points[:, :n]) - p.y_mean) / np.ptp(p.y_range, axis=0)).sum(axis=1)
        x, xc = np.split(points[distance.argmin()], [n])
        u = self.controller.step(xc, core.output(x), self.setpoint, p.r_mean)[1]
        return np.concatenate([x, np.resize(u, self._queue), xc])

    @cached_property
    def spectral_radius(self) -> float:
        """The spectral radius of the closed loop's Jacobian at its equilibrium, or NaN if none was found."""
        if self._queue > LONGEST_QUEUE or self.equilibrium is None:
            return np.nan
        slopes = jacobian(self._stepper(self.plant), self.equilibrium, self._scale(len(self.profile.state_scale)))
        return float(np.abs(np.linalg.eigvals(slopes)).max())

    def outputs(self, steps: int, starts: slice = slice(None)) -> np.ndarray:
        """Simulate the closed loop from the states that the profile kept, and return the (N, steps + 1, ny) outputs."""
        x, xc = self.profile.states[starts], self._controller_states[starts]
        r, setpoint = (np.tile(value, (len(x), steps, 1)) for value in (self.profile.r_mean, self.setpoint))
        return run(self.plant, x, Drive.under(self.controller, xc, r, setpoint)).y

    def horizon(self, least: int) -> int:
        """Return enough steps, and at least `least`, for the slowest mode to grow or decay by e^10.

        The result is capped.
        """
        rate = abs(np.log(max(self.spectral_radius, 0.1))) if np.isfinite(self.spectral_radius) else np.inf
        most = 50_000 if isinstance(split_delay(self.plant)[0], Compiled) else 2000
        return int(min(max(least, 10 / max(rate, 1e-9)), most))

    def diverges(self) -> bool:
        """Return whether the closed loop diverges from most of the states in the data."""
        steps = 200 if self.spectral_radius < 1 else self.horizon(2 * int(self.profile.longest))
        return bool(self.profile.escaped(self.outputs(steps, slice(4, None, 8))).mean() > 0.5)

    def nears_setpoint(self) -> bool:
        """Return whether the closed loop is stable and ends no further from its setpoint than the data were.

        A short record may show so little of the way there that the rest of it looks like running away.
        """
        if not self.spectral_radius < 1:
            return False
        y = self.outputs(self.horizon(200), slice(4, None, 8))[:, -1]
        return bool(np.all(np.abs(y - self.setpoint) <= np.abs(self.profile.y_range - self.setpoint).max(axis=0)))

    def local_claim(self) -> Claim:
        """Return the claim of local stability at the equilibrium, by Lyapunov's indirect method."""
        if self.equilibrium is None:
            return Claim("local", "not proved", "No equilibrium of the closed loop was found at this setpoint.")
        if np.isnan(self.spectral_radius):
            return Claim(
                "local", "not proved", f"The dead time holds over {LONGEST_QUEUE} past inputs: too many to check."
            )
        n = len(self.profile.state_scale)
        y = self.plant.output(self.equilibrium[:n])
        xc, r, nudge = self.equilibrium[n:], self.profile.r_mean, 1e-4 * np.ptp(self.profile.u_range, axis=0)
        low, u, high = (self.controller.step(xc, y, self.setpoint, r + side * nudge)[1] for side in (-1, 0, 1))
        constants = {"spectral_radius": self.spectral_radius, "y": y, "u": u, "setpoint": self.setpoint, "r": r}
        if not np.allclose(high - low, 2 * nudge, rtol=1e-3, atol=0):
            return Claim("local", "not proved", "An actuator limit is active at the equilibrium.", constants)
        if not self.spectral_radius < 1 - MARGIN:
            return Claim("local", "not proved", "The model's closed loop is unstable or marginal.", constants)
        statement = (
            "The model's closed loop is locally exponentially stable at rest: the Jacobian of its step, controller "
            "states included, has a spectral radius below 1. The size of the region of attraction is not proved."
        )
        return Claim("local", "proved", statement, constants)

    def settling_claim(self) -> Claim:
        """Return a claim, tested only by simulation, of how often the loop comes to rest from the data's states."""
        steps = self.horizon(200 + 20 * self._queue)
        with np.errstate(all="ignore"):
            y = self.outputs(steps)
            still = np.ptp(y[:, -steps // 10 :], axis=1) < 0.01 * np.ptp(self.profile.y_range, axis=0)
        share = float(np.mean(still.all(axis=1) & ~self.profile.escaped(y)))
        statement = (
            f"The model's closed loop came to rest from {share:.0%} of {len(y)} states of the data. "
            "This proves nothing about other states, setpoints or excitation."
        )
        return Claim("settles", "tested", statement, {"share": share, "steps": steps})
