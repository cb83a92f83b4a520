"""The moves that give a path a valve that sticks or has play, or take it away.

A jump that comes a row late spoils the fit, so the cost is rough in the valve's figures, and they are found by trial.
A candidate is a row of (band, slip, slides, first_gap), as `paths.stems` takes it.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from metaici.learners.process.fitting import ProcessFit, best_of
from metaici.learners.process.loads.colour import Colour
from metaici.learners.process.loads.drift import Drift
from metaici.learners.process.loads.start import Start
from metaici.learners.process.parts import LOAD
from metaici.learners.process.paths import Path, stems
from metaici.operators.process.actuator import Valve

# A band is at least this many standard deviations of the noise in u. A narrower one would only filter that noise.
DITHER = 4.0
# Where u is an opening, and so never negative, a band is at most this share of its largest value. A wider one would
# only imitate a nonlinear plant, such as a heater that warms faster than it cools.
LARGEST_BAND = 0.2
# The grid has this many bands. Each has these pairs of the slip's share of the band and of `slides`.
BANDS, FORMS = 12, ((0.0, 0), (0.5, 1), (0.5, 0), (1.0, 0))
# A band is wide from this share of the widest. It takes long to cross, so the stem's place in it at the start matters.
WIDE, FIRST_GAPS = 0.1, (-0.8, 0.8)
# Fresh plants have these lags and dead times, in blocks.
LAGS, DEAD_TIMES = (1.5, 6.0, 25.0), (0.0, 2.0, 6.0)
# A wide valve from the grid is given up if it raises the cost by the first of these numbers of parameters' price. A
# trial that lacks some of the fit's parts gets a search of its own if it raises the score by less than the second.
HOPELESS, WORTH_A_SEARCH = 6, 40
# Any other is varied at random by these shares of its band in turn, this many times each.
SPREADS, DRAWS = (0.2, 0.08, 0.03, 0.01), 48
# Once a valve has proved itself, this many are drawn along its valley.
VALLEY_DRAWS = 600

Search = Callable[[ProcessFit], ProcessFit]


def without_valve(fit: ProcessFit, searched: Search) -> Iterator[ProcessFit]:
    """Yield the fit without the main path's valve, if it has one. `searched` gives a trial the search's other moves."""
    if (path := fit.paths[0]).valve is not None:
        free = fit.exchanged(path, replace(path, valve=None, first_gap=0.0)).refined()
        yield searched(free) if free.score < fit.score + WORTH_A_SEARCH * fit.price else free


def with_best_valve(fit: ProcessFit, searched: Search, may_reshape: bool = True) -> Iterator[ProcessFit]:
    """Yield the refined fit with the best valve on its main path.

    searched: returns a trial with its best disturbances.
    may_reshape: whether the main path may also get another shape.
    """
    if fit.paths[0].input >= fit.record.table.driven:
        return
    narrowest, widest = _band_limits(fit)
    if not narrowest < widest:
        return
    bands = np.geomspace(narrowest, widest, BANDS)
    wide_bands = bands[bands > WIDE * widest]
    pairs = [*product(bands, [0.0]), *product(wide_bands, FIRST_GAPS)]
    grid = np.array([(band, share * band, slides, gap * band) for band, gap in pairs for share, slides in FORMS])

    trials = [_with_best(fit, grid).refined(3), *_afresh(fit, grid[grid[:, 0] >= wide_bands[0]], may_reshape)]
    found = []
    for trial in trials:
        is_wide = _candidate(trial)[0] >= wide_bands[0]
        if is_wide and len(trial.parts) < len(fit.parts) and trial.score < fit.score + WORTH_A_SEARCH * fit.price:
            found.append(_polished(searched(_polished(trial, SPREADS[:2])), SPREADS))
        # The narrowest valve changes next to nothing, so a narrow one has to help at once.
        elif trial.cost < fit.cost + is_wide * HOPELESS * fit.price:
            found.append(_polished(trial, SPREADS))
    if found and (best := best_of(found)).score < fit.score + fit.price:
        yield from filter(_is_plausible, [best_of([best, _polished(_along_valley(best), SPREADS[2:])]).refined()])


def _band_limits(fit: ProcessFit) -> tuple[float, float]:
    """Return the narrowest and the widest band that the main input could reveal."""
    u = fit.record.inputs[fit.paths[0].input]
    noise = np.median(np.abs(np.diff(u, 2))) / (0.6745 * 6**0.5)
    return max(0.01 * np.ptp(u), DITHER * noise), 0.9 * np.ptp(u)


def _is_plausible(fit: ProcessFit) -> bool:
    """Return whether a real valve could have so wide a band."""
    channel, units = fit.paths[0].input, fit.record.units
    opening = fit.record.inputs[channel] + units["v_offset"][channel] / units["v_scale"][channel]
    return bool(opening.min() < -1e-9 or _candidate(fit)[0] < LARGEST_BAND * opening.max())


def _afresh(fit: ProcessFit, valves: np.ndarray, may_reshape: bool) -> Iterator[ProcessFit]:
    """Yield the fit with the best of these valves under a shorter dead time, under plain loads, and on a fresh plant.

    A fit that lacks the valve has made up for it. It takes a hunting loop for a periodic load, the stem's jumps for
    steps of load, and the time to cross the band for dead time.
    """
    record, path = fit.record, fit.paths[0]
    delays = (record.least_delay + record.size * np.array(DEAD_TIMES)).tolist()
    if path.delay > 2 * delays[-1]:
        yield _with_best(fit, valves, [replace(path, delay=delay) for delay in delays]).refined(3)
    plain = fit.with_parts(
        [*fit.paths, *(each for each in fit.disturbances if isinstance(each, Start | Drift | Colour))]
    )
    if plain.parts != fit.parts:
        yield _with_best(plain.refined(3), valves).refined(3)
    if not may_reshape:
        return
    trials, colour = [], [part for part in fit.disturbances if isinstance(part, Colour)]
    extremes = valves[(valves[:, 1] == 0) | (valves[:, 1] == valves[:, 0])]  # No slip, or a whole one.
    for lag in LAGS:
        paths = [Path(path.input, "lag", delay, 1 / (lag * record.size)) for delay in delays]
        drift = Drift(LOAD, 2 * np.log(0.2 * (0.2 + 1 / lag)))  # The filter follows it in about 5 blocks.
        start = replace(fit, was_off=False).with_parts([paths[0], *fit.paths[1:], Start(False), drift, *colour])
        trials.append(_with_best(start, extremes, paths).refined(1))
    yield best_of(trials).refined(3)


def _polished(fit: ProcessFit, spreads: tuple[float, ...]) -> ProcessFit:
    """Return the fit after a random search about its valve, or with plain backlash if that does as well."""
    rng = np.random.default_rng(0)
    for spread in spreads:
        band, slip, slides, gap = present = _candidate(fit)
        # The cost has a narrow valley along which band - slip / 2 stays the same.
        along, across, shift = spread * band * rng.normal(size=(3, DRAWS))
        near = band + along + across / 2, slip + 2 * along, (rng.random(DRAWS) < 0.2) != slides, gap + 3 * shift
        fit = _with_best(fit, np.vstack([present, _feasible(fit, *near)])).refined(3)
    band, slip, _, gap = _candidate(fit)
    plays = np.outer((band - slip / 2) * np.geomspace(0.6, 1.4, 16), [1, 0, 0, gap / band])
    return best_of([fit, _with_best(fit, _feasible(fit, *plays.T)).refined(3)])


def _along_valley(fit: ProcessFit) -> ProcessFit:
    """Return the fit with the best of many valves that slip, each with about the present band - slip / 2.

    Backlash is a fair likeness of them all, and the true one only stands out within about 2% of its figures.
    """
    (band, slip, _, gap), rng = _candidate(fit), np.random.default_rng(0)
    middles = (band - slip / 2) * np.exp(0.15 * rng.normal(size=VALLEY_DRAWS))
    slips = 2 * middles * rng.uniform(0.1, 1.6, VALLEY_DRAWS).clip(max=1)
    gaps = gap * rng.integers(2, size=VALLEY_DRAWS)
    return _with_best(fit, _feasible(fit, middles + slips / 2, slips, rng.random(VALLEY_DRAWS) < 0.2, gaps)).refined(3)


def _candidate(fit: ProcessFit) -> np.ndarray:
    """Return the main path's valve as a candidate."""
    return np.append(np.array(fit.paths[0].valve), fit.paths[0].first_gap)


def _feasible(fit: ProcessFit, band: np.ndarray, slip: np.ndarray, slides: np.ndarray, gap: np.ndarray) -> np.ndarray:
    """Return these figures as candidates, with the band in its limits, and the slip and the gap within the band."""
    band = band.clip(*_band_limits(fit))
    return np.column_stack([band, slip.clip(0, band), slides, gap.clip(-0.99 * band, 0.99 * band)])


def _with_best(fit: ProcessFit, valves: np.ndarray, paths: list[Path] | None = None) -> ProcessFit:
    """Return the fit with the best of these candidates, on its main path or the best of `paths`, by regression."""
    old, paths = fit.paths[0], paths or [fit.paths[0]]
    positions = stems(fit.record, old.input, valves)
    columns = np.concatenate([path.responses(fit.record, fit.was_off, positions) for path in paths])
    savings = fit.savings(columns.reshape(len(paths) * len(valves), old.degree, -1), fit.columns_of(old))
    path, valve = divmod(int(savings.argmax()), len(valves))
    *figures, gap = valves[valve].tolist()
    return fit.exchanged(old, replace(paths[path], valve=Valve(*figures), first_gap=gap))
