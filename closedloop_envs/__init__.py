"""Gymnasium environments of plants under feedback, and the controllers that close their loops.

Importing the package registers `<Family>-ClosedLoop-v0` and `<Family>-OpenLoop-v0` for the families
Lienard, Pendulum, CartPole, Tanks and Burgers.
"""

from closedloop_envs.continuous import ContinuousPlant
from closedloop_envs.controllers import PID, Cascade, Gain, LinearController, Policy
from closedloop_envs.delay import Delayed
from closedloop_envs.env import PlantEnv
from closedloop_envs.family import Family, Parameter
from closedloop_envs.registry import register_family, sample_tasks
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
    "Family",
    "Gain",
    "LinearController",
    "Parameter",
    "PlantEnv",
    "PlantVectorEnv",
    "Policy",
    "System",
    "Task",
    "register_family",
    "sample_tasks",
]

register_family("closedloop_envs.plants.lienard:LIENARD")
register_family("closedloop_envs.plants.pendulum:PENDULUM")
register_family("closedloop_envs.plants.cartpole:CARTPOLE")
register_family("closedloop_envs.plants.tanks:TANKS")
register_family("closedloop_envs.plants.burgers:BURGERS")
