import gymnasium as gym
import numpy as np
import pytest

import metaici
from metaici import PID, Gain, LinearController
from metaici.systems.loops import Drive, run


@pytest.mark.parametrize(
    "controller",
    [
        Gain([3.0, 0.5], feedback_limit=1.0),
        Gain([3.0, 0.5], limits=(-2, 2)),
        PID([3.0, 0.0], [1.0, 0.0], [0.2, 0.0], dt=0.05, limits=(-2, 2), derivative_filter=0.1),
        LinearController([[0.5]], [[1.0, 0.2]], [[0.3]], [[2.0, 0.1]], dt=0.05),
    ],
)
def test_the_exact_loop_of_a_plant_rebuilds_that_plant(controller):
    plant, setpoint = gym.make("closedloop_envs:Pendulum-OpenLoop-v0").unwrapped.plant, np.array([0.4, 0.0])
    rebuilt = metaici.open_loop(metaici.close_loop(plant, controller, setpoint), controller, setpoint)
    rng = np.random.default_rng(0)
    y0, drive = rng.normal(size=(3, 2)), Drive.open(rng.uniform(-2, 2, (3, 80, 1)), 2)
    assert np.allclose(run(rebuilt, rebuilt.init(y0), drive).y, run(plant, plant.init(y0), drive).y)
