"""Findings and figures from routine data: no setpoint change, and no known controller."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.signal

import metaici
from benchmarks.routine import StickingValve
from metaici._util.wording import duration, plain
from metaici.cli import main
from metaici.diagnosis import indices, scoring
from metaici.diagnosis.signals import LoopSignals
from metaici.diagnosis.slips import find_slips

ROWS = np.arange(1500)


def loop(strength=0.8, *, valve=None, load=0.0, drift=0.25, noise=0.05, high=100.0, seed=0):
    """A lag of 12 rows with 3 of dead time, under a PI whose gains are `strength` times those of the SIMC rule."""
    rng, kp = np.random.default_rng(seed), strength * 12 / (2 * 1.5 * 3.5)
    loads = load + scipy.signal.lfilter([drift], [1, -0.99], rng.normal(size=len(ROWS)))
    x, u, last, pipe, rows = 0.0, 50.0, 0.0, [0.0] * 3, []
    for push in loads:
        error = -x - noise * rng.normal()
        u, last = min(u + kp * (error - last + error / 12), high), error
        rows.append((60 - error, u))
        pipe.append((valve(u - 50) if valve else u - 50) + push)
        x += (1 - np.exp(-1 / 12)) * (1.5 * pipe.pop(0) - x)
    return metaici.Episode(*np.transpose(rows), setpoint=60.0, dt=10.0)


def sticking(scatter=0.0):
    return StickingValve(3.0, 3.0, False, scatter, np.random.default_rng(1))


def kinds(episodes):
    return [finding.kind for finding in metaici.diagnose(episodes)]


def wave(period):
    return 4 * np.sin(2 * np.pi * ROWS / period)


@pytest.fixture
def without_model(monkeypatch):
    """Skip the search for an actuator, which takes most of the time and has its own tests."""
    monkeypatch.setattr(scoring, "actuator_fault", lambda *_: None)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, []),
        ({"drift": 0.0}, []),
        ({"strength": 0.08}, ["sluggish"]),
        ({"strength": 2.9}, ["aggressive", "oscillation"]),
        ({"load": wave(50)}, ["oscillation"]),
        ({"high": 50.0}, ["saturation"]),
        ({"noise": 1.0}, ["noisy sensor"]),
    ],
    ids=["healthy", "quiet", "sluggish", "aggressive", "upstream", "saturated", "noisy"],
)
def test_each_fault_is_named_and_no_other(without_model, settings, expected):
    assert kinds(loop(**settings)) == expected


def test_slips_are_found_though_the_friction_varies_and_no_setpoint_is_logged():
    log = loop(valve=sticking(scatter=0.25), drift=0.05)
    score = metaici.scorecard({"a": metaici.Episode(log.y, log.u, dt=10.0)}).loops["a"]
    assert (score.findings[0].kind, score.findings[0].size) == ("stiction", pytest.approx(3.5, rel=0.3))
    assert scoring.NO_SETPOINT in score.caveats


@pytest.mark.parametrize("strength", [0.2, 0.8])
def test_steps_of_load_are_no_slips(strength):
    switched = 3.0 * (np.cumsum(np.random.default_rng(2).random(len(ROWS)) < 0.01) % 2)
    assert not find_slips(LoopSignals([loop(strength, load=switched, drift=0.0)])).is_convincing


def test_the_harris_index_is_that_of_the_textbook():
    """For e = a / (1 - 0.8 / z), the first d terms of the impulse response hold 1 - 0.8^(2 d) of the variance."""
    error = scipy.signal.lfilter([1], [1, -0.8], np.random.default_rng(0).normal(size=20_000))
    signals = LoopSignals([metaici.Episode(-error, error, setpoint=0.0, dt=2.0)])
    assert [indices.harris_index(signals, 2.0 * d) for d in (1, 3)] == pytest.approx([0.36, 0.738], abs=0.02)


def test_the_dead_time_and_the_travel(without_model):
    score = metaici.scorecard({"a": (log := loop())}).loops["a"]
    assert score.dead_time == pytest.approx(40, rel=0.25)
    assert score.travel_per_hour == pytest.approx(np.abs(np.diff(log.u[:, 0])).sum() / (1499 / 360))


def test_time_in_manual_is_read_from_the_mode_or_seen_in_u(without_model):
    log, held = loop(), (ROWS >= 300) & (ROWS < 900)
    log = log.with_signals(u=np.where(held, log.u[300, 0], log.u[:, 0]))
    for episodes in (log.split(held), log):
        (finding,) = metaici.diagnose(episodes)
        assert (finding.kind, finding.size) == ("manual", pytest.approx(0.4, abs=0.01))


def test_a_y_that_never_moves_is_a_frozen_sensor():
    assert kinds(loop().with_signals(y=np.full(len(ROWS), 58.0))) == ["frozen sensor"]


def test_a_logger_that_is_faster_than_the_controller_changes_no_finding(without_model):
    log = loop(load=wave(50))
    (finding,) = metaici.diagnose(metaici.Episode(log.y.repeat(20), log.u.repeat(20), setpoint=60.0, dt=0.5))
    assert (finding.kind, finding.size) == ("oscillation", pytest.approx(500, rel=0.02))


def test_a_thermostat_swings_but_is_not_saturated_and_keeps_its_sample_time():
    x, u, pipe, rows = 60.0, 0.0, [0.0] * 8, []
    for _ in ROWS:
        u = 100.0 if x < 59 else 0.0 if x > 61 else u
        rows.append((x, u))
        pipe.append(u)
        x += (20 + 0.8 * pipe.pop(0) - x) / 200
    log = metaici.Episode(*np.transpose(rows), setpoint=60.0, dt=1.0)
    assert kinds(log) == ["oscillation"]
    with pytest.raises(metaici.FitError, match="on/off control"):
        metaici.fit_controller(log)


def test_loops_are_ranked_and_grouped_by_their_period(without_model):
    ringing = loop(2.9)
    period = metaici.scorecard({"": ringing}).loops[""].period / 10
    logs = {"fine": loop(), "victim": loop(load=5 * wave(period)), "other": loop(load=wave(70)), "source": ringing}
    card = metaici.scorecard(logs)
    assert list(card.to_frame().index[[0, -1]]) == ["source", "fine"]
    ((_, members, sources),) = card.shared_oscillations
    assert (sorted(members), sources) == (["source", "victim"], ["source"])


def test_the_command_ranks_a_folder_on_one_page(without_model, tmp_path, capsys):
    for name, log in {"a.csv": loop(), "b&c.csv": loop(0.08)}.items():
        pd.DataFrame({"<i>y": log.y[:, 0], "u": log.u[:, 0]}).to_csv(tmp_path / name)
    flags = ["--y", "<i>y", "--u", "u", "--setpoint", "60.0", "--dt", "10", "--json"]
    command = ["diagnose", str(tmp_path), *flags, "--report", str(page := tmp_path / "card.html")]
    for _ in range(2):  # The second run finds the page among the logs.
        assert main(command) == 0
        loops = json.loads(capsys.readouterr().out)["loops"]
    assert [[finding["kind"] for finding in each["findings"]] for each in loops] == [["sluggish"], []]
    assert loops[0]["harris_index"] < loops[1]["harris_index"]
    text = page.read_text()
    assert text.index("b&amp;c.csv") < text.index("a.csv") and "&lt;i&gt;y" in text and "<i>" not in text
    assert main([*command[:-1], str(tmp_path / "a.csv")]) == 2


def test_numbers_are_written_for_people():
    assert list(map(plain, (4540.3, 1.2e-5, -0.0, 100, np.inf))) == ["4,540", "0.000012", "0", "100", "unlimited"]
    assert list(map(duration, (45, 4540, 15120))) == ["45 s", "75.7 min", "4.2 h"]
