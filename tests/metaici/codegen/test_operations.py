"""Every operation of a graph, in machine code and in C, against NumPy and against differences."""

import ctypes
import itertools
import pickle
import shutil
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose
from plants import white

from closedloop_envs.tracing import OPERATIONS
from metaici._util.differences import jacobian
from metaici.codegen.c99 import statements
from metaici.codegen.llvm import PIECE
from metaici.codegen.program import Program

NAMES = sorted(OPERATIONS)
SPECIAL = np.array(list(itertools.product([np.nan, -np.inf, -30, -1, -0.3, 0, 1e-200, 0.7, 1, 2, np.inf], repeat=3)))


def apply(name, x):
    return getattr(np, name)(*[x[..., i : i + 1] for i in range(getattr(getattr(np, name), "nin", 3))])


def everything(x, _=None):
    with np.errstate(all="ignore"):
        return np.concatenate([apply(name, x) for name in NAMES], axis=-1)


def test_values_are_those_of_numpy_with_nan_and_infinity():
    program = Program.of(everything, [3, 0], 3)
    assert {operation for operation, _ in program.graph.operations} == OPERATIONS
    for found in (program(program.given(), SPECIAL), program.graph.interpret(program.constants, SPECIAL)):
        for name, column, wanted in zip(NAMES, found.T, everything(SPECIAL).T, strict=True):
            assert_allclose(column, wanted, rtol=1e-14, err_msg=name)


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_so_are_those_in_c(tmp_path):
    def function(x, _=None):
        return np.concatenate([everything(x), np.minimum(-np.inf, x), x - -2.5, x + np.nan], axis=-1)

    program, found = Program.of(function, [3, 0], 0), np.empty((len(SPECIAL), len(NAMES) + 9))
    ends = ([f"{array}[{i}]" for i in range(size)] for array, size in (("x", 3), ("y", found.shape[1])))
    body = "\n".join(statements(program.graph, program.constants, *ends))
    (tmp_path / "f.c").write_text(f"#include <math.h>\nvoid f(const double *x, double *y) {{\n{body}\n}}\n")
    subprocess.run(["cc", "-std=c99", "-Werror", "-shared", "-fPIC", "f.c", "-of.so", "-lm"], cwd=tmp_path, check=True)
    library = ctypes.CDLL(str(tmp_path / "f.so"))
    for row, result in zip(SPECIAL, found, strict=True):
        library.f(row.ctypes, result.ctypes)
    assert_allclose(found, function(SPECIAL), rtol=1e-14)


@pytest.mark.parametrize("name", NAMES)
def test_slopes_in_variables_and_in_weights_are_those_of_differences(name):
    x = np.random.default_rng(0).uniform(0.1 if name in ("power", "sqrt", "log") else -0.9, 0.9, (9, 3))

    def function(x):
        chosen = np.where(x[..., :1] > 0, x[..., 1:2], x[..., 2:]) if name == "where" else apply(name, x)
        return 3.0 * chosen

    wanted = jacobian(function, x, np.ones(3))
    program = Program.of(lambda x, w: function(x + w), [3, 3], 3)
    found = program.jacobian(program.given(np.zeros(3)), x, of_weights=True)
    assert_allclose(found, np.concatenate([wanted, wanted], axis=-1), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 2 * (3 * x) / 4 + 0,
        lambda x: np.sqrt(4 * x**2) + x**3 - x**4 + abs(x) ** 0.5,
        lambda x: np.sqrt(-4 * -abs(x)) + 0 / x + 1 / x + np.where(x > 0, 2.0, 2.0) + np.where(x > 0, 2.0, 3.0),
        lambda x: (7 * x + np.pi) % (2 * np.pi) + 5 % x,
        lambda x: x.clip(-np.inf, 0.3) + x @ np.eye(4, k=1) + x.sum(axis=-1, keepdims=True),
        lambda x: np.linalg.solve(x.reshape(-1, 2, 2) * [[0, 1], [1, 1]], x[:, :2, None])[..., 0],
        lambda x: np.linalg.inv(np.abs(x[:, :, None] - x[:, None]) + np.eye(4, k=2)).reshape(-1, 16),
    ],
)
def test_simplified_and_composite_forms_mean_what_they_do_in_numpy(function):
    program, x = Program.of(lambda x, _: function(x), [4, 0], 4), white((7, 4))
    assert_allclose(program(program.given(), x), function(x), rtol=1e-10, atol=1e-12)
    wanted = jacobian(lambda x: function(x.reshape(-1, 4)).reshape(8, 7, -1), x, np.ones(4))
    assert_allclose(program.jacobian(program.given(), x), wanted, rtol=1e-4, atol=1e-5)


def test_an_infinite_slope_that_is_cut_off_spoils_nothing():
    program = Program.of(lambda x, w: (w * np.sqrt(np.maximum(x, 0)), 2 * x), [1, 1], 1)
    slopes = program.jacobian(program.given(np.ones(1)), np.array([[-1.0], [0.0], [4.0]]), of_weights=True)
    assert_allclose(slopes[:, 1], [[2, 0]] * 3)
    assert_allclose(slopes[[0, 2], 0], [[0, 0], [0.25, 2]])


def network(x, w):
    first, second = w[..., :120].reshape(-1, 3, 40), np.sin(w[..., 120:]).reshape(-1, 40, 2)
    return np.concatenate([(np.tanh(x[:, None] @ first) @ second)[:, 0], x[:, :1], w[:, :1], 0 * x[:, :1] + 7], axis=1)


@pytest.mark.parametrize("rows", [1, 4, 7])
def test_a_graph_of_many_pieces_with_weights_for_each_row(rows):
    program, x, w = Program.of(network, [3, 200], 2), white((rows, 3)), white((rows, 200), 1)
    assert len(program.graph.operations) > 2 * PIECE
    given = np.concatenate([program.given(row) for row in w])
    assert_allclose(program(given, x), network(x, w), atol=1e-13)

    def joined(z):
        return network(*np.hsplit(z.reshape(-1, 203), [3])).reshape(-1, rows, 5)

    wanted = np.delete(jacobian(joined, np.hstack([x, w]), np.ones(203)), 2, axis=-1)
    assert_allclose(program.jacobian(given, x, of_weights=True), wanted, atol=1e-7)
    assert_allclose(program.jacobian(given, x), wanted[..., :2], atol=1e-7)


def test_a_program_pickles_without_its_addresses():
    program = Program.of(lambda x, w: 3 * x * w, [1, 1], 1)
    program.layout[:4] = 0  # As they are worthless in another process.
    twin = pickle.loads(pickle.dumps(program))
    assert twin(twin.given(np.array([2.0])), np.array([5.0])) == 30


def test_wrong_shapes_never_reach_the_code():
    program = Program.of(lambda x, u, w: x * w + u, [2, 1, 1], 2)
    given, x, u = program.given(np.ones(1)), np.ones((3, 2)), np.ones((3, 1))
    for call in (
        lambda: program(given, x),
        lambda: program(given[[0, 0]], x, u),
        lambda: program(program.given(np.ones(500)), x, u),
        lambda: program.jacobian(given, x, x),
        lambda: program.jacobian(program.given(), x, u),
        lambda: program.scan(given, x, np.ones((2, 5, 1))),
    ):
        with pytest.raises(ValueError, match="Expected"):
            call()
