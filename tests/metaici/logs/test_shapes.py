"""Historian exports, robot and maker logs give the episodes of the tidy table that they stand for."""

import struct

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.signal

from metaici import LogWarning, read_log
from metaici.logs import table
from metaici.logs.overview import overview

pytestmark = pytest.mark.filterwarnings("error::metaici.LogWarning")

ROWS, TAGS = 600, ["pv", "op", "sp"]
COLUMNS = {"time": "t", "y": "pv", "u": "op", "setpoint": "sp"}


def loop(noise):
    """0.05 / (z - 0.97) under a PI, with three steps of the setpoint."""
    sp = np.repeat([0.0, 5, -5, 3], [60, 180, 180, 180])
    plant, law = [1, -1.97, 0.97], [0, 0.05 * 1.05, -0.05]
    error = scipy.signal.lfilter(plant, np.add(plant, law), sp - np.random.default_rng(0).normal(0, noise, ROWS))
    signals = {"pv": sp - error, "op": error + 0.05 * np.cumsum(error), "sp": sp}
    return (pd.DataFrame(signals) + 50).round({"pv": 2, "op": 4}).reset_index(names="t")


WIDE, QUIET = loop(0.05), loop(0.003)
STAMPS = pd.Timestamp("2024-02-01 23:55") + pd.to_timedelta(WIDE["t"], unit="s")


def long(frame=WIDE):
    return frame.melt("t", var_name="Tag", value_name="Value").sort_values("t", kind="stable")


def on_change(tag, frame=WIDE):
    return frame.loc[frame[tag].diff() != 0, ["t", tag]].reset_index(drop=True)


def stack(streams):
    return pd.concat([long(stream) for stream in streams]).sort_values("t", kind="stable")


def side_by_side(streams, names):
    return pd.concat(streams, axis=1).set_axis(names, axis=1)


def assert_clean(log, frame=WIDE, dt=1.0, tolerance=1e-9):
    (episode,) = log
    assert episode.dt == pytest.approx(dt)
    assert np.hstack([episode.y, episode.u, episode.setpoint]) == pytest.approx(frame[TAGS].to_numpy(), abs=tolerance)


@pytest.fixture
def saved(tmp_path):
    def save(content, name="log.csv"):
        (tmp_path / name).write_text(content if isinstance(content, str) else content.to_csv(index=False), "utf-8")
        return tmp_path / name

    return save


CHANGES = [on_change(tag) for tag in TAGS]
LATE = [stream.assign(t=stream["t"] + 0.02 * i) for i, stream in enumerate(CHANGES)]
DATED = [stream.assign(t=STAMPS[stream["t"]].dt.strftime("%d/%m/%Y %H:%M:%S").to_numpy()) for stream in CHANGES]
HISTORIANS = {
    "long": (long(), {}),
    "long, by tag and newest first": (long().sort_values(["Tag", "t"], ascending=False), {}),
    "long, shuffled": (stack(CHANGES).sample(frac=1, random_state=0), {}),
    "long, with no header": (long().to_csv(index=False, header=False), {"time": 0}),
    "long, on change": (stack(CHANGES), {}),
    "long, each tag a moment later": (stack(LATE), {}),
    "long, with paths and other tags": (
        long(WIDE.assign(state="Running", flow=1.5)).assign(Tag=lambda f: "[plc]Area 1/TIC101/" + f["Tag"].str.upper()),
        {},
    ),
    "long, with serial dates": (stack(CHANGES).assign(t=lambda f: 45323.5 + f["t"] / 86400), {}),
    "long, with a slip in a tag": (long().assign(Tag=lambda f: f["Tag"].mask(f.index == 9, "PV.")), {}),
    "long, with node ids": (long().assign(Tag=lambda f: "ns=2;s=Line." + f["Tag"]), {}),
    "long, of two loops": (
        pd.concat([long(QUIET).assign(Loop="TIC1"), long().assign(Loop="TIC2")]),
        {"y": "TIC2.pv", "u": "TIC2.op", "setpoint": "TIC2.sp"},
    ),
    "long, with two values in a row": (
        long().rename(columns={"Value": "mean"}).assign(peak=99.5),
        {"y": "pv.mean", "u": "op.mean", "setpoint": "sp.mean"},
    ),
    "long, with a column for each type": (
        long()
        .assign(int_value=lambda f: f["Value"].where(f["Tag"] == "sp"))
        .assign(float_value=lambda f: f["Value"].where(f["Tag"] != "sp"))
        .drop(columns="Value"),
        {},
    ),
    "a panel's archive": (
        pd.concat(map(long, DATED))
        .set_axis(["TimeString", "VarName", "VarValue"], axis=1)
        .assign(Validity=1, Time_ms=45323996527.7778)[["VarName", "TimeString", "VarValue", "Validity", "Time_ms"]]
        .to_csv(sep=";", decimal=",", index=False, quoting=1),
        {"time": "TimeString"},
    ),
    "empty cells": (stack(CHANGES).pivot(index="t", columns="Tag", values="Value").reset_index(), {}),
    "a row for each stamp": (stack(LATE).pivot(index="t", columns="Tag", values="Value").reset_index(), {}),
    "named times": (side_by_side(CHANGES, ["pv time", "pv", "op time", "op", "sp time", "sp"]), {"time": "pv time"}),
    "all times named": (
        side_by_side(CHANGES, ["t_pv", "pv", "t_op", "op", "t_sp", "sp"]),
        {"time": ["t_pv", "t_op", "t_sp"]},
    ),
    "a trend's export": (
        side_by_side(DATED, [f"TIC1.{tag} {part}" for tag in TAGS for part in ("Time", "ValueY")]),
        {"time": "time"},
    ),
    "unlike names": (side_by_side(CHANGES, ["t", "pv", "valve stamp", "op", "when", "sp"]), {}),
    "unlike names, all given": (side_by_side(DATED, ["a", "pv", "b", "op", "c", "sp"]), {"time": ["a", "b", "c"]}),
    "equal names": (side_by_side(CHANGES[::-1], ["Time", "sp", "Time", "op", "Time", "pv"]), {"time": "Time"}),
    "numbered names": (side_by_side(DATED, ["t", "pv", "t.1", "op", "t.2", "sp"]), {}),
    "no names": (side_by_side(DATED, ["", "pv", "", "op", "", "sp"]), {"time": 0}),
    "values first": (side_by_side([s.iloc[:, ::-1] for s in CHANGES], ["pv", "t", "op", "t", "sp", "t"]), {}),
    "tags above": ("pv,,op,,sp,\n" + side_by_side(DATED, ["t", "Value"] * 3).to_csv(index=False), {}),
    "a second clock that is no tag's": (WIDE.assign(t2=WIDE["t"] ** 2)[["t", "t2", *TAGS]], {}),
    "a setting that is named like a time": (WIDE.assign(**{"sp t": 5}), {}),
}


@pytest.mark.parametrize("name", HISTORIANS)
def test_historian_exports(saved, name):
    content, columns = HISTORIANS[name]
    assert_clean(read_log(saved(content), **COLUMNS | columns))


def test_times_for_each_tag_cannot_be_left_out(saved):
    with pytest.raises(ValueError, match="a time column for each signal"):
        read_log(saved(HISTORIANS["named times"][0]), **COLUMNS | {"time": None}, dt=1)


def test_arrays_with_a_time_for_each_signal(tmp_path):
    structs = {
        tag: {"t": stream["t"].to_numpy(), "value": stream[tag].to_numpy()}
        for tag, stream in zip(TAGS, CHANGES, strict=True)
    }
    scipy.io.savemat(tmp_path / "log.mat", structs)
    assert_clean(read_log(tmp_path / "log.mat", **COLUMNS))


def test_a_mode_is_a_tag_too():
    modes = pd.DataFrame({"t": [0, 400], "mode": ["AUTO", "MAN"]})
    log = read_log(stack([*CHANGES, modes]), **COLUMNS, manual="mode")
    assert [(len(episode), episode.manual) for episode in log] == [(400, False), (200, True)]


@pytest.mark.parametrize(("good", "bad"), [("Good", "Bad - Comm Failure"), (192, 24), (0, 1), (None, None)])
def test_a_value_of_bad_quality_or_a_lost_one_is_a_missing_sample(good, bad):
    rows = long()
    failed = (rows["Tag"] == "pv") & rows["t"].isin([100, 300, 301])
    rows = rows[~failed] if good is None else rows.assign(Quality=np.where(failed, bad, good))
    with pytest.warns(LogWarning, match="'pv' lacks in 3 rows"):
        (episode,) = read_log(rows, **COLUMNS)
    assert np.array_equal(episode.y[:, 0], WIDE["pv"].mask(WIDE["t"].isin([100, 300, 301])), equal_nan=True)


def dead_band(tag, band):
    kept = [0]
    for k, value in enumerate(QUIET[tag]):
        if abs(value - QUIET[tag][kept[-1]]) > band or k == ROWS - 1:
            kept.append(k)
    return QUIET.loc[kept, ["t", tag]]


def corners(tag, deviation):
    """The last point to which a straight line stays within the deviation, again and again."""
    values, kept = QUIET[tag].to_numpy(), [0]
    for k in range(2, ROWS):
        if (
            np.abs(np.linspace(values[kept[-1]], values[k], k + 1 - kept[-1]) - values[kept[-1] : k + 1]).max()
            > deviation
        ):
            kept.append(k - 1)
    return QUIET.loc[[*kept, ROWS - 1], ["t", tag]]


@pytest.mark.parametrize(("compress", "done"), [(dead_band, "held"), (corners, "interpolated")])
def test_compression_is_undone_to_within_its_deviation_and_its_cost_is_stated(compress, done):
    with pytest.warns(LogWarning, match=f"was {done} in between") as caught:
        log = read_log(stack([compress("pv", 0.05), compress("op", 0.05), on_change("sp")]), **COLUMNS)
    assert_clean(log, QUIET, tolerance=0.0501)
    cost = float(str(caught[0].message).split("about ")[1].split(",")[0])
    assert 0.025 < cost < 0.15


def test_steps_of_u_that_are_stored_on_change_are_never_ramps():
    frame = WIDE.assign(op=np.repeat(np.random.default_rng(1).uniform(0, 100, 20).round(1), np.tile([10, 50], 10)))
    assert_clean(read_log(stack([frame[["t", "pv"]], on_change("op", frame), on_change("sp")]), **COLUMNS), frame)


@pytest.mark.parametrize("rows", [long(), stack(CHANGES)], ids=["polled", "on change"])
def test_nothing_is_held_across_an_outage(rows):
    with pytest.warns(LogWarning):
        first, second = read_log(rows[~rows["t"].between(250, 349)], **COLUMNS)
    assert (len(first), len(second)) == (pytest.approx(250, abs=2), pytest.approx(250, abs=2))


def test_a_clock_that_starts_again_is_not_sorted_into_one_run():
    with pytest.raises(ValueError, match="goes back"):
        read_log(pd.concat([stack(CHANGES), stack(CHANGES[:2])]), **COLUMNS)
    with pytest.warns(LogWarning, match="restart"):
        log = read_log(pd.concat([stack(CHANGES)] * 2), **COLUMNS)
    assert_clean(log[:1])
    assert_clean(log[1:])


def test_a_wrong_tag_is_answered_with_the_tags(saved):
    with pytest.raises(ValueError, match=r"no column 'pvv'.*'pv', 'op', 'sp'.*mean 'pv'"):
        read_log(saved(long()), **COLUMNS | {"y": "pvv"})
    assert overview(saved(long())).set_index("name")["numbers"][TAGS].tolist() == [ROWS] * 3


def test_too_many_tags_are_refused_by_the_limit():
    others = pd.DataFrame({"t": 0, "Tag": [f"FIC{i}" for i in range(21_000)], "Value": 1.0})
    with pytest.raises(ValueError, match="21,003 tags, and the limit is 20,000"):
        read_log(pd.concat([long(), others]), **COLUMNS)


def lines(template):
    return [
        template.format(**row, clock=f"{stamp:%H:%M:%S}.250", ms=1000 * row["t"])
        for row, stamp in zip(WIDE.to_dict("records"), STAMPS, strict=True)
    ]


KLIPPER = (
    "Stats {t:.1f}: gcodein=0  mcu: mcu_awake=0.010 freq=72000780 heater_bed: target=60 temp=59.8 pwm=0.250 "
    "chamber: temp=31.0 sysload=0.22 print_time=5.1 extruder: target={sp} temp={pv} pwm={op}"
)
CONFIG = (
    "# give it time to heat\n"
    + "[extruder]\npid_kp = 22.2\nmax_temp = 250\ngcode = SET_HEATER_TEMPERATURE HEATER=extruder TARGET=200\n" * 300
)
HEATER = {"y": "extruder.temp", "u": "extruder.pwm", "setpoint": "extruder.target"}
SERIAL = {
    "equals": ("t={t} pv={pv} op={op} sp={sp}", {}),
    "plotter": ("pv:{pv},op:{op},sp:{sp}", {"time": None, "dt": 1}),
    "prose": (
        "Time: {ms} ms | Actual RPM = {pv} | Duty (%): {op} | Target RPM: {sp}",
        {"time": "time", "y": "actual rpm", "u": "duty", "setpoint": "Target RPM"},
    ),
    "units": ("t={t}s, pv={pv}C, op={op}%, sp={sp} C", {}),
    "monitor's stamps": ("{clock} -> pv: {pv}\top: {op}\tsp: {sp}", {"time": None}),
    "an ESP32's log": ("\x1b[0;32mI ({ms}) pid: pv={pv}, op={op}, sp={sp}\x1b[0m", {"time": "stamp", "dt": 1}),
    "a counter first": ("{ms}1 pv={pv} op={op} sp={sp}", {"time": None, "dt": 1}),
    "a key to a line": ("t={t}\npv={pv}\nop={op}\nsp={sp}", {}),
    "a section to a line": (
        "sensor: t={t} value={pv}\nplc: t={t}.1 value={op} sp={sp}",
        {"time": "sensor.t", "y": "sensor.value", "u": "plc.value"},
    ),
    "vectors": ("t={t} q=[{pv}, {sp}] op={op}", {"y": "q[0]", "setpoint": "q[1]"}),
    "marlin": (
        "ok T:{pv} /{sp} B:60.0 /60.0 @:{op} B@:12",
        {"time": None, "dt": 1, "y": "T", "u": "@", "setpoint": "T.target"},
    ),
    "marlin with two hotends": (
        "T:{pv} /{sp} B:60.0 /60.0 T0:{pv} /{sp} T1:25.00 /0.00 @:{op} B@:0 @0:{op} @1:0",
        {"time": None, "dt": 1, "y": "T", "u": "@", "setpoint": "T.target"},
    ),
    "klipper": (KLIPPER, HEATER | {"time": None}),
    "klipper's time by name": ("INFO:root:" + KLIPPER, HEATER | {"time": "Stats"}),
    "klipper's time as time": (KLIPPER, HEATER | {"time": "time"}),
}


@pytest.mark.parametrize("name", SERIAL)
def test_keys_and_values(saved, name):
    rows = lines(SERIAL[name][0])
    rows.insert(300, "wifi: reconnect 3 after 1500 ms, rssi=-60")
    log = read_log(saved(CONFIG * ("klipper" in name) + "boot\n" + "\n".join(rows)), **COLUMNS | SERIAL[name][1])
    assert_clean(log)
    assert log.notes[0].startswith("Skipped")


def test_a_key_that_is_written_when_it_changes_holds_from_the_next_row(saved):
    rows = lines("t={t} pv={pv} op={op}")
    for k, sp in on_change("sp").to_numpy()[::-1]:
        rows.insert(int(k), f"sp={sp}")
    with pytest.warns(LogWarning, match="each value is held"):
        assert_clean(read_log(saved("\n".join(rows)), **COLUMNS))


def test_klippers_zero_after_a_restart_is_a_failed_read(saved):
    rows = [
        KLIPPER.format(t=k + 5 * (k >= 60), sp=0, pv=f"{55 - k / 10:.1f}" if k % 60 else 0.0, op=0) for k in range(120)
    ]
    with pytest.warns(LogWarning):
        log = read_log(saved("\n".join(rows)), **HEATER)
    assert [episode.y[0, 0] for episode in log] == [54.9, 48.9]
    assert "failed reads, such as 0, in 2 rows: lines 1, 61" in " ".join(log.notes)
    # A fast plant that an input drives from rest keeps its zeros.
    step = pd.DataFrame({"pv": 1 - 0.1 ** np.arange(30.0), "op": 1.0})
    assert read_log(step, y="pv", u="op", dt=1)[0].y[0, 0] == 0


def test_klippers_clock_counts_seconds(saved):
    log = read_log(saved("\n".join(lines(KLIPPER))), **HEATER)
    assert log.unit_assumption is None
    assert "names no unit" not in " ".join(log.notes)


def test_a_key_of_several_sections_needs_its_section(saved):
    path = saved(CONFIG + "\n".join(lines(KLIPPER)))
    with pytest.raises(ValueError, match=r"'heater_bed\.temp', 'chamber\.temp', 'extruder\.temp'"):
        read_log(path, **HEATER | {"y": "temp"})
    assert {"Stats", *HEATER.values()} <= set(overview(path)["name"])


def robot(episodes=3):
    rows = WIDE.astype("float32")
    return pd.DataFrame(
        {
            "observation.image": [{"bytes": b"PNG", "path": "a.png"}] * ROWS,
            "action": list(rows[["op", "sp"]].to_numpy()),
            "observation.state": list(rows[["pv", "sp"]].to_numpy()),
            "timestamp": rows["t"] % (ROWS // episodes) / 30,
            "episode_index": WIDE["t"] // (ROWS // episodes),
        }
    )


@pytest.mark.parametrize("kind", ["parquet", "one clock", "files", "frame", "csv"])
def test_a_robots_vectors_and_episodes(tmp_path, saved, kind):
    source = frame = robot().assign(timestamp=WIDE["t"] / 30) if kind == "one clock" else robot()
    if kind == "csv":
        source = saved(frame.drop(columns="observation.image").assign(action=frame["action"].map(np.ndarray.tolist)))
    elif kind == "files":
        source = [tmp_path / f"episode_{i}.parquet" for i in range(3)]
        for i, path in enumerate(source):
            frame[frame["episode_index"] == i].to_parquet(path, index=False)
    elif kind != "frame":
        frame.to_parquet(source := tmp_path / "file-000.parquet")
    log = read_log(source, y="observation.state[0]", u="action[0]", setpoint="observation.state[1]")
    for i in range(3):
        assert_clean(log[i : i + 1], WIDE[200 * i : 200 * i + 200], 1 / 30, 1e-5)
    whole = read_log(source, time="timestamp", y="observation.state", u="action")
    assert [(episode.ny, episode.nu, len(episode)) for episode in whole] == [(2, 2, 200)] * 3
    assert whole[0].names["u"] == ["action[0]", "action[1]"]


def flight_log(path, topics, changed=()):
    """A ULog file of (name, instance, seconds, values) topics, each with the field float[2] xyz."""

    def message(kind, data):
        return struct.pack("<HB", len(data), ord(kind)) + data

    names = dict.fromkeys(name for name, *_ in topics)
    parts = [message("F", f"{name}:uint64_t timestamp;float[2] xyz;uint8_t[4] _padding0;".encode()) for name in names]
    parts += [message("A", struct.pack("<BH", topic[1], i) + topic[0].encode()) for i, topic in enumerate(topics)]
    rows = sorted(
        (round(1e6 * t), i, v)
        for i, (*_, times, values) in enumerate(topics)
        for t, v in zip(times, values, strict=True)
    )
    parts += [message("D", struct.pack("<HQff", i, t, 0, v)) for t, i, v in rows]
    parts += [message("P", bytes([6 + len(name)]) + f"float {name}".encode() + bytes(4)) for name in changed]
    path.write_bytes(b"ULog\x01\x12\x35\x01" + bytes(8) + b"".join(parts))
    return path


def test_a_flight_logs_topics_are_joined_on_the_clock_of_y(tmp_path):
    t = 80 + 0.004 * WIDE["t"] + np.random.default_rng(0).normal(0, 1e-5, ROWS)
    path = flight_log(
        tmp_path / "flight.ulg",
        [
            ("rates", 0, t, WIDE["pv"]),
            ("rates_setpoint", 0, t[::5] - 0.0005, WIDE["sp"][::5]),
            ("torque", 0, t, -WIDE["op"]),
            ("torque", 1, t + 0.0003, WIDE["op"]),
        ],
    )
    columns = {"y": "rates.xyz[1]", "u": "torque_1.xyz[1]", "setpoint": "rates_setpoint.xyz[1]"}
    for time in None, "timestamp":
        assert_clean(log := read_log(path, **columns, time=time), dt=0.004, tolerance=1e-5)
    assert "5 times less often" in log.notes[1]
    assert read_log(path, y="rates.xyz", u="torque.xyz")[0].nu == 2
    assert "torque_1.xyz[0]" in set(overview(path)["name"])
    with pytest.raises(ValueError, match=r"Did you mean 'rates\.xyz"):
        read_log(path, **columns | {"y": "rate.xyz[1]"})
    assert read_log(path, **columns, time="rates.timestamp", time_unit="us")[0].dt == 0.004
    for time in "timestmap", "rtaes.timestamp":
        with pytest.raises(ValueError, match=rf"no time field '{time}'.*'rates\.timestamp'"):
            read_log(path, **columns, time=time)


def test_a_flight_log_splits_at_a_dropout_and_names_the_gains_that_changed(tmp_path):
    # PX4's logger takes every first or second message.
    t = 80 + 0.004 * (np.cumsum(np.random.default_rng(0).choice([1, 1, 2], ROWS)) + 50 * (WIDE["t"] >= 300))
    topics = [("rates", 0, t, WIDE["pv"]), ("torque", 0, t + 1e-4, WIDE["op"])]
    path = flight_log(tmp_path / "a.ulg", topics, ["MPC_Z_VEL_P_ACC", "MC_YAWRATE_FF", "COM_FLIGHT_UUID"])
    with pytest.warns(LogWarning) as caught:
        log = read_log(path, y="rates.xyz[1]", u="torque.xyz[1]")
    assert [episode.y[0, 0] for episode in log] == pytest.approx(WIDE["pv"][[0, 300]].tolist())
    assert str(caught[0].message).endswith("changed in flight: MC_YAWRATE_FF, MPC_Z_VEL_P_ACC.")


@pytest.mark.parametrize("header", ["own", "value"])
def test_a_file_for_each_signal_on_its_own_clock(saved, header):
    fine = WIDE.loc[WIDE.index.repeat(4), ["t", "op"]].assign(t=250 * np.arange(4 * ROWS))
    streams = {"sp": on_change("sp"), "op": fine.rename(columns={"t": "t (ms)"}), "pv": WIDE[["t", "pv"]]}
    paths = [
        saved(s.rename(columns={tag: "value"} if header == "value" else {}), f"{tag}.csv") for tag, s in streams.items()
    ]
    assert_clean(read_log(paths, **COLUMNS))
    if header == "value":
        assert_clean(read_log(paths, time="t", y="pv.value", u="op.value", setpoint="sp.value"))


def test_an_input_is_not_held_beyond_the_end_of_its_file(saved):
    with pytest.warns(LogWarning, match="Dropped 19. rows"):
        log = read_log([saved(WIDE[["t", "pv", "sp"]], "a.csv"), saved(WIDE[["t", "op"]][:400], "b.csv")], **COLUMNS)
    assert np.array_equal(log[0].u[:400, 0], WIDE["op"][:400])


def test_files_that_follow_one_another_are_one_episode_in_any_order(saved):
    dated = WIDE.assign(t=STAMPS.dt.strftime("%d/%m/%Y %H:%M:%S"))
    assert_clean(read_log([saved(dated[a:b], f"{a}.csv") for a, b in ((300, 450), (0, 300), (440, 600))], **COLUMNS))


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ([WIDE[:300], WIDE[300:].drop(columns="sp")], "1.csv has no column 'sp'"),
        ([WIDE[["t", "pv", "sp"]], WIDE[["t", "op"]].assign(t=WIDE["t"] + 1000)], "share no time"),
        ([WIDE, WIDE[["t"]].assign(flow=1.5)], "1.csv holds none of the signals"),
    ],
)
def test_files_that_do_not_belong_together_are_refused(saved, frames, message):
    with pytest.raises(ValueError, match=message):
        read_log([saved(frame, f"{i}.csv") for i, frame in enumerate(frames)], **COLUMNS)


def test_size_limits_hold_for_what_a_log_unfolds_into(saved, tmp_path, monkeypatch):
    far = pd.concat([stack(CHANGES), pd.DataFrame({"t": [1e12], "Tag": "sp", "Value": 50.0})])
    with pytest.raises(ValueError, match="rows, and the limit is 5,000,000"):
        read_log(far, **COLUMNS)
    flight = flight_log(tmp_path / "a.ulg", [("a", 0, 1 + WIDE["t"], WIDE["pv"])])
    monkeypatch.setattr(table, "MAX_ROWS", 500)
    for source, columns in (
        ([WIDE[:300], WIDE[300:]], COLUMNS),
        (saved("\n".join(lines(KLIPPER))), HEATER),
        (flight, {"y": "a.xyz[1]", "u": "a.xyz[0]"}),
    ):
        with pytest.raises(ValueError, match="the limit is 500"):
            read_log(source, **columns)
    monkeypatch.setattr(table, "MAX_BYTES", 100_000)
    with pytest.raises(ValueError, match="the limit is 100,000"):
        read_log(pd.DataFrame({"q": [np.zeros(100)] * 200}), y="q[0]", u="q[1]", dt=1)
