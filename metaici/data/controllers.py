"""The built-in controllers, which live in `closedloop_envs`."""

from closedloop_envs import PID, Cascade, Gain, LinearController, ScheduledPID

__all__ = ["PID", "Cascade", "Gain", "LinearController", "ScheduledPID"]
