"""Families in Gymnasium's registry."""

import pkgutil
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from closedloop_envs.checks import count
from closedloop_envs.env import PlantEnv
from closedloop_envs.family import Family, FamilyEnv
from closedloop_envs.splits import Split
from closedloop_envs.vector import PlantVectorEnv


def register_family(family: Family | str) -> None:
    """Register a family's two envs, `<name>-ClosedLoop-v0` and `<name>-OpenLoop-v0`, with Gymnasium.

    family: a `Family`, or its address "module:NAME".

    A family that is given by its address has specs that can be written as JSON.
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


def families() -> list[str]:
    """Return the names of the registered families, in the order of their registration."""
    return list(dict.fromkeys(id.rsplit("-", 2)[0] for id in _registered()))


def get_family(name: str) -> Family:
    """Return the registered family that has this name, or this id."""
    registered, bare = _registered(), str(name).rpartition(":")[2]
    found = registered.get(bare) or registered.get(f"{bare}-ClosedLoop-v0")
    if found is None:
        raise ValueError(f"The family must be one of {families()}, or one of their ids; got {name!r}.")
    return _resolve(found)


def sample_tasks(id: str, n: int, *, seed: int | None = None, split: str | None = None) -> list[dict[str, float]]:
    """Draw n members of the family with this id or name, and return a list of dicts of their parameters.

        envs = [gym.make("Pendulum-ClosedLoop-v0", **task) for task in sample_tasks("Pendulum", 8, seed=0)]

    split: None draws each parameter uniformly from its range. "train" and "test" fill the ranges too, and never share
        a member, whatever the seeds. "beyond" takes one or more parameters out of their ranges, by up to a quarter of
        the range's width.
    """
    parameters = get_family(id).parameters
    draws = Split(parameters, split)(np.random.default_rng(seed), count("n", n))
    return [dict(zip(parameters, row, strict=True)) for row in draws.tolist()]


def make_env(family: Family | str, **keywords: Any) -> FamilyEnv:
    """Build a family's env. `gym.make` calls this."""
    return FamilyEnv(_resolve(family), **keywords)


# `gym.make` reads the render modes here, to offer "human" and "rgb_array_list" on top of them.
make_env.metadata = PlantEnv.metadata  # type: ignore[attr-defined]


def make_vector_env(
    num_envs: int,
    max_episode_steps: int | None = None,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    **keywords: Any,
) -> PlantVectorEnv:
    """Build a family's vector env. `gym.make_vec` calls this."""
    return PlantVectorEnv(
        make_env(**keywords), num_envs, max_episode_steps=max_episode_steps, autoreset_mode=autoreset_mode
    )


def _registered() -> dict[str, Family | str]:
    """Return the family, or its address, behind each of this package's ids in Gymnasium's registry."""
    ours = f"{__name__}:make_env"
    return {id: spec.kwargs["family"] for id, spec in gym.registry.items() if spec.entry_point == ours}


def _resolve(family: Family | str) -> Family:
    found = pkgutil.resolve_name(family) if isinstance(family, str) else family
    if not isinstance(found, Family):
        raise ValueError(f"family must be a Family or the address 'module:NAME' of one; got {found!r}.")
    return found
