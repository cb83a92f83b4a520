"""A file is replaced only by one of its own kind, and in one step."""

import os
from pathlib import Path

import pytest
from plants import oven_episode

import metaici
from metaici._util.writing import require_replaceable, write_file

KEPT = Path(__file__).parent / "files"
SIMULATION = "\ufefftime,y,u\n0,1,2\n1,1.5,\n"
OTHERS = {
    "log": b"time,y,u\n0,1,2\n1,1.5,2\n",
    "spreadsheet's log": "\ufefftime,y,u\r\n0,1,2\r\n1,1.5,2\r\n".encode(),
    "log with an empty column": "\ufefftime,y,u,\n0,1,2,\n1,1.5,2,\n".encode(),
    "log that was cut short": "\ufefftime,y,u\n0,1,2\n1,1.5,".encode(),
    "page": b"<!doctype html><title>Model of mine</title>",
    "prior": (KEPT / "v2-context-prior.safetensors").read_bytes(),
}


@pytest.mark.parametrize("name", OTHERS)
def test_another_kind_of_file_is_left_alone(oven, tmp_path, name):
    (path := tmp_path / "mine").write_bytes(OTHERS[name])
    writers = [
        oven.save,
        oven.export_onnx,
        oven.export_c,
        lambda path: metaici.write_report(oven, oven_episode(), path),
        lambda path: write_file(path, "simulation", b"new"),
    ]
    for write in writers:
        with pytest.raises(ValueError, match="mine exists and is not an earlier"):
            write(path)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [OTHERS[name]]


@pytest.mark.parametrize("old", [b"", (KEPT / "v1-context-model.safetensors").read_bytes()[:300]], ids=["empty", "cut"])
def test_an_earlier_model_is_replaced_and_keeps_its_permissions(oven, tmp_path, old):
    (path := tmp_path / "model").write_bytes(old)
    path.chmod(0o600)
    mode = path.stat().st_mode
    oven.save(path)
    assert (metaici.load(path).operator, path.stat().st_mode) == (oven.operator, mode)


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    write_file(path := tmp_path / "run.csv", "simulation", SIMULATION.encode())
    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_file(path, "simulation", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [SIMULATION.encode()]


def test_a_long_simulation_is_known_by_its_ends(tmp_path):
    (path := tmp_path / "run.csv").write_bytes(SIMULATION.replace("0,1,2\n", "0,1,2\n" * 50_000).encode())
    require_replaceable(path, "simulation")
    with pytest.raises(ValueError, match="not an earlier report"):
        require_replaceable(path, "report")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    write_file(path, "simulation", b"rows")
    assert (os.read(reader, 9), path.is_fifo()) == (b"rows", True)
    os.close(reader)
