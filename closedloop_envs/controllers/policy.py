"""A trained policy, or any function, as a controller."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from closedloop_envs.system import Controller


@dataclass(frozen=True, eq=False)
class Policy:
    """A controller that runs an RL policy or any function of y: u = r + policy(y). It ignores the setpoint.

    policy: a function of one observation; or an object with the `predict` of Stable-Baselines3, which is asked for
        its deterministic action. It must give the same action whenever it is shown the same y.
    """

    policy: Any

    def init(self, y0: np.ndarray, setpoint0: np.ndarray, u0: np.ndarray | None = None) -> np.ndarray:
        return y0[..., :0]

    def step(self, xc: np.ndarray, y: np.ndarray, setpoint: np.ndarray, r: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = np.array(y, dtype=float).reshape(-1, y.shape[-1])
        if hasattr(self.policy, "predict"):
            shape = getattr(getattr(self.policy, "observation_space", None), "shape", rows.shape[1:])
            action = self.policy.predict(rows.reshape(-1, *shape), deterministic=True)[0]
        else:
            action = [self.policy(row) for row in rows]
        return xc, r + np.array(action, dtype=float).reshape(*y.shape[:-1], -1)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Policy":
        return self  # A trained policy holds tensors with a graph, which cannot be copied.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Policy) and (self.policy is other.policy or self.policy == other.policy)

    def __hash__(self) -> int:
        return hash(type(self.policy))

    def __repr__(self) -> str:
        return f"Policy({getattr(self.policy, '__name__', type(self.policy).__name__)})"


def as_controller(given: Any) -> Any:
    """Wrap an SB3 policy or a function of y as a `Policy`, and return anything else unchanged."""
    is_policy = hasattr(given, "predict") or (callable(given) and not isinstance(given, type))
    return Policy(given) if is_policy and not isinstance(given, Controller) else given
