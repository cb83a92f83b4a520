import json

import gymnasium as gym
import h5py
import numpy as np
import pytest

from metaici import Gain, check_law, read_minari


def dataset(folder, env, infos=True, episodes=2, seeds=True, size=1, parameters=None):
    """Minari's HDF5 layout: infos have one more row than actions, and the first comes from reset."""
    (folder / "data").mkdir(parents=True)
    space = json.dumps({"type": "Box", "low": env.action_space.low.tolist(), "high": env.action_space.high.tolist()})
    (folder / "data" / "metadata.json").write_text(json.dumps({"env_spec": env.spec.to_json(), "action_space": space}))
    with h5py.File(folder / "data" / "main_data.hdf5", "w") as file:
        for i in range(episodes):
            actions = np.random.default_rng(i).uniform(-size, size, (5 + i, *env.action_space.shape))
            options = {"parameters": parameters, "minari_autoseed": False} if parameters and i == 1 else None
            steps = [env.reset(seed=i, options=options), *(env.step(action) for action in actions)]
            file[f"episode_{i}/observations"], file[f"episode_{i}/actions"] = [step[0] for step in steps], actions
            if seeds:
                file[f"episode_{i}"].attrs["seed"] = i
            for key in parameters if options else ():
                file[f"episode_{i}"].attrs[f"options/parameters/{key}"] = parameters[key]
            for key in steps[0][-1] if infos else ():
                file[f"episode_{i}/infos/{key}"] = [step[-1][key] for step in steps]
    return folder


@pytest.mark.parametrize("name", ["Pendulum", "Tanks"])
def test_a_built_in_env_brings_its_controller_and_its_signals_line_up(tmp_path, name):
    env = gym.make(f"{name}-ClosedLoop-v0", **({"omega": 1.7} if name == "Pendulum" else {}))
    episodes = read_minari(dataset(tmp_path, env, episodes=11))
    assert [len(episode) for episode in episodes] == list(range(5, 16))
    assert (episodes[0].controller, episodes[0].ny) == (env.unwrapped.controller, 2)
    assert check_law(episodes).residual < 1e-6


@pytest.mark.parametrize("name", ["Tanks-ClosedLoop-v0", "Lienard-ClosedLoop-v0", "Tanks-OpenLoop-v0"])
def test_without_infos_the_setpoint_and_the_applied_u_are_the_same(tmp_path, name):
    full, bare = (read_minari(dataset(tmp_path / str(i), gym.make(name), infos=i, size=50)) for i in (True, False))
    for a, b in zip(full, bare, strict=True):
        assert np.allclose(np.hstack([a.u, a.setpoint]), np.hstack([b.u, b.setpoint]))


def test_without_infos_or_seeds_u_is_assumed_from_the_law_or_the_dataset_is_refused(tmp_path):
    assert read_minari(dataset(tmp_path / "a", gym.make("Lienard-ClosedLoop-v0"), infos=False, seeds=False))[
        0
    ].u_assumed
    with pytest.raises(ValueError, match="record_infos=True"):
        read_minari(dataset(tmp_path / "b", gym.make("Tanks-ClosedLoop-v0"), infos=False, seeds=False))


def test_parameters_that_were_set_at_a_reset_hold_from_then_on(tmp_path):
    env = gym.make("Pendulum-ClosedLoop-v0")
    first = env.unwrapped.controller
    episodes = read_minari(dataset(tmp_path, env, episodes=3, parameters={"omega": 1.7}))
    assert first != env.unwrapped.controller
    assert [episode.controller for episode in episodes] == [first, *[env.unwrapped.controller] * 2]


def test_actions_beyond_the_limits_are_clipped(tmp_path):
    (episode,) = read_minari(dataset(tmp_path, gym.make("Pendulum-v1"), episodes=1, size=5), dt=0.05)
    assert np.array_equal(episode.u, np.random.default_rng(0).uniform(-5, 5, (5, 1)).clip(-2, 2))


def test_another_env_needs_a_sample_time_and_its_actions_are_u(tmp_path):
    folder = dataset(tmp_path, gym.make("Pendulum-v1"))
    with pytest.raises(ValueError, match="Give dt"):
        read_minari(folder)
    assert np.array_equal(read_minari(folder, dt=0.05)[0].u, np.random.default_rng(0).uniform(-1, 1, (5, 1)))
    assert read_minari(folder, dt=0.05, controller=Gain([1, 0, 0]))[0].u_assumed
    with pytest.raises(ValueError, match=r"no array 'angle'.*'actions', 'observations'"):
        read_minari(folder, dt=0.05, y="angle")


def test_a_folder_that_is_no_dataset(tmp_path):
    with pytest.raises(ValueError, match=r"no main_data\.hdf5"):
        read_minari(tmp_path)
