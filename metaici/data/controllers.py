"""The built-in controllers, which live in `closedloop_envs`."""

from closedloop_envs import PID, Gain, LinearController

__all__ = ["PID", "Gain", "LinearController"]
