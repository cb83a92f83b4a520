"""What a controller does on a model, in the figures by which loops are compared."""

from typing import NamedTuple

import numpy as np

from closedloop_envs.controllers import BuiltinController
from metaici.systems.equilibria import integrates
from metaici.tuning.search import Tuner

# A response has settled once it stays within this share of the step.
SETTLED = 0.05


class Performance(NamedTuple):
    """A loop's figures for the first tracked output and the first input, in seconds and the log's units; or NaN.

    ms, ms_posterior: the sensitivity's peak on the model, and the one that 95% of the posterior keep.
    gain_margin, phase_margin: as a factor and in degrees, for one input.
    overshoot, settling_time, travel: after the step of setpoint; in percent, and with the sum of |u[k] - u[k-1]|.
    load_peak, load_error: the largest |error| after the step of load, and its integral. A cascade has two loads.
    noise: the standard deviation that the sensor's noise gives u.
    """

    ms: float
    ms_posterior: float
    gain_margin: float = np.nan
    phase_margin: float = np.nan
    overshoot: float = np.nan
    settling_time: float = np.nan
    load_peak: float = np.nan
    load_error: float = np.nan
    travel: float = np.nan
    noise: float = np.nan

    @classmethod
    def of(cls, tuner: Tuner, controller: BuiltinController) -> "Performance":
        """Return the controller's figures on the tuner's scenarios."""
        scenarios, loops = tuner.scenarios, tuner.uncertainty.loops(controller)
        ms, drawn = (1 / each if each > 0 else np.inf for each in tuner.uncertainty.margin(loops)[:2])
        if ms == np.inf:
            return cls(ms, drawn)
        found, dt, output = scenarios.run(controller), scenarios.model.dt, scenarios.tracked[0]
        y, goal = found.y[0, :, output], scenarios.setpoint[0, -1, output]
        # Without integral action the loop settles beside its setpoint.
        final = goal if integrates(controller, scenarios.model.ny) else y[-1]
        outside = np.flatnonzero(~(abs(y - final) <= SETTLED * abs(goal - y[0])))
        settling = outside.max(initial=-1) + 1
        slow = settling > 0.8 * len(y) or abs(y[-1] - y[-len(y) // 5]) > SETTLED / 2 * abs(goal - y[0])
        loaded = slice(scenarios.changes, None if found.u.shape[2] == 1 else scenarios.changes + 1)
        load = abs(found.y[loaded, 1:, output] - scenarios.setpoint[-1, :, output])
        margins = loops[0].classical_margins() if found.u.shape[2] == 1 else (np.nan, np.nan)
        return cls(
            ms,
            drawn,
            *margins,
            overshoot=100 * max(float(np.max((y - goal) / (goal - y[0]))), 0.0),
            settling_time=np.inf if slow else float(settling * dt),
            load_peak=float(load.max()),
            load_error=float(load.sum() * dt),
            travel=float(abs(np.diff(found.u[0, :, 0], prepend=scenarios.rest.u[0])).sum()),
            noise=float(loops[0].noise(scenarios.model.profile.sensor_variance)[0]),
        )
