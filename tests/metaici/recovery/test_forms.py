import dataclasses

import numpy as np
import pytest
from plants import Lag, record, white

import metaici
from metaici import PID, Cascade, Episode, check_law
from metaici.cli.controllers import stated
from metaici.cli.options import parser

STEPS = np.repeat(np.random.default_rng(1).uniform(-3, 3, 8), 75)
CASCADE = Cascade(PID(1.0, 0.1, dt=1), PID(0.5, 0.2, dt=1, limits=(-9, 9)))


def test_feedforward_is_added_from_the_measured_disturbance():
    pid, d = PID(1.0, 0.2, dt=1, limits=(-2, 2), feedforward=-0.5), white(600)
    log = record(Lag(), pid.replace(feedforward=None), setpoint=STEPS, r=-0.5 * d)
    assert check_law(Episode(log.y, log.u, setpoint=STEPS, disturbance=d, dt=1, controller=pid)).residual < 1e-9
    assert np.allclose(Episode(log.y, setpoint=STEPS, disturbance=d, dt=1, controller=pid).u[:, :1], log.u)
    with pytest.raises(ValueError, match="as `disturbance`"):
        Episode(log.y, log.u, setpoint=STEPS, dt=1, controller=pid)


def test_a_cascade_takes_the_outer_setpoint_alone():
    episode = Episode(white(1200).reshape(600, 2), setpoint=STEPS, dt=1, controller=CASCADE)
    assert np.array_equal(episode.setpoint, np.column_stack([STEPS, 0 * STEPS]))


@pytest.mark.parametrize(
    ("flags", "text", "expected"),
    [
        (
            "--kp 2 --setpoint-weight 0 --setpoint-rate 3 --measurement-filter 4 --dead-band 5 --rate-limit 6",
            None,
            PID(2, dt=1, setpoint_weight=0, setpoint_rate=3, measurement_filter=4, dead_band=5, rate_limit=6),
        ),
        ("--feedforward=-1,2", "kp = 2\ndead-band = 1", PID(2, dt=1, dead_band=1, feedforward=[-1, 2])),
        ("--kp 1 --ki 0.1 --inner-kp 0.5 --inner-ki 0.2 --limits -9 9", None, CASCADE),
        ("--limits -9 9", '[outer]\nkc = 1\nti = 10\n[inner]\nkp = 7\nki = 0.2\n["a.csv".inner]\nkp = 0.5', CASCADE),
    ],
)
def test_every_form_is_given_by_flag_or_by_file(tmp_path, flags, text, expected):
    words = ["inspect", "a.csv", *flags.split()]
    if text:
        (tmp_path / "law.toml").write_text(text, encoding="utf-8")
        words += ["--controller", str(tmp_path / "law.toml")]
    options = parser().parse_args(words)
    assert stated(options, options.logs)[0](1.0) == expected


@pytest.mark.parametrize(
    "pid", [PID(1, 0.2, dt=1, setpoint_weight=0.5), PID(1, 0.2, dt=1, rate_limit=1, feedforward=2)]
)
def test_a_saved_model_keeps_its_controller(tmp_path, pid):
    log = record(Lag(), PID(1, 0.2, dt=1), setpoint=STEPS[:200], r=(d := white(200)), noise=0.01)
    model = metaici.fit(Episode(log.y, log.u - d[:, None], disturbance=d, dt=1), progress=False)
    whole = Episode(log.y, log.u, setpoint=0.0, disturbance=d, dt=1, controller=pid).controller
    dataclasses.replace(model, controller=whole).save(tmp_path / "model.safetensors")
    assert metaici.load(tmp_path / "model.safetensors").controller == whole


def test_a_cascade_is_fitted_simulated_and_saved(tmp_path):
    x, xc, y, u = np.zeros(2), CASCADE.init(np.zeros(2), np.zeros(2)), [], []
    for target, r in zip(STEPS, excitation := white(600), strict=True):
        xc, applied = CASCADE.step(xc, x, np.array([target, 0]), np.array([r]))
        y, u, x = [*y, x], [*u, applied], x + np.array([0.1 * (x[1] - x[0]), 0.4 * (applied[0] - x[1])])
    noisy = y + 1e-4 * white(1200, 1).reshape(600, 2)
    episode = Episode(noisy, u, r=excitation, setpoint=STEPS, dt=1, controller=CASCADE)
    metaici.fit(episode, operator=metaici.StateSpace(2, 0, 0, "euler", False), progress=False).save(tmp_path / "model")
    model = metaici.load(tmp_path / "model")
    assert model.controller == CASCADE
    run = model.simulate_loop(r=excitation, setpoint=episode.setpoint, y0=[0, 0])
    assert np.allclose(run.y[100:-1], y[100:], atol=0.01)
