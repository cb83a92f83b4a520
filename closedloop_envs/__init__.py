"""Gymnasium environments of plants under feedback, and the controllers that close their loops.

Importing the package registers `<Family>-ClosedLoop-v0` and `<Family>-OpenLoop-v0` for each of the built-in
families, whose names `families()` returns.
"""

from closedloop_envs.changes import Jump, Ramp
from closedloop_envs.continuous import ContinuousPlant
from closedloop_envs.controllers import PID, Cascade, Gain, LinearController, Policy, ScheduledPID
from closedloop_envs.delay import Delayed
from closedloop_envs.env import PlantEnv
from closedloop_envs.family import Family
from closedloop_envs.loads import Drift, Periodic, ProcessNoise, Steps
from closedloop_envs.plants import BUILTIN
from closedloop_envs.registry import families, register_family, sample_tasks
from closedloop_envs.splits import Parameter
from closedloop_envs.system import Controller, System
from closedloop_envs.task import Task
from closedloop_envs.vector import PlantVectorEnv
from closedloop_envs.wrappers import ClosedLoop

__all__ = [
    "PID",
    "Cascade",
    "ClosedLoop",
    "ContinuousPlant",
    "Controller",
    "Delayed",
    "Drift",
    "Family",
    "Gain",
    "Jump",
    "LinearController",
    "Parameter",
    "Periodic",
    "PlantEnv",
    "PlantVectorEnv",
    "Policy",
    "ProcessNoise",
    "Ramp",
    "ScheduledPID",
    "Steps",
    "System",
    "Task",
    "families",
    "register_family",
    "sample_tasks",
]

for _address in BUILTIN:
    register_family(_address)
