import multiprocessing
import os
import subprocess
import sys

import context_run
import gymnasium as gym
import numpy as np
import pytest
import torch
from plants import ROOT, Lag, oven_episode, process_log, record, white

import metaici
from metaici import StateSpace
from metaici.data.excerpts import excerpt
from metaici.estimation.levenberg_marquardt import Normal
from metaici.estimation.priors import GaussianPrior
from metaici.learners import checkpoint
from metaici.learners.context import meta, single
from metaici.learners.context.family import Family


@pytest.fixture(scope="module")
def alone():
    return context_run.prior()


def prediction(prior):
    (episode,) = metaici.collect(gym.make(context_run.ID), seed=9)
    return prior.adapt(episode).simulate(episode.u, y0=0.3)


def test_two_ranks_load_their_own_tasks_and_give_the_result_of_one(alone, tmp_path):
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, ROOT / "tests" / "context_run.py", tmp_path]
    subprocess.run(command, env=variables, check=True, timeout=600)
    first, second = (metaici.load(tmp_path / rank) for rank in "01")
    assert [(tmp_path / f"{rank}.txt").read_text() for rank in "01"] == ["[0, 1]", "[2, 3, 4]"]
    assert np.array_equal(first.weights.theta, second.weights.theta)
    # The ranks add in another order, and many iterations magnify that rounding. The noise is 0.01.
    assert np.allclose(prediction(first), prediction(alone), atol=1e-3)
    assert (tmp_path / "0.network").read_bytes() == (tmp_path / "1.network").read_bytes()
    shared, single = (
        p.weights.learned["variance"] for p in (metaici.load(tmp_path / "0.network"), context_run.network())
    )
    assert shared == pytest.approx(single, rel=0.05)
    # The checkpoint of two ranks serves one process too.
    assert np.allclose(prediction(context_run.prior(checkpoint=tmp_path / "checkpoint")), prediction(first), atol=1e-6)


def test_a_killed_run_resumes_to_the_same_result(alone, tmp_path, monkeypatch):
    def killed(self, state, now=False):
        save(self, state, now=True)
        raise KeyboardInterrupt

    save = checkpoint.Checkpoint.save
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint.Checkpoint, "save", killed)
        context_run.prior(checkpoint=tmp_path / "run")
    monkeypatch.delattr(meta, "best_family")
    assert np.allclose(prediction(context_run.prior(checkpoint=tmp_path / "run")), prediction(alone), atol=1e-9)
    with pytest.raises(ValueError, match="not a checkpoint of this run"):
        context_run.prior(checkpoint=tmp_path / "run", seed=1)


def test_fit_resumes_without_searching_again(tmp_path, monkeypatch):
    log = process_log(load=0.1)
    whole = metaici.fit(log, operator=StateSpace(), checkpoint=tmp_path / "run")
    monkeypatch.delattr(single, "best_fit")
    resumed = metaici.fit(log, operator=StateSpace(), checkpoint=tmp_path / "run")
    assert np.array_equal(resumed.weights.theta, whole.weights.theta)
    assert np.array_equal(resumed.weights.noise_model.gain, whole.weights.noise_model.gain)


def long_fit():
    episodes = [record(Lag(), metaici.Gain(0.5), r=white(1500, s), noise=0.1, seed=s + 9) for s in range(3)]
    return metaici.fit(episodes, operator=StateSpace(1, 0, 0), progress=False).weights.theta


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_change_nothing_and_a_forked_worker_survives_them(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    serial = long_fit()
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert np.array_equal(long_fit(), serial)
    child = multiprocessing.get_context("fork").Process(target=long_fit, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0


@pytest.mark.parametrize("device", ["cpu:0", "cuda"])
def test_a_torch_device_gives_the_compiled_result(oven, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    model = metaici.fit(oven_episode(), operator=oven.operator, device=device)
    assert np.array_equal(model.weights.theta, metaici.fit(oven_episode(), operator=oven.operator).weights.theta)
    u = 50 + white(40).reshape(2, 20, 1)
    assert np.allclose(model.simulate(u, device=device), oven.simulate(u), atol=1e-3)
    assert np.allclose(*(oven.simulate_loop(setpoint=305, steps=20, device=d).u for d in (device, "cpu")))


def test_a_device_that_is_not_there_is_refused(oven):
    with pytest.raises(ValueError, match="cannot be used here"):
        oven.simulate([50.0], device="cuda:99")


def test_a_familys_step_is_that_of_all_its_unknowns_at_once():
    rng, (size, tasks, d), a = np.random.default_rng(0), (5, 4, 2), np.array([0, 2, 3])
    prior = GaussianPrior(np.zeros(size), np.full(size, np.inf), np.zeros(size, int), np.zeros(size))
    point = Family(prior, a, rng.normal(size=size), rng.normal(size=(len(a), d)), rng.normal(size=(tasks, d)))
    slopes, errors = rng.normal(size=(tasks, 9, size)), rng.normal(size=(tasks, 9))
    normals = [Normal(j.T @ j, j.T @ e, np.zeros((0, 0, 0)), 0.0) for j, e in zip(slopes, errors, strict=True)]
    shared = point.shared(normals, 0.0, pull=1.0)
    step = -np.linalg.solve(shared.matrix + np.eye(len(shared.matrix)), shared.gradient)

    whole = np.vstack(
        [
            np.hstack([j, *(share * j[:, a] for share in z), np.kron(np.eye(tasks)[i], j @ point.root)])
            for i, (j, z) in enumerate(zip(slopes, point.z, strict=True))
        ]
    )
    expected = -np.linalg.solve(whole.T @ whole + np.eye(whole.shape[1]), whole.T @ errors.ravel())
    assert np.allclose(np.append(step, shared.own_step(step)), expected)


@pytest.mark.parametrize("method", ["rk4", "euler"])
@pytest.mark.parametrize("seed", range(6))
def test_the_gradient_of_the_linear_parts_growth(method, seed):
    operator, (a, move) = StateSpace(3, method=method), np.random.default_rng(seed).normal(size=(2, 3, 3))
    (rate, slopes), (moved, _) = (operator.growth({"A": a + h * move}, {"h": np.array(0.3)}) for h in (0, 1e-7))
    poles = np.linalg.eigvals(a)
    assert rate == pytest.approx(max(poles.real if method == "rk4" else (np.abs(1 + 0.3 * poles) ** 2 - 1) / 0.6))
    assert (moved - rate) / 1e-7 == pytest.approx(np.sum(slopes * move), rel=1e-4)


@pytest.mark.parametrize("busy", [0, 1, 2, 3])
def test_an_excerpt_finds_the_excited_part_of_each_episode(busy):
    r = white(400) * (np.arange(400) // 100 == busy)
    picked = excerpt([record(Lag(), metaici.Gain(1.0), r=r)] * 20, 400)
    assert sum(piece.steps for piece in picked) == 400
    assert sum(piece.r.std() > 0.5 for piece in picked) >= 3


def test_an_excerpt_of_data_without_excitation_has_its_size():
    assert sum(piece.steps for piece in excerpt([record(Lag(), metaici.Gain(1.0), r=np.ones(4000))], 400)) == 400
