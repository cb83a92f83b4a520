import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from plants import OVEN, PI, ROOT, Lag, oven_episode, record, white

import metaici
from metaici.cli import main
from metaici.report import verdict

NAME = "=<b>temp</b> $x^$"
COLUMNS = ["--time", "t", "--y", NAME, "--u", "pwm", "--setpoint", "target"]


def save(path, episode, **changes):
    signals = {NAME: episode.y[:-1, 0], "pwm": episode.u[:, 0], "target": episode.setpoint[:, 0]} | changes
    pd.DataFrame(signals).round(3).rename_axis("t").to_csv(path)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(verdict, "DRAWS", 2)
    for seed, name in enumerate(("monday.csv", "tuesday.csv")):
        save(name, oven_episode(seed))


@pytest.fixture
def run(capsys):
    def command(*arguments, code=0):
        assert main([*map(str, arguments), "--json"]) == code
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return command


@pytest.fixture
def saved(oven):
    oven.save("oven.safetensors")
    return "oven.safetensors"


def test_help_imports_nothing_heavy():
    script = "import sys, metaici.cli as c; c.parser().format_help(); print({'numpy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).strip() == "set()"


def test_one_command_gives_the_controller_a_model_and_a_report(run):
    result = run("fit", "monday.csv", *COLUMNS, "--time-unit", "s", "--out", "oven.model")
    controller = result["logs"][0]["controller"]
    assert (controller["kp"], controller["ki"]) == pytest.approx((1, 0.2), rel=1e-3)
    assert result["held_out"]["fit_open_loop"][0] > 90
    assert [use["answer"] for use in result["verdict"]] == ["Yes"] * 3
    page = Path("oven.report.html").read_text()
    assert "&lt;b&gt;temp" in page
    assert "<b>temp" not in page

    # The model remembers its columns and its controller.
    result = run("evaluate", "oven.model", "tuesday.csv")
    assert (result["logs"][0]["law"], result["fit_u"][0] > 90) == ("model", True)
    result = run("evaluate", "oven.model", "monday.csv", "--min-fit", 99.9, "--report", "oven.report.html", code=1)
    assert "on its own data" in result["verdict"][1]["reason"]
    run("simulate", "oven.model", "--u", 40, "--steps", 1, "--out", "step.csv")
    run("simulate", "oven.model", "--u", 51, "--steps", 200, "--y0", 300, "--out", "step.csv")
    step = pd.read_csv("step.csv")
    assert list(step) == ["time", f"'{NAME}", "pwm"]
    assert step.iloc[-1, 1] == pytest.approx(302, abs=0.05)


def test_tune_goes_from_a_log_or_a_model_to_gains(run):
    flags = ["--time-unit", "s", "--linear", "--delay", 0, "--out", "m", "--minutes", "--spans", 200, 100]
    result = run("tune", "monday.csv", *COLUMNS, *flags)
    present, proposed = (result["controllers"][name] for name in ("present", "proposed"))
    assert [present["gains"][name] for name in ("ki", "ti", "band")] == pytest.approx([12, 5 / 60, 50], rel=1e-3)
    assert proposed["performance"]["load_error"] < present["performance"]["load_error"]
    assert (result["verdict"][0]["answer"], result["process_models"][0]["gain"]) == ("Yes", pytest.approx(2, rel=0.02))
    assert "Proposed gains" in Path("monday.tuning.html").read_text(encoding="utf-8")

    assert result["changes"][0].startswith("Set the gain to") and "error falls by" in result["benefits"][0]

    slower = run("tune", "m", "--speed", "slowest", "--kp", 3, "--ki", 0.1)
    assert slower["controllers"]["present"]["gains"]["kp"] == 3
    assert slower["controllers"]["proposed"]["performance"]["ms"] <= 1.2 < proposed["performance"]["ms"]
    # The log of another plant refutes the model, and then no gains are shown.
    save("other.csv", oven_episode(1, Lag(0.9, 0.5, 300.0, 50.0)))
    assert list(run("tune", "m", "other.csv", code=5)["controllers"]) == ["present"]


def test_diagnose_lists_the_worst_loop_first_and_goes_past_a_bad_log(run):
    log = oven_episode()
    save("frozen.csv", log, **{NAME: np.where(np.arange(400) < 300, log.y[:-1, 0], 301.0)})
    rows = run("diagnose", "missing.csv", "monday.csv", "frozen.csv", *COLUMNS, "--quiet", code=2)["loops"]
    assert [row["path"] for row in rows] == ["frozen.csv", "monday.csv", "missing.csv"]
    assert rows[0]["findings"][0]["kind"] == "frozen sensor"


def test_without_a_law_the_fit_is_direct_and_says_so(run):
    log = record(OVEN, metaici.Gain(0.0), r=50 + white(300), setpoint=300.0, y0=300.0, noise=0.01, seed=1)
    save("hand.csv", log)
    result = run("fit", "hand.csv", *COLUMNS, "--order", 1, "--out", "m", "--validate", "tuesday.csv")
    assert result["logs"][0]["law"] == "unknown"
    assert re.search("fitted directly.*names no unit", " ".join(metaici.load("m").notes))
    assert {use["answer"] for use in result["verdict"]} == {"With care"}


def test_a_controller_that_is_slower_than_its_log_gets_a_warning(run):
    frame = pd.read_csv("monday.csv")
    fast = frame.loc[frame.index.repeat(4)].assign(t=np.arange(4 * len(frame)) / 4)
    fast[NAME] += 0.01 * (np.arange(len(fast)) % 4)
    fast.to_csv("fast.csv", index=False)
    assert "--resample 1" in run("inspect", "fast.csv", *COLUMNS)["warnings"][0]


def test_a_late_u_and_a_bias_are_recovered(run):
    log = record(Lag(), metaici.Gain(2.0), r=5.0, setpoint=np.repeat(white(8), 30), noise=0.02)
    save("late.csv", log, pwm=np.r_[5, log.u[:-1, 0]])
    (found,) = run("inspect", "late.csv", *COLUMNS)["logs"]
    assert (found["law"], found["law_residual"] < 0.01) == ("recovered", True)
    assert re.search("1 row late.*bias of 5", " ".join(found["notes"]))


@pytest.mark.parametrize("setpoint", [0.0, np.repeat(white(8), 40)], ids=["steady", "steps"])
def test_swapped_columns_are_refused_and_a_filtered_pd_is_not(run, setpoint):
    log = record(Lag(), PI.replace(limits=None), r=np.zeros(320), setpoint=setpoint, noise=0.2)
    save("swapped.csv", log, **{NAME: log.u[:, 0], "pwm": log.y[:-1, 0]})
    assert "seem to be swapped" in run("tune", "swapped.csv", *COLUMNS, code=2)["error"]
    pd_law = metaici.PID(1.0, kd=3.0, dt=1.0, derivative_filter=2.0)
    save("pd.csv", record(Lag(), pd_law, r=np.zeros(320), setpoint=setpoint, noise=0.2))
    assert run("inspect", "pd.csv", *COLUMNS)["logs"][0]["law"] == "recovered"


def test_hours_without_a_unit_get_no_plain_yes_and_the_assumed_unit_stands_by_the_gains(run, capsys):
    frame = pd.read_csv("monday.csv")
    frame.assign(t=frame["t"] / 3600).to_csv("hours.csv", index=False)
    assert main(["tune", "hours.csv", *COLUMNS, "--linear", "--order", "1", "--delay", "0"]) == 0
    text = capsys.readouterr().out
    assert re.search(r"(?s)controller: With care.*Doubt: 't' names no unit.*--time-unit h", text)
    for output in (text, Path("hours.tuning.html").read_text(encoding="utf-8")):
        assert "ki, per s (assumed)" in output
        assert "assume that the log counts seconds" in output
    (log,) = run("inspect", "hours.csv", *COLUMNS, "--time-unit", "h")["logs"]
    assert (log["time_unit_assumed"], log["controller"]["ki"]) == (False, pytest.approx(0.2, rel=1e-3))


def test_a_wrong_controller_stops_the_fit(run):
    result = run("fit", "monday.csv", *COLUMNS, "--kp", 1.5, "--ki", 0.2, "--out", "m", code=3)
    assert re.search(r"kp is (1|0.999.) \(not 1.5\)", result["error"])
    assert not Path("m").exists()


@pytest.mark.parametrize(
    "flags", [["--kp", 1, "--kp", 2, "--ki", 0.2], ["--controller", "pid.toml"], ["--controller", "pid.json"]]
)
def test_each_log_may_have_its_own_controller(run, flags):
    save("retuned.csv", record(Lag(), PI.replace(kp=2, limits=None), setpoint=np.repeat(white(8), 30)))
    Path("pid.toml").write_text('\ufeffKp = 1\nki = 0.2\n["retuned.*"]\nKp = 2\n', encoding="utf-8")
    Path("pid.json").write_text('{"monday.csv": {"kc": 1, "ti": 5}, "retuned.csv": {"kc": 2, "ti": 10}}')
    logs = run("inspect", "monday.csv", "retuned.csv", *COLUMNS, *flags)["logs"]
    assert [(log["law"], log["controller"]["kp"]) for log in logs] == [("given", 1), ("given", 2)]


def test_a_controller_file_may_be_typed_loosely_and_name_any_log(run):
    Path("monday.csv").rename("run[1].csv")
    Path("pid.toml").write_text(
        'type = " PID "\nKP = 9\nki = 0.2\nAnti-Windup = "Conditional"\n["run[1].csv"]\nkp = 1\n'
    )
    controller = run("inspect", "run[1].csv", *COLUMNS, "--controller", "pid.toml")["logs"][0]["controller"]
    assert (controller["kp"], controller["anti_windup"]) == (1, "conditional")


def test_inspect_lists_the_columns(run):
    columns = run("inspect", "monday.csv")["logs"][0]["columns"]
    assert [(column["name"], column["numbers"]) for column in columns] == [
        (n, 400) for n in ("t", NAME, "pwm", "target")
    ]


def test_files_that_each_hold_some_signals_are_one_run(run):
    frame = pd.read_csv("monday.csv")
    frame[["t", NAME]].to_csv("sensor.csv", index=False)
    frame.assign(t=frame["t"] + 0.01, p=frame["pwm"] - 7, i=7)[["t", "p", "i", "target"]].to_csv("plc.csv", index=False)
    (found,) = run("inspect", "sensor.csv", "plc.csv", *COLUMNS[:5], "p + i", "--setpoint", "target")["logs"]
    assert (found["rows"], found["controller"]["kp"]) == (400, pytest.approx(1, rel=1e-3))


def test_a_signal_that_wraps_asks_for_the_flag(run):
    log = oven_episode()
    save("angle.csv", log, **{NAME: (log.y[:-1, 0] - 300) % 360, "target": (log.setpoint[:, 0] - 300) % 360})
    assert "--period 360" in run("inspect", "angle.csv", *COLUMNS, code=2)["error"]
    (found,) = run("inspect", "angle.csv", *COLUMNS, "--period", 360)["logs"]
    assert found["controller"]["kp"] == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize(
    ("content", "name"),
    [(b'[{"t": 0, "y": 1.5},\n{"t": 1, "y": 2}]', "JSON"), (np.random.default_rng(0).bytes(5000), "binary")],
    ids=["JSON", "binary"],
)
def test_inspect_names_a_format_that_it_cannot_read(run, content, name):
    Path("log").write_bytes(content)
    assert name in run("inspect", "log", code=2)["error"]


def test_meta_fit_then_adapt(run):
    for i, gain in enumerate((0.1, 0.15, 0.25, 0.3)):
        save(f"{i}.csv", oven_episode(i, Lag(0.9, gain, 300.0, 50.0)))
    law = ["--kp", 1, "--ki", 0.2, "--limits", 0, 100]
    run("meta-fit", *(f"{i}.csv" for i in range(4)), *COLUMNS, *law, "--order", 1, "--out", "prior")
    result = run("adapt", "prior", "monday.csv", *COLUMNS, *law, "--validate", "tuesday.csv", "--out", "m")
    assert result["fit_open_loop"][0] > 90
    assert "needs a Prior" in run("adapt", "m", "monday.csv", *COLUMNS, "--out", "n", code=2)["error"]


def test_simulate_follows_a_files_setpoint_under_another_controller(run, saved, oven):
    result = run("simulate", saved, "monday.csv", "--time", "t", "--setpoint", "target", "--kp", 2, "--ki", 0.1)
    expected = oven.simulate_loop(setpoint=oven_episode().setpoint, controller=metaici.PID(2, 0.1, dt=1))
    assert np.allclose(result["y"], expected.y, atol=0.01)


@pytest.mark.parametrize(
    ("flags", "r"),
    [(["--r", 0], 0.0), (["--r", "1e-5"], 1e-5), (["--setpoint", 0], 5.0), (["--setpoint", 0, "--kp", 2], 5.0)],
)
def test_simulate_applies_the_models_bias_unless_r_is_given(run, flags, r):
    log = record(Lag(), metaici.Gain(2.0), r=5.0, setpoint=np.repeat(white(8), 30))
    metaici.fit(log, operator=metaici.StateSpace(1, 0, 0)).save("model")
    result = run("simulate", "model", *flags, "--steps", 3, "--y0", 0, *["--setpoint", 0] * ("--r" in flags))
    assert result["u"][0] == pytest.approx([r], abs=1e-9)


def test_simulate_takes_a_disturbance_of_zero_as_zero(run):
    r, load = white(200), 3 + white(200, seed=1)
    log = record(Lag(), metaici.Gain(2.0), r=r + load)
    episode = metaici.Episode(log.y, log.u[:, 0] - load, r=r, disturbance=load, dt=1, controller=metaici.Gain(2.0))
    metaici.fit(episode, operator=metaici.StateSpace(1, 0, 0)).save("model")
    result = run("simulate", "model", "--r", 0, "--disturbance", 0, "--steps", 50, "--y0", 0)
    assert np.abs(result["y"]).max() < 1e-3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "monday.csv", *COLUMNS, "--out", "monday.csv"], "would replace"),
        (["fit", *COLUMNS, "--out", "monday.csv", "tuesday.csv"], "not an earlier model"),
        (["fit", "monday.csv", *COLUMNS, "--out", "m", "--report", "tuesday.csv"], "not an earlier report"),
        (["fit", "monday.csv", *COLUMNS, "--out", "m", "--report", "m"], "would replace"),
        (["meta-fit", "monday.csv", "tuesday.csv", *COLUMNS, "--out", "oven.safetensors"], "not an earlier prior"),
        (["evaluate", "oven.safetensors", "monday.csv", "--report", "oven.safetensors"], "not an earlier report"),
        (["simulate", "oven.safetensors", "--u", 1, "--steps", 5, "--out", "monday.csv"], "not an earlier simulation"),
        (["fit", "monday.csv", *COLUMNS, "--out", "nowhere/m"], "folder that exists"),
        (["fit", "sunday.csv", *COLUMNS, "--out", "m"], "sunday.csv: No such file"),
        (["tune", "monday.csv", *COLUMNS, "--report", "tuesday.csv"], "not an earlier report"),
        (["tune", "monday.csv", *COLUMNS, "--delay", -1], "--delay must"),
        (["tune", "monday.csv", *COLUMNS, "--delay", 1e9], "less than the longest episode's 400"),
        (["fit", "monday.csv", *COLUMNS, "--order", 300, "--out", "m"], "--order is 300, and the limit is 60"),
        (["simulate", "oven.safetensors", "--u", 1, "--steps", 10**10], "the limit is 5,000,000"),
        (["tune", "oven.safetensors", "--linear"], "has its form already"),
        (["fit", "monday.csv", "--out", "m"], "Name the columns"),
        (["inspect", "monday.csv", *COLUMNS, "--dt", 2], "--time-unit, or give --resample 2 "),
        (["inspect", "monday.csv", *COLUMNS, "--kp", 1, "--kp", 2], "--kp once"),
        (["inspect", "monday.csv", *COLUMNS, "--controller", "tuesday.csv"], "neither TOML nor JSON"),
        (["evaluate", "monday.csv", "monday.csv"], "not a metaici file"),
        (["simulate", "oven.safetensors", "--u", 1], "--steps"),
        (["simulate", "oven.safetensors", "monday.csv", "--u", "pwm", "--steps", -5], "--steps must be"),
    ],
)
def test_bad_input_exits_with_2_and_loses_nothing(run, saved, arguments, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in run(*arguments, code=2)["error"]
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.filterwarnings("ignore::metaici.logs.reading.LogWarning")
def test_the_example(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["from_a_log", "--short"])
    runpy.run_path(str(ROOT / "examples" / "from_a_log.py"), run_name="__main__")
    text = capsys.readouterr().out
    assert "kp is 1.5 (not 2)" in text
    assert float(re.search(r"gain is ([\d.]+) C", text)[1]) == pytest.approx(1.8, rel=0.02)


def test_a_model_with_a_disturbance_lends_its_controller_to_a_log(run):
    episode, draught = oven_episode(), white(400)
    save("draught.csv", episode, draught=draught)
    signals = {"setpoint": episode.setpoint, "disturbance": draught, "dt": 1.0, "controller": PI}
    metaici.fit(metaici.Episode(episode.y, episode.u, **signals), operator=metaici.StateSpace(1, 0, 0)).save("model")
    columns = ["--time", "t", "--y", NAME, "--setpoint", "target", "--disturbance", "draught"]
    assert run("evaluate", "model", "draught.csv", *columns, "--u", "pwm")["logs"][0]["law"] == "model"
    assert run("evaluate", "model", "draught.csv", *columns)["logs"][0]["law"] == "assumed"
