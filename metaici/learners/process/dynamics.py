"""The moves that give a path another shape or a static curve, and that add or remove the path of an input."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from metaici.learners.process.fitting import ProcessFit
from metaici.learners.process.paths import LONGEST_DEAD_TIME, Path
from metaici.learners.process.record import Record
from metaici.operators.process.shapes import SHAPES, SHORTEST_LAG

HIGHEST_DEGREE = 3
# The shares of the present dead time with which another shape is tried. What is left of it goes into the lags.
DEAD_TIME_SHARES = (0.1, 0.45, 0.7, 0.9, 1.0, 1.25)


def best_path(fit: ProcessFit, old: Path | None, candidates: list[Path]) -> ProcessFit:
    """Return the fit with the candidate that explains most in the place of `old`, ranked by linear regression."""
    columns = np.array([path.responses(fit.record, fit.was_off) for path in candidates])
    savings = fit.savings(columns, slice(0) if old is None else fit.columns_of(old))
    return fit.exchanged(old, candidates[savings.argmax()])


def lag_grid(record: Record, channel: int, times: Iterable[float]) -> list[Path]:
    """Return first-order lags with these time constants, in rows, each under dead times from none to the longest."""
    delays = np.append(
        record.least_delay,
        np.geomspace(1.5 * record.size, max(LONGEST_DEAD_TIME * record.duration / 2, 2 * record.size), 11),
    )
    return [Path(channel, "lag", float(delay), 1 / max(time, SHORTEST_LAG)) for time in times for delay in delays]


def starts_in(shape: str, path: Path, record: Record) -> list[Path]:
    """Return paths of another shape that respond about as fast as this one."""
    parameters, n, found = SHAPES[shape].parameters, SHAPES[shape].equal_lags, []
    total = 1 / (path.rate + 3 / record.duration) if path.rate < 3 / record.duration else 1 / path.rate
    for share in DEAD_TIME_SHARES:
        delay = share * path.delay
        if len(parameters) == (not SHAPES[shape].integrates) and n == 1:  # It has one lag only, so the rest is late.
            delay = share * path.response_time
        delay = max(delay, record.least_delay)
        freed = max(path.response_time - delay, 0.1 * path.response_time, SHORTEST_LAG)
        lags = max(total + path.delay - delay, n * SHORTEST_LAG)
        new = Path(path.input, shape, delay, ("rate" in parameters) / lags, degree=path.degree, valve=path.valve)
        new = replace(new, first_gap=path.first_gap)
        if "second" not in parameters:
            found.append(new)
            continue
        for second in (freed, lags / 4, 1.5 * lags) if "rate" in parameters else (freed, 3 * freed):
            second = max(second / (1 + ("third" in parameters)), SHORTEST_LAG)
            bent = replace(new, second=second, third=max(freed / 2, SHORTEST_LAG))
            found += [replace(bent, lead=lead * second) for lead in ((-1, 2.5) if "lead" in parameters else (0,))]
    return found + (_with_slow_tail(shape, path, total) if {"rate", "lead"} <= set(parameters) else [])


def _with_slow_tail(shape: str, path: Path, lag: float) -> list[Path]:
    """Return paths that respond as this one at first, and then creep on, as a heater does while its housing warms.

    The present lag becomes the second one, and a zero nearly cancels a far slower first lag.
    """
    delay = path.delay + (0.0 if "third" in SHAPES[shape].parameters else path.values.get("second", 0.0))
    start = replace(path, shape=shape, delay=delay, third=path.values.get("second", SHORTEST_LAG))
    return [
        start.at(rate=1 / (slower + 1) / lag, second=lag * slower / (slower + 1), lead=lag * slower / creep)
        for slower, creep in ((4, 1.5), (6, 3), (20, 4))
    ]


def reshaped(fit: ProcessFit, path: Path, shapes: Iterable[str]) -> Iterator[ProcessFit]:
    """Yield the fit with this path at its best start in each of these shapes."""
    for shape in shapes:
        if can_rest(fit.exchanged(path, replace(path, shape=shape))):
            yield best_path(fit, path, starts_in(shape, path, fit.record))


def can_rest(fit: ProcessFit) -> bool:
    """Return whether the load can balance every path that integrates. It acts on the main path, so that must be one."""
    main, *others = (SHAPES[path.shape].integrates for path in fit.paths)
    return main or not any(others)


def with_path(fit: ProcessFit, channel: int) -> ProcessFit:
    """Return the fit with the best first-order path from this input, in the place of any that it has."""
    old = next((path for path in fit.paths if path.input == channel), None)
    typical = min(1 / (fit.paths[0].rate + 1e-9), fit.record.duration / 10)
    return best_path(fit, old, lag_grid(fit.record, channel, typical * np.array([0.1, 0.4, 1.0, 3.0])))


def with_other_curve(fit: ProcessFit) -> Iterator[ProcessFit]:
    """Yield the fit with another degree of each driven input's static curve, where the curve stays monotonic."""
    for path in fit.paths:
        for degree in range(1, HIGHEST_DEGREE + 1) if path.input < fit.record.table.driven else ():
            if degree != path.degree and is_monotonic(trial := fit.exchanged(path, replace(path, degree=degree))):
                yield trial


def is_monotonic(fit: ProcessFit) -> bool:
    """Return whether every static curve keeps the sign of its slope over the range of the data."""
    for path in (path for path in fit.paths if path.degree > 1):
        low, high = fit.record.units["v_range"][:, path.input]
        z = np.linspace(low, high, 21)
        slope = np.polynomial.Polynomial([0, *fit.coefficients[fit.columns_of(path)]]).deriv()(z)
        if slope.min() * slope.max() <= 0:
            return False
    return True
