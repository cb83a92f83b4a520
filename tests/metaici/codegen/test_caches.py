"""A cache saves the work, is never stale, and does no harm when it is damaged or cannot be written."""

import importlib
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from closedloop_envs import tracing
from metaici.codegen import cache
from metaici.codegen.program import Program


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """The graphs that were compiled, with an empty cache folder."""
    seen, assembly = [], cache.assembly
    monkeypatch.setenv("METAICI_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "assembly", lambda graph, name: seen.append(graph) or assembly(graph, name))
    return seen


def in_new_process(function):
    """function(2), by machine code that is not yet in memory."""
    graph = (program := Program.of(lambda x, _: function(x), [1, 0], 1)).graph
    cache._loaded.pop(graph, None)
    return program(program.given(), np.array([2.0])).item()


def test_other_constants_reuse_the_code_and_another_equation_does_not(compilations):
    assert [in_new_process(f) for f in (lambda x: 3 * x, lambda x: 5 * x)] == [6, 10]
    assert len(compilations) == 1
    assert (in_new_process(lambda x: 5 + x), len(compilations)) == (7, 2)


@pytest.mark.parametrize("damage", [lambda _, code: code[:-40], lambda *_: b"", lambda other, _: other])
def test_a_damaged_entry_is_compiled_again_and_mended(compilations, tmp_path, damage):
    in_new_process(np.negative)
    (other,) = (tmp_path / "cache").iterdir()
    in_new_process(np.square)
    (entry,) = set((tmp_path / "cache").iterdir()) - {other}
    entry.write_bytes(damage(other.read_bytes(), entry.read_bytes()))
    assert (in_new_process(np.square), in_new_process(np.square), len(compilations)) == (4, 4, 3)


def test_a_folder_that_cannot_be_made_only_costs_time(compilations, tmp_path):
    (tmp_path / "cache").write_text("mine")
    assert (in_new_process(np.square), in_new_process(np.square), len(compilations)) == (4, 4, 2)
    assert (tmp_path / "cache").read_text() == "mine"


@pytest.mark.parametrize("changed", ["tracing.py", "graph.py", "llvm.py", "tanh.py", "cache.py"])
def test_no_entry_outlives_a_change_of_the_compiler(compilations, tmp_path, monkeypatch, changed):
    folder = shutil.copytree(Path(cache.__file__).parent, tmp_path / "source")
    monkeypatch.setattr(tracing, "__file__", shutil.copy(tracing.__file__, folder))
    monkeypatch.setattr(cache, "__file__", str(folder / "cache.py"))
    machine, engine, _ = cache._compiler()
    salt = cache._compiler.__wrapped__
    monkeypatch.setattr(cache, "_compiler", lambda: (machine, engine, salt()[2]))
    in_new_process(np.square)
    in_new_process(np.square)
    (folder / changed).write_bytes((folder / changed).read_bytes() + b"\n")
    assert (in_new_process(np.square), len(compilations)) == (4, 2)


def test_no_numba_kernel_outlives_a_change_of_a_helper_or_of_its_constant(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (package := tmp_path / "mine").mkdir()
    head = "from metaici.codegen.jit import inner, jit\n"
    (package / "kernel.py").write_text(f"{head}from mine.helper import g\n@jit\ndef f(x): return g(x)\n")

    def result(operator, constant):
        (package / "sizes.py").write_text(f"K = {constant}\n")
        (package / "helper.py").write_text(f"{head}from mine.sizes import K\n@inner\ndef g(x): return x {operator} K\n")
        importlib.invalidate_caches()
        try:
            kernel = importlib.import_module("mine.kernel").f
            return kernel(2.0), len(kernel.stats.cache_hits)
        finally:
            for name in ("mine", "mine.kernel", "mine.helper", "mine.sizes"):
                sys.modules.pop(name, None)

    assert [result("+", 3), result("+", 3), result("*", 3), result("*", 4)] == [(5, 0), (5, 1), (6, 0), (8, 0)]
