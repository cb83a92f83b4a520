"""A plant, a controller or a task that differs from one row of a batch to the next."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from closedloop_envs.system import Controller
from closedloop_envs.task import Task


def row_by_row(functions: Iterable[Callable[..., Any]], *arrays: np.ndarray) -> Any:
    """Call function i on row i of the arrays, as a batch of one, and join the results, or each of several results."""
    results = [function(*(array[i : i + 1] for array in arrays)) for i, function in enumerate(functions)]
    if isinstance(results[0], tuple):
        return tuple(map(np.concatenate, zip(*results, strict=True)))
    return np.concatenate(results)


class OfParameters:
    """Calls function(parameters, *arrays) on a batch in which each row has its own parameters.

    The parameters are given as a (batch, n) array.

    `function` takes them as a dict. It gets (batch, 1) columns if a trial on these `probes`, which are the arguments
    of one call, shows that they give the same result as floats. Otherwise it gets floats, one row at a time.
    """

    def __init__(self, function: Callable[..., Any], names: Sequence[str], *probes: np.ndarray) -> None:
        self._function, self._names = function, names
        with np.errstate(all="ignore"):
            expected = self._on_floats(*probes)
            try:
                found = self._on_columns(*probes)
                agrees = found.shape == expected.shape and np.allclose(found, expected, 1e-9, 0, equal_nan=True)
            except Exception:  # Whatever the function raises on columns, it has just run on floats.
                agrees = False
        self.takes_columns = bool(agrees and np.isfinite(expected).any())

    def __call__(self, parameters: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
        is_one_row = type(parameters) is np.ndarray and len(parameters) == 1  # Floats are then faster, unless traced.
        return (self._on_columns if self.takes_columns and not is_one_row else self._on_floats)(parameters, *arrays)

    def _on_columns(self, parameters: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
        return self._function({name: parameters[:, i : i + 1] for i, name in enumerate(self._names)}, *arrays)

    def _on_floats(self, parameters: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
        def one(values: np.ndarray, *rows: np.ndarray) -> np.ndarray:
            return self._function(dict(zip(self._names, values[0].tolist(), strict=True)), *rows)

        return row_by_row([one] * len(parameters), parameters, *arrays)


class RowControllers:
    """A `Controller` that runs controller i in row i."""

    def __init__(self, controllers: Iterable[Controller]) -> None:
        self._controllers = controllers

    def init(self, y0: np.ndarray, setpoint0: np.ndarray, u0: np.ndarray | None = None) -> np.ndarray:
        signals = (y0, setpoint0) if u0 is None else (y0, setpoint0, u0)
        return row_by_row((controller.init for controller in self._controllers), *signals)

    def step(self, xc: np.ndarray, y: np.ndarray, setpoint: np.ndarray, r: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return row_by_row((controller.step for controller in self._controllers), xc, y, setpoint, r)


class RowTasks:
    """The start and the reward of a batch whose row i has task i."""

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._tasks = tasks

    def start(self, rng: np.random.Generator, batch: int) -> np.ndarray:
        """Draw the first output of each row."""
        return np.concatenate([task.start(rng, 1) for task in self._tasks])

    @property
    def start_input(self) -> np.ndarray | None:
        """The (batch, nu) inputs with which the controllers have held the plants, or None if no task has one."""
        if all(task.start_input is None for task in self._tasks):
            return None
        return np.array(
            [np.full(task.nu, 0.0 if task.start_input is None else task.start_input) for task in self._tasks]
        )

    def reward(self, y: np.ndarray, u: np.ndarray, setpoint: np.ndarray) -> np.ndarray:
        """Score each row by its own task."""
        return row_by_row((task.reward for task in self._tasks), y, u, setpoint)


def row_setpoints(
    tasks: Task | np.ndarray, rng: np.random.Generator, k: Any, previous: np.ndarray, due: Any
) -> tuple[np.ndarray, Any]:
    """Return the setpoints of rows that are at their own steps k, or have their own tasks, and the next `due`.

    A row's task is not asked before the step `due`. Setpoints that have a method `next_change` put that step off.
    """
    batch = len(previous)
    steps = k + np.zeros(batch, dtype=int)
    asked = np.flatnonzero(steps >= due)
    if not asked.size:
        return previous, due
    groups: Iterable[tuple[Task, Any, Any]]
    if isinstance(tasks, Task):
        groups = ((tasks, step, asked[steps[asked] == step]) for step in np.unique(steps[asked]).tolist())
    else:
        groups = zip(tasks[asked], steps[asked].tolist(), (slice(i, i + 1) for i in asked.tolist()), strict=True)
    setpoint, due = previous.copy(), due + np.zeros(batch)
    for task, step, rows in groups:
        setpoint[rows] = task.setpoints(rng, step, previous[rows])
        due[rows] = task.setpoints.next_change(step) if hasattr(task.setpoints, "next_change") else step + 1
    return setpoint, due
