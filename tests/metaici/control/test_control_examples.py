"""Each example of control runs in its short form."""

import re
import runpy

import pytest
from plants import ROOT


@pytest.mark.filterwarnings("ignore::metaici.FitWarning")
@pytest.mark.parametrize(
    ("name", "pattern", "low", "high"),
    [
        ("swing_up_mpc.png", r"final angle (\S+)", 2.4, 2.6),
        ("swing_up_rl.gif", r"and (\d+) of the true plant", 50, 50),
        ("retune_pid.png", r"retuned: (\d+)", 0, 300),
        ("gymnasium_pendulum.png", r"open loop, y +(\S+)", 90, 100),
    ],
)
def test_it_reports_its_result_and_saves_a_picture(tmp_path, monkeypatch, capsys, name, pattern, low, high):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [name, "--short"])
    runpy.run_path(str((ROOT / "examples" / name).with_suffix(".py")), run_name="__main__")
    assert low <= float(re.search(pattern, capsys.readouterr().out)[1]) <= high
    assert (tmp_path / name).stat().st_size > 5000
