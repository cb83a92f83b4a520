"""Each example runs in its short form."""

import re
import runpy

import pytest
from plants import ROOT, measured


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", [name, "--short", *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        assert [path.stem for path in tmp_path.iterdir() if path.suffix in (".png", ".gif")] == [name]
        return capsys.readouterr().out

    return run


def figure(pattern, text):
    return float(re.search(pattern, text)[1])


def test_quickstart(example):
    assert figure(r"metaici +([\d.]+)", example("quickstart")) < 0.336


@pytest.mark.filterwarnings("ignore::metaici.FitWarning")
def test_qube_pendulum(example):
    assert figure(r"pole is at (\S+)", example("qube_pendulum", measured("qube_pendulum"))) > 5


def test_feedback_bias(example):
    last = example("feedback_bias").splitlines()[-1]
    assert figure(r"metaici ([\d.]+)", last) < 5 < 30 < figure(r"output error ([\d.]+)", last)
