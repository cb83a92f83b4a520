from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import processes
import pytest
from plants import PI, FirstOrder, Lag, Proportional, gym_pendulum, oven_episode, process_log, record, swings, white

import metaici
from closedloop_envs import ClosedLoop, PlantEnv, Task
from metaici._util import archive
from metaici.protocols import lienard_fit

KEPT = Path(__file__).parent / "files"


def test_a_model_comes_back_whole(oven, tmp_path):
    oven.save(tmp_path / "oven.safetensors")
    loaded, log = metaici.load(tmp_path / "oven.safetensors"), oven_episode(2)
    assert (loaded.controller, loaded.operator, loaded.dt) == (PI, oven.operator, oven.dt)
    assert np.array_equal(loaded.simulate(log.u, history=log), oven.simulate(log.u, history=log))
    assert str(loaded.certificate()) == str(oven.certificate())


def test_a_prior_comes_back_whole(lienard_prior, tmp_path):
    lienard_prior.save(tmp_path / "prior")
    episodes = metaici.collect(gym.make("Lienard-ClosedLoop-v0"))
    loaded = metaici.load(tmp_path / "prior")
    assert np.array_equal(loaded.adapt(episodes).weights.theta, lienard_prior.adapt(episodes).weights.theta)


def test_a_users_own_parts_are_passed_again(tmp_path):
    model = metaici.fit(record(Lag(), Proportional(), r=white(40), noise=0.01), operator=FirstOrder())
    model.save(tmp_path / "own")
    with pytest.raises(ValueError, match=r"controller=Proportional\("):
        metaici.load(tmp_path / "own")
    loaded = metaici.load(tmp_path / "own", controller=Proportional(), operator=FirstOrder())
    assert np.array_equal(loaded.simulate_loop(r=1, steps=5).y, model.simulate_loop(r=1, steps=5).y)


def test_a_users_controller_gets_back_the_limits_of_its_env(tmp_path):
    task = replace(Task.tracking((-1, 1), (-2, 2), dt=1), observe_setpoint=False)
    loop = ClosedLoop(PlantEnv(Lag(), task), Proportional())
    metaici.fit(metaici.collect(loop, steps=40), operator=metaici.StateSpace(1, 0, 0)).save(tmp_path / "own")
    for controller in (Proportional(), loop.controller):
        loaded = metaici.load(tmp_path / "own", controller=controller)
        assert loaded.simulate_loop(r=50, steps=2).u.tolist() == [[2], [2]]


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-9], lambda b: b[:20], lambda b: b"", lambda b: b[:-1] + bytes([b[-1] ^ 1])]
)
def test_a_damaged_file_is_refused(oven, tmp_path, damage):
    path = tmp_path / "oven"
    oven.save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match="truncated, damaged"):
        metaici.load(path)


def test_a_file_from_a_later_release_asks_for_an_upgrade(oven, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "FORMAT_VERSION", archive.FORMAT_VERSION + 1)
        oven.save(tmp_path / "oven")
    with pytest.raises(ValueError, match="Upgrade"):
        metaici.load(tmp_path / "oven")


def test_a_failed_save_keeps_the_old_file(oven, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("no space")

    replace(oven, notes=("old",)).save(tmp_path / "oven")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        oven.save(tmp_path / "oven")
    assert [metaici.load(path).notes for path in tmp_path.iterdir()] == [("old",)]


def test_a_model_of_format_version_1_opens():
    model = metaici.load(KEPT / "v1-context-model.safetensors")
    assert model.simulate([51, 52], y0=300)[:, 0] == pytest.approx([300, 300.2005917910, 300.5821077852], abs=1e-8)
    assert model.controller == PI
    assert model.update(oven_episode(1)).sample(1)[0].poles() == pytest.approx([0.9], abs=0.005)


def test_a_model_with_an_envs_limits_of_format_version_1_opens():
    model = metaici.load(KEPT / "v1-limited-controller.safetensors", controller=Proportional())
    assert model.simulate_loop(r=50, steps=2, y0=0).y[:, 0] == pytest.approx([0, 0.4, 0.76], abs=1e-3)


def test_a_prior_of_format_version_1_opens():
    prior = metaici.load(KEPT / "v1-context-prior.safetensors")
    assert prior.weights.system.step(np.array([0.5, 0.5]), np.ones(1)) == pytest.approx([0.71011024, 0.16720256])
    assert lienard_fit(prior.adapt(metaici.collect(gym.make("Lienard-ClosedLoop-v0")))) > 98.5


def test_a_prior_and_a_model_of_format_version_2_open():
    prior, model = (metaici.load(KEPT / f"v2-context-{kind}.safetensors") for kind in ("prior", "model"))
    assert prior.operator.rates
    assert prior.weights.constants["growth"] == pytest.approx(-0.21678765)
    assert prior.weights.system.step(np.array([0.5, 0.5]), np.ones(1)) == pytest.approx([0.53631623, 0.48491944])
    assert model.simulate([1, 2], y0=0.5)[:, 0] == pytest.approx([0.5, 0.50233085, 0.51339976])
    assert lienard_fit(prior.adapt(metaici.collect(gym.make("Lienard-ClosedLoop-v0"), seed=1))) > 98


def test_a_prior_and_a_model_of_format_version_3_open():
    prior, model = (metaici.load(KEPT / f"v3-context-{kind}.safetensors") for kind in ("prior", "model"))
    u, loaded = np.full(30, 52.0), process_log(load=0.05, seed=1)[:200]
    assert model.simulate(u, y0=50)[[21, 30], 0] == pytest.approx([50.02948279, 50.2739037])
    assert model.simulate(u, history=loaded)[[0, 30], 0] == pytest.approx([49.72801338, 50.11917223])
    assert [share for share, _ in model.structures()] == pytest.approx([0.558, 0.215, 0.195, 0.032], abs=1e-3)
    assert list(prior.weights.learned["dead_times"]) == [4, 9, 16, 22]


def test_a_prior_and_a_model_of_format_version_4_open():
    prior, model = (metaici.load(KEPT / f"v4-context-{kind}.safetensors") for kind in ("prior", "model"))
    assert (prior.operator.terms, prior.operator.latency) == (("products", "friction"), 2)
    y = model.simulate_loop(setpoint=np.sin(np.arange(40) / 8), y0=0.0).y
    assert y[[10, 25, 40], 0] == pytest.approx([0.13789979, 0.96043244, 0.19901983])


def test_a_model_with_an_overflow_of_format_version_4_opens():
    model = metaici.load(KEPT / "v4-overflow-model.safetensors")
    y = model.simulate(np.full(80, 2.0), y0=0.5)  # Its gain is 1, and its hidden tank spills at 1.2.
    assert y[[5, 20, 80], 0] == pytest.approx([0.70400727, 1.10300545, 1.20606510])


def test_a_network_with_stops_of_format_version_4_opens():
    model = metaici.load(KEPT / "v4-stops-model.safetensors")
    y = model.simulate(np.full(20, 3.0), y0=[0.0, 0.0])  # A cart that runs into a wall at 1.
    assert y[[5, 20]].ravel() == pytest.approx([0.41563630, 1.28967196, 1.00789285, -0.03114830])


def test_a_prior_and_a_model_of_format_version_5_open():
    prior, model = (metaici.load(KEPT / f"v5-sparse-{kind}.safetensors") for kind in ("prior", "model"))
    assert (model.operator.hidden, model.operator.lag, model.operator.features) == ((1,), True, 1)
    y = model.simulate(np.tile([3.0, -1.0], (20, 1)), y0=[0.1, 0.2])
    assert y[[10, 20]].ravel() == pytest.approx([0.13327704, 0.09137421, 0.19299915, -0.12034524], abs=1e-6)
    episodes = metaici.collect(gym.make("Arm-ClosedLoop-v0"), 2, steps=150, seed=9)
    assert prior.adapt(episodes[0]).evaluate(episodes[1]).fit_with_load.min() > 50


def test_a_process_of_format_version_6_opens():
    model = metaici.load(KEPT / "v6-process-model.safetensors")
    assert (model.valves()[0].kind, model.valves()[0].band) == ("backlash", pytest.approx(0.5, abs=0.03))
    assert "wave" in [finding.kind for finding in model.findings()] and "curve(u[1])" in model.equations()
    y = model.simulate(np.tile([2.0, -1.0], (30, 1)), y0=[0.0, 0.0])
    assert y[[15, 30]].ravel() == pytest.approx([2.1140788, -0.5102879, 3.14914, -0.438082], abs=1e-6)
    assert np.real(model.linearize().dcgain())[:, 0] == pytest.approx(processes.GAINS[:, 0], rel=0.03)


def test_a_prior_a_schedule_and_the_kinds_of_notes_of_format_version_6_open():
    prior, model = (metaici.load(KEPT / f"v6-process-{kind}.safetensors") for kind in ("prior", "schedule"))
    assert prior.adapt(processes.loop(300)).process_model().gain == pytest.approx(1.5, rel=0.05)
    assert model.simulate_loop(setpoint=53.0, steps=40, y0=50.0).y[-1] == pytest.approx([51.85792789], abs=1e-6)
    assert len(model.notes) == 2 and not model.update(processes.loop(300, seed=1)).notes


def test_a_hill_curve_a_saturation_and_dynamic_feedforward_of_format_version_6_open():
    prior, model = (metaici.load(KEPT / f"v6-sparse-{kind}.safetensors") for kind in ("prior", "model"))
    assert {"hill0(y0)", "clip0(u0)"} <= set(prior.sample(1)[0].operator.equations[0])
    assert model.simulate(np.tile([0.9, 0.5], (20, 1)), y0=1.0)[-1] == pytest.approx([1.36590198], abs=1e-6)
    r = np.column_stack([np.zeros(20), np.arange(20) > 3])
    assert model.simulate_loop(setpoint=1.2, r=r, y0=1.0).y[-1] == pytest.approx([1.09925631], abs=1e-6)


def test_a_network_and_its_prior_of_format_version_3_open():
    prior, model = (metaici.load(KEPT / f"v3-network-{kind}.safetensors") for kind in ("prior", "model"))
    assert model.operator.circles == ((0, 1),)
    assert model.simulate([1, 2], y0=[-1, 0, 0])[2] == pytest.approx([-0.9996717, -0.02562226, 0.39881075])
    episodes = swings(gym_pendulum(length=0.9), 2)
    assert prior.adapt(episodes[0]).evaluate(episodes[1]).fit_with_load.min() > 85
    assert model.update(episodes).sample(2)[0].has_posterior
