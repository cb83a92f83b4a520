"""Episodes from a Minari dataset, read from its HDF5 file. Minari itself is not needed."""

import json
import os
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from closedloop_envs import registry
from closedloop_envs.system import Controller
from metaici.data.episode import Episode
from metaici.logs.formats import optional
from metaici.logs.table import listing, require_size


def read_minari(
    path: str | os.PathLike[str],
    *,
    y: str = "observations",
    u: str | None = None,
    r: str | None = None,
    setpoint: str | None = None,
    dt: float | None = None,
    controller: Controller | None = None,
) -> list[Episode]:
    """One `Episode` for each episode of a dataset, given by its folder or its main_data.hdf5.

    Signals are named by their path in an episode, such as "actions", "observations/angle" or "infos/u". u is
    "infos/u" where that was recorded. Otherwise it is the actions or, under a controller, what its law gives. Actions
    that are not u are r. A dataset of a `closedloop_envs` env gives its own dt, controller and setpoint.
    """
    places = [Path(path), Path(path, "main_data.hdf5"), Path(path, "data", "main_data.hdf5")]
    file = next((place for place in places if place.is_file()), None)
    if file is None:
        raise ValueError(
            f"{os.fspath(path)} holds no main_data.hdf5. Give the folder of a dataset in Minari's HDF5 format, such "
            "as ~/.minari/datasets/pendulum/test-v0."
        )
    env = _own_env(file.with_name("metadata.json"))
    if env is not None:
        dt, controller = dt or env.dt, controller or env.controller
    dt = dt or getattr(controller, "dt", None)
    if dt is None:
        raise ValueError("The dataset does not record its sample time. Give dt.")
    try:
        store = optional("h5py").File(file, "r")
    except OSError as error:
        raise ValueError(f"{file} is damaged, or not an HDF5 file ({error}).") from error

    with store:
        groups = [store[f"episode_{i}"] for i in sorted(int(key[8:]) for key in store if key.startswith("episode_"))]
        if not groups:
            raise ValueError(f"{file} holds no episodes.")
        u = u or ("infos/u" if "infos/u" in groups[0] else "actions" if controller is None else None)
        r = r or (None if u == "actions" else "actions")
        named = {"y": y, "u": u, "r": r, "setpoint": setpoint}
        if env is not None and env.controller is not None and setpoint is None and "infos/setpoint" in groups[0]:
            named["setpoint"] = "infos/setpoint"
        keys = {role: key for role, key in named.items() if key is not None}
        require_size(sum(len(_dataset(group, y)) for group in groups), "rows")
        require_size(sum(8 * _dataset(group, key).size for group in groups for key in keys.values()), "bytes")
        found: list[Any] = [{role: np.asarray(_dataset(group, key)) for role, key in keys.items()} for group in groups]

    for signals in found:
        rows = len(signals["y"])
        # Row 0 of an info comes from reset, and row k + 1 says what step k applied.
        for role in {"u", "r"} & set(signals):
            signals[role] = signals[role][1 - rows :]
        if env is not None and env.task.observe_setpoint and y == "observations":
            signals["y"], observed = np.split(signals["y"], 2, axis=1)
            signals.setdefault("setpoint", observed)
    return [Episode(**signals, dt=dt, controller=controller) for signals in found]


def _dataset(group: Any, key: str) -> Any:
    if not hasattr(group.get(key), "shape"):
        leaves: list[str] = []
        group.visititems(lambda name, item: leaves.append(name) if hasattr(item, "shape") else None)
        raise ValueError(f"{group.name[1:]} has no array {key!r}. Its arrays are {listing(leaves)}.")
    return group[key]


def _own_env(metadata: Path) -> Any:
    """The env that was recorded, if it is one of this library's. No code that the file names is ever imported."""
    try:
        spec = json.loads(json.loads(metadata.read_bytes())["env_spec"])
        known = gym.registry[spec["id"]]
    except (OSError, KeyError, TypeError, ValueError):
        return None
    if known.entry_point != f"{registry.__name__}:make_env":
        return None
    if spec.get("additional_wrappers"):
        raise ValueError("The env was recorded through wrappers, which may have changed its signals. Record it bare.")
    settings = {name: value for name, value in spec["kwargs"].items() if name not in ("family", "render_mode")}
    return gym.make(known.id, **settings).unwrapped
