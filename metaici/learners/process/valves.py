"""The moves that give a path a valve that sticks or has play, or take it away.

A jump that comes a row late spoils the fit, so the cost is rough in the valve's figures, and they are found by trial.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from metaici.learners.process.fitting import ProcessFit, best_of
from metaici.learners.process.loads.drift import Drift
from metaici.learners.process.loads.start import Start
from metaici.learners.process.paths import Path, stems
from metaici.operators.process.actuator import Valve

# A band is at least this many standard deviations of the noise in u. A narrower one would only filter that noise.
DITHER = 4.0
# The grid has this many bands, and each has these pairs of the slip's share of the band and of `slides`.
BANDS, FORMS = 14, ((0.0, 0), (0.4, 1), (1.0, 1), (0.5, 0), (1.0, 0))
# The best valve is then varied at random by these shares of its band in turn, this many times each.
SPREADS, DRAWS = (0.15, 0.06, 0.02, 0.007), 48


def with_other_valve(fit: ProcessFit) -> Iterator[ProcessFit]:
    """Yield the refined fit without the main path's valve, if it has one, and then with the best valve."""
    if (path := fit.paths[0]).input >= fit.record.table.driven:
        return
    if path.valve is not None:
        yield fit.exchanged(path, replace(path, valve=None)).refined(rival=fit.score)
    u = fit.record.inputs[path.input]
    noise = np.median(np.abs(np.diff(u, 2))) / (0.6745 * 6**0.5)
    narrowest, widest = max(0.01 * np.ptp(u), DITHER * noise), 0.6 * np.ptp(u)
    if not narrowest < widest:
        return
    bands = np.geomspace(narrowest, widest, BANDS)
    grid = np.array([(band, share * band, slides) for band in bands for share, slides in FORMS])
    # A hunting loop passes for a periodic load, and the stem's jumps for steps of load, so it is tried without those.
    plain = fit.with_parts([*fit.paths, *(part for part in fit.disturbances if isinstance(part, Start | Drift))])
    bases = [fit] if plain.parts == fit.parts else [fit, plain.refined(3)]
    trial, rng = best_of(_with_best(base, grid).refined(3) for base in bases), np.random.default_rng(0)
    if trial.cost > bases[-1].cost:
        return
    for spread in SPREADS:
        band, slip, slides = best = np.array(trial.paths[0].valve)
        # The cost has a narrow valley along which band - slip / 2 stays the same.
        near = np.array([band, slip]) + spread * band * rng.normal(size=(DRAWS, 2)) @ [[1, 2], [0.5, 0]]
        near[:, 0] = near[:, 0].clip(narrowest, widest)
        near = np.column_stack([near[:, 0], near[:, 1].clip(0, near[:, 0]), (rng.random(DRAWS) < 0.2) != slides])
        trial = _with_best(trial, np.vstack([best, near])).refined(3)
    play = _with_best(trial, np.outer(np.geomspace(narrowest, widest, 2 * BANDS), [1, 0, 0]))
    yield best_of([trial, play.refined(3)]).refined()


def _with_best(fit: ProcessFit, valves: np.ndarray) -> ProcessFit:
    """Return the fit with the best of these rows of (band, slip, slides) on its main path, by linear regression."""
    path: Path = fit.paths[0]
    columns = path.responses(fit.record, fit.was_off, stems(fit.record, path.input, valves))
    savings = fit.savings(columns.reshape(len(valves), path.degree, -1), fit.columns_of(path))
    return fit.exchanged(path, replace(path, valve=Valve(*valves[savings.argmax()].tolist())))
