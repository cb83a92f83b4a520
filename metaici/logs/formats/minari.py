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
from metaici.logs.formats.extras import optional
from metaici.logs.names import listing
from metaici.logs.table import require_size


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
    """Read a Minari dataset, given by its folder or its main_data.hdf5, and return a list of `Episode`.

    y, u, r, setpoint: the path of each signal within an episode.
    dt, controller: the sample time in seconds and the feedback law, where the dataset does not record them.

    Signals are named by their path in an episode, such as "actions", "observations/angle" or "infos/u". u is
    "infos/u" where that was recorded. Otherwise it is the actions or, under a controller, what its law gives. Actions
    that are not u are r. They are clipped to the action space, as an env clips them.

    A dataset of a `closedloop_envs` env gives its own dt, controller and setpoint, and the parameters that were set
    at a reset. If it has no infos, they are recovered by running the env again from each episode's seed.
    """
    places = [Path(path), Path(path, "main_data.hdf5"), Path(path, "data", "main_data.hdf5")]
    file = next((place for place in places if place.is_file()), None)
    if file is None:
        raise ValueError(
            f"{os.fspath(path)} holds no main_data.hdf5. Give the folder of a dataset in Minari's HDF5 format, such "
            "as ~/.minari/datasets/pendulum/test-v0."
        )
    metadata = _metadata(file.with_name("metadata.json"))
    env = _own_env(metadata.get("env_spec", {}))
    dt = dt or (env and env.dt) or getattr(controller, "dt", None)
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
        closed = controller is not None or (env is not None and env.controller is not None)
        u = u or ("infos/u" if "infos/u" in groups[0] else None if closed else "actions")
        r = r or (None if u == "actions" else "actions")
        named = {"y": y, "u": u, "r": r, "setpoint": setpoint}
        if env is not None and env.controller is not None and setpoint is None and "infos/setpoint" in groups[0]:
            named["setpoint"] = "infos/setpoint"
        keys = {role: key for role, key in named.items() if key is not None}
        require_size(sum(len(_dataset(group, y)) for group in groups), "rows")
        require_size(sum(8 * _dataset(group, key).size for group in groups for key in keys.values()), "bytes")

        space, episodes = metadata.get("action_space", {}), []
        limits = env.task.action_limits if env else (space.get("low", -np.inf), space.get("high", np.inf))
        for group in groups:
            signals: dict[str, Any] = {role: np.asarray(_dataset(group, key)) for role, key in keys.items()}
            # Row 0 of an info comes from reset, and row k + 1 says what step k applied.
            for role in {"u", "r"} & set(signals):
                own = signals[role][1 - len(signals["y"]) :]
                signals[role] = np.clip(own, *limits) if keys[role] == "actions" else own
            if env is not None:
                env.set_parameters(**_options(group, "options/parameters/"))
                if env.controller is not None and "setpoint" not in signals:
                    signals = _run_again(env, group) | signals
                if env.task.observe_setpoint and y == "observations":
                    signals["y"], observed = np.split(signals["y"], 2, axis=1)
                    signals.setdefault("setpoint", observed)
            episodes.append(Episode(**signals, dt=dt, controller=controller or (env and env.controller)))
    return episodes


def _options(group: Any, prefix: str) -> dict[str, Any]:
    """Return those options of an episode's reset whose flattened names start with `prefix`."""
    return {key.removeprefix(prefix): value for key, value in group.attrs.items() if key.startswith(prefix)}


def _run_again(env: Any, group: Any) -> dict[str, np.ndarray]:
    """Replay an episode that was recorded without its infos in the env, and return its setpoint and u."""
    start = {"state": group.attrs["options/state"]} if "options/state" in group.attrs else None

    def run(seed: int | None) -> list[np.ndarray]:
        steps = [env.reset(seed=seed, options=start), *map(env.step, np.asarray(group["actions"]))]
        return [
            np.array(column) for column in zip(*((s[0], s[-1]["setpoint"], s[-1]["u"]) for s in steps), strict=True)
        ]

    # Without a seed of its own, an episode goes on with the generator of the one before.
    y, setpoint, u = run(int(group.attrs["seed"]) if "seed" in group.attrs else None)
    if np.allclose(y, group["observations"], rtol=1e-6, atol=1e-9):
        return {"setpoint": setpoint, "u": u[1:]}
    if env.task.start_input is None and np.array_equal(setpoint, run(0)[1]):
        return {"setpoint": setpoint}
    raise ValueError(
        f"{group.name[1:]} has no infos, and cannot be run again from a seed, so its setpoint and u are unknown. "
        "Record it with record_infos=True."
    )


def _dataset(group: Any, key: str) -> Any:
    if not hasattr(group.get(key), "shape"):
        leaves: list[str] = []
        group.visititems(lambda name, item: leaves.append(name) if hasattr(item, "shape") else None)
        raise ValueError(f"{group.name[1:]} has no array {key!r}. Its arrays are {listing(leaves)}.")
    return group[key]


def _metadata(file: Path) -> dict[str, Any]:
    """Return the env's spec and action space from a dataset's metadata file, as far as it has them."""
    try:
        stored = json.loads(file.read_bytes())
        return {key: json.loads(stored[key]) for key in ("env_spec", "action_space") if stored.get(key)}
    except (OSError, AttributeError, TypeError, ValueError):
        return {}


def _own_env(spec: dict[str, Any]) -> Any:
    """Make the recorded env if it is one of this library's, and else return None.

    No code that the file names is run.
    """
    known = gym.registry.get(spec.get("id", ""))
    if known is None or known.entry_point != f"{registry.__name__}:make_env":
        return None
    if spec.get("additional_wrappers"):
        raise ValueError("The env was recorded through wrappers, which may have changed its signals. Record it bare.")
    settings = {name: value for name, value in spec["kwargs"].items() if name not in ("family", "render_mode")}
    return gym.make(known.id, **settings).unwrapped
