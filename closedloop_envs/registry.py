"""Families in Gymnasium's registry."""

import pkgutil
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from closedloop_envs.checks import count
from closedloop_envs.env import PlantEnv
from closedloop_envs.family import Family, FamilyEnv
from closedloop_envs.vector import PlantVectorEnv


def register_family(family: Family | str) -> None:
    """Register `<name>-ClosedLoop-v0` and `<name>-OpenLoop-v0`, for `gym.make` and `gym.make_vec`.

    A family given by its address, "module:NAME", has specs that can be written as JSON.
    """
    found = _resolve(family)
    for kind, steps in (("ClosedLoop", found.closed_loop_steps), ("OpenLoop", found.open_loop_steps)):
        gym.register(
            f"{found.name}-{kind}-v0",
            entry_point=f"{__name__}:make_env",
            vector_entry_point=f"{__name__}:make_vector_env",
            max_episode_steps=steps,
            kwargs={"family": family, "closed_loop": kind == "ClosedLoop"},
        )


def sample_tasks(id: str, n: int, *, seed: int | None = None) -> list[dict[str, float]]:
    """n members of the family of `id`, as keywords for `gym.make`. Each parameter is uniform in its range."""
    families = {
        name: spec.kwargs["family"] for name, spec in gym.registry.items() if spec.entry_point == f"{__name__}:make_env"
    }
    name = str(id).rpartition(":")[2]
    if name not in families:
        raise ValueError(f"id must be one of {list(families)}; got {id!r}.")
    parameters = _resolve(families[name]).parameters
    low, high = [p.low for p in parameters.values()], [p.high for p in parameters.values()]
    draws = np.random.default_rng(seed).uniform(low, high, (count("n", n), len(parameters)))
    return [dict(zip(parameters, row, strict=True)) for row in draws.tolist()]


def make_env(family: Family | str, **keywords: Any) -> FamilyEnv:
    """The entry point of `gym.make`."""
    return FamilyEnv(_resolve(family), **keywords)


# `gym.make` reads the render modes here, to offer "human" and "rgb_array_list" on top of them.
make_env.metadata = PlantEnv.metadata  # type: ignore[attr-defined]


def make_vector_env(
    num_envs: int,
    max_episode_steps: int | None = None,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    **keywords: Any,
) -> PlantVectorEnv:
    """The entry point of `gym.make_vec`."""
    return PlantVectorEnv(
        make_env(**keywords), num_envs, max_episode_steps=max_episode_steps, autoreset_mode=autoreset_mode
    )


def _resolve(family: Family | str) -> Family:
    found = pkgutil.resolve_name(family) if isinstance(family, str) else family
    if not isinstance(found, Family):
        raise ValueError(f"family must be a Family or the address 'module:NAME' of one; got {found!r}.")
    return found
