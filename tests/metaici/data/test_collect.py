import gymnasium as gym
import numpy as np
import pytest

import metaici


def env(name="Pendulum-ClosedLoop-v0", **settings):
    return gym.make(f"closedloop_envs:{name}", **settings)


@pytest.mark.parametrize("name", ["Lienard", "Pendulum", "CartPole", "Tanks"])
def test_episodes_obey_their_controller_and_their_seed(name):
    first, again, other = (metaici.collect(env(f"{name}-ClosedLoop-v0"), 2, seed=seed) for seed in (0, 0, 1))
    assert np.allclose(first[1].replayed.u, first[1].u, atol=1e-7)
    assert np.array_equal(first[1].y, again[1].y)
    assert not np.array_equal(first[1].y, other[1].y)


def test_episodes_equal_stepping_the_env():
    quiet = env(noise=0.0)
    (episode,) = metaici.collect(quiet, 1)
    quiet.reset(options={"state": episode.y[0]})
    assert np.allclose([quiet.step(r)[0] for r in episode.r], episode.y[1:])


def test_an_open_loop_env_gives_episodes_without_a_controller():
    (episode,) = metaici.collect(env("Lienard-OpenLoop-v0"), excitation=np.ones(7))
    assert episode.controller is None
    assert np.array_equal(episode.u, np.ones((7, 1)))


def test_transitions_are_distinct_steps_of_the_episodes():
    episodes = metaici.collect(env(), 2)
    steps = {(*e.y[k], *e.u[k], *e.y[k + 1]) for e in episodes for k in range(e.steps)}
    drawn = metaici.sample_transitions(episodes, 100, seed=3)
    assert {(*t.y[0], *t.u[0], *t.y[1]) for t in drawn} == steps
    with pytest.raises(ValueError, match="only 100"):
        metaici.sample_transitions(episodes, 101)


def test_a_wrapper_that_would_be_bypassed_is_refused():
    with pytest.raises(ValueError, match="NormalizeObservation"):
        metaici.collect(gym.wrappers.NormalizeObservation(env()))
