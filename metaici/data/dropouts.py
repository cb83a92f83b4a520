"""Failed reads: cells that hold 0, -273.15, 3276.7 or some other value that the signal never had.

No value is suspect by itself. A read failed if the signal leaves its course and comes back in single steps that are
far larger than any other that it takes, and no input made it do so.
"""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import median_filter

from metaici._util.notes import PassingNote
from metaici.data.arrays import hold_gaps
from metaici.data.episode import Episode
from metaici.data.replay import anchored_replay

# A step counts as a jump above this many times the upper quartile of all the steps. For white noise, that is 16
# standard deviations.
JUMP = 10
# A failed read jumps this many times as far as the signal does anywhere else.
FASTER = 2
# The longest run of failed reads, unless they hold one value far from all the others.
LONGEST_RUN = 25
# An effect is looked for up to this many rows after its cause.
LONGEST_LAG = 50


def drop_failed_reads(task: list[Episode]) -> tuple[list[Episode], list[str]]:
    """Return the episodes of one plant with their failed reads removed, and a note for each signal that had some.

    A failed y becomes a missing sample. The logged u of that row stays, since the controller may have acted on the
    bad value; a u that was not logged is computed anew, as if it had not. A failed u is filled from the law or held,
    and a failed setpoint or disturbance is held. Episodes without any are returned as they are.
    """
    cleaned, notes = list(task), list[str]()
    starts = np.cumsum([0, *(len(episode.y) for episode in task)])
    nu = task[0].nu - task[0].disturbances

    def column(arrays: list[np.ndarray]) -> np.ndarray:
        """Concatenate one signal of all the episodes, repeating a last row where y has one row more."""
        rows = np.concatenate(arrays)
        ends = np.cumsum([len(array) for array in arrays])[np.diff(starts) > [len(array) for array in arrays]]
        return np.insert(rows, ends, rows[ends - 1], axis=0)

    def drop(name: str, values: np.ndarray, failed: np.ndarray, remedy: str) -> None:
        failed = failed & ~np.repeat(np.minimum.reduceat(failed | np.isnan(values), starts[:-1]), np.diff(starts), 0)
        for i in np.unique(np.searchsorted(starts, np.nonzero(failed)[0], side="right") - 1):
            rows = slice(starts[i], starts[i] + (len(task[i].y) if name == "y" else len(task[i])))
            cleaned[i] = cleaned[i].with_signals(**{name: np.where(failed[rows], np.nan, values[rows])})
        for channel in np.flatnonzero(failed.any(axis=0)):
            found, names = values[failed[:, channel], channel], task[0].names.get(name)
            label = names[channel] if names else name if values.shape[1] == 1 else f"{name}[:, {channel}]"
            notes.append(
                PassingNote(
                    f"{label} has {len(found)} failed read{'s' * (len(found) > 1)} in {len(values)} rows, such as "
                    f"{np.sort(found)[len(found) // 2]:g}. {'They were' if len(found) > 1 else 'It was'} {remedy}."
                )
            )

    y, inputs, setpoint = (column([getattr(e, name) for e in task]) for name in ("y", "u", "setpoint"))
    r, u, measured = column([e.r for e in task])[:, :nu], inputs[:, :nu], inputs[:, nu:]
    # A computed u reacts to every logged y, and so proves nothing.
    assumed = np.repeat([episode.u_assumed for episode in task], np.diff(starts))[:, None]
    lost = failed_reads(y, np.hstack([r, setpoint, measured]) if assumed.any() else inputs, starts[:-1])
    drop("y", y, lost, "taken as missing")
    # A link that is down writes the same code into every column. 0 is no evidence, as it is many an input's limit.
    alike = ((y[:, None] == u[..., None]) & lost[:, None]).any(axis=2) & (u != 0)
    y, blind = np.where(lost, np.nan, y), np.asarray(lost.any(axis=1))

    failed = np.column_stack([_setpoint_glitches(target, u, blind, starts) for target in setpoint.T]) & ~assumed
    for i in np.unique(np.searchsorted(starts, np.nonzero(failed)[0], side="right") - 1):
        cells = failed[starts[i] : starts[i] + len(task[i])]
        cells &= not _controller_answers(cleaned[i], cells)
        failed[starts[i] + len(task[i]) : starts[i + 1]] &= cells[-1]
    drop("setpoint", setpoint, failed, "replaced by the value before")
    setpoint = hold_gaps(np.where(failed, np.nan, setpoint))
    if measured.size:
        failed = np.column_stack([_without_effect(signal, y, starts, measured[:, :0]) for signal in measured.T])
        drop("disturbance", measured, failed, "replaced by the value before")

    if not nu:
        return cleaned, notes
    # The controller kicks u when the setpoint or r steps, and when it is shown a failed read.
    outside = np.hstack([setpoint, r * np.repeat([not e.r_derived for e in task], np.diff(starts))[:, None]])
    failed = np.column_stack([_without_effect(signal, y, starts, outside) for signal in u.T])
    failed = failed & ~blind[:, None] | alike
    for i in np.unique(np.searchsorted(starts, _jumping_rows(u, starts), side="right") - 1):
        if task[i].controller is not None and task[i].referenced and not task[i].u_assumed:
            failed[starts[i] : starts[i] + len(task[i])] = _input_glitches(cleaned[i], task[i])
    drop("u", u, failed & ~assumed, "filled from the controller's law, or else held")
    return cleaned, notes


def failed_reads(
    y: np.ndarray, inputs: np.ndarray | None = None, starts: Sequence[int] | np.ndarray = (0,)
) -> np.ndarray:
    """Return a mask of the failed reads in a (time, channel) or (time,) measurement. NaN cells are not marked.

    inputs: (time, channel) signals that drive it. A fast plant answers a pulse with a pulse, which is kept.
    starts: the first row of each record, where several are laid end to end.
    """
    columns, bounds = np.reshape(y, (len(y), -1)), np.append(starts, len(y))
    causes = np.zeros((len(y), 0)) if inputs is None else np.reshape(inputs, (len(y), -1))
    failed = np.zeros(columns.shape, dtype=bool)
    for signal, found in zip(columns.T, failed.T, strict=True):
        # A far-off code hides a nearer one, so the search goes on until it finds nothing.
        while (more := _excursions(np.where(found, np.nan, signal), bounds)).any():
            if 3 * (found | more).sum() > len(y) or _responds(np.where(found, np.nan, signal), more, causes, bounds):
                break
            found |= more
    return failed.reshape(np.shape(y))


def _steps(signal: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return the first difference of a signal, with 0 at the start of each record and next to a missing sample."""
    steps = np.nan_to_num(np.diff(signal, prepend=signal[0]))
    steps[bounds[:-1]] = 0
    return steps


def _jumps(steps: np.ndarray, quantised: bool = True) -> np.ndarray:
    """Return a mask of the steps that are far larger than usual. Flicker between quantisation levels does not count."""
    sizes = np.abs(steps)
    quantum = sizes.min(where=sizes > 0, initial=np.inf) if quantised else 0
    return sizes > JUMP * max(np.quantile(sizes, 0.75), quantum)


def _jumping_rows(signals: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.any([_jumps(_steps(signal, bounds)) for signal in signals.T], axis=0))


def _isolated(signal: np.ndarray, widths: float) -> np.ndarray:
    """Return a mask of the cells at the signal's lowest or highest value, if that value is far from all the others.

    Far means more than `widths` times the range of the other values.
    """
    found = np.zeros(len(signal), dtype=bool)
    for extreme in (signal.min(), signal.max()):
        others = signal[signal != extreme]
        if 3 * len(others) > 2 * len(signal) and np.abs(others - extreme).min() > widths * np.ptp(others) > 0:
            found |= signal == extreme
    return found


def _excursions(signal: np.ndarray, bounds: np.ndarray, faster: float = FASTER, quantised: bool = True) -> np.ndarray:
    """Return a mask of the stretches that the signal enters and leaves by jumps `faster` times any other step."""
    found, rows = np.zeros(len(signal), dtype=bool), np.flatnonzero(~np.isnan(signal))
    if len(rows) < 8:
        return found
    values, bounds = signal[rows], np.unique(np.searchsorted(rows, bounds))
    steps = np.append(_steps(values, bounds), [0, 0, 0])
    jumps = np.flatnonzero(_jumps(steps[:-3], quantised))
    if not len(jumps):
        return found
    distance, suspect = _suspects(values, steps, jumps, bounds)
    runs, tails = [], []
    for start, stop in _runs(suspect, bounds):
        # The steps of the way back. A resampled log smears a failed read over one more row, but a plant goes on.
        back = np.sign(steps[stop]) * steps[stop : stop + 3]
        decays = back[1] > back[2] > back[0] / 15 or (not steps[start] and abs(back[1]) > back[0] / 15)
        jump = min(abs(steps[edge]) or np.inf for edge in (start, stop))
        if not decays and 2 * jump > distance[start:stop].mean():
            runs.append((start, stop, jump, 0 < back[1] < back[0] / 3))
            tails += [stop + 1] * int(runs[-1][-1])
    # Where the signal passes near a code, the code is no jump, but its steps are still not the signal's.
    coded = np.isin(values, np.concatenate([[], *(values[start:stop] for start, stop, *_ in runs)]))
    ordinary = np.abs(steps[:-3]) / np.diff(rows, prepend=-1) * ~(coded | np.roll(coded, 1))
    ordinary[tails] = 0
    fastest = ordinary.max()
    for start, stop, jump, tail in runs:
        if jump > faster * fastest and (fastest or not quantised):
            # A code that recurs to the last digit was not resampled.
            smeared = tail and abs(steps[stop + 1]) > 1.5 * fastest and np.sum(values == values[stop - 1]) == 1
            found[rows[start : stop + smeared]] = True
    return found


def _suspects(values: np.ndarray, steps: np.ndarray, jumps: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return each cell's distance from the running median, and a mask of the cells that jumps took far from it."""
    distance = np.zeros(len(values))
    for i in np.unique(np.searchsorted(bounds, jumps, side="right") - 1):
        if len(part := values[bounds[i] : bounds[i + 1]]) > 4:
            course = median_filter(part, min(2 * LONGEST_RUN + 1, len(part)), mode="mirror")
            distance[bounds[i] : bounds[i + 1]] = np.abs(part - course)
    cuts = np.union1d(bounds, jumps)
    first, lengths = cuts[:-1], np.diff(cuts)
    reach = np.maximum(np.abs(steps[first]), np.abs(steps[cuts[1:]]))
    off_course = (np.minimum.reduceat(distance, first) > reach / 2) & (lengths <= LONGEST_RUN)
    isolated = np.minimum.reduceat(_isolated(values, 3), first)
    suspect = (off_course | isolated) & (reach > 0)
    # At the end of a record there is only one jump to go by, as there is at a step.
    suspect &= isolated | (steps[first] != 0) & (steps[cuts[1:]] != 0)
    # Where one value keeps coming back, it alone is taken: many failures in a row would turn the median over.
    level = np.minimum.reduceat(values, first)
    flat = (level == np.maximum.reduceat(values, first)) & (reach > 0)
    codes, counts = np.unique(level[suspect & flat], return_counts=True)
    if counts.max(initial=0) > 1 and 2 * counts.max() > suspect.sum():
        suspect = flat & (isolated | (level == codes[counts.argmax()]))
    return distance, np.repeat(suspect, lengths)


def _runs(cells: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return the start row and the end row (exclusive) of each run of marked cells within a record, as (runs, 2)."""
    cuts = np.union1d(np.flatnonzero(np.diff(cells)) + 1, bounds)
    return np.column_stack([cuts[:-1], cuts[1:]])[cells[cuts[:-1]]]


def _responds(signal: np.ndarray, cells: np.ndarray, causes: np.ndarray, bounds: np.ndarray) -> bool:
    """Return whether the signal's steps are mostly delayed copies of the steps of the `causes`, and so are real."""
    steps, explained = _steps(signal, bounds), 0.0
    for cause in causes.T:
        pushes = _steps(cause, bounds)
        pairs = ((pushes[: len(steps) - lag], steps[lag:]) for lag in range(min(LONGEST_LAG, len(steps))))
        shares = np.array([(a @ b) ** 2 / (a @ a * (steps @ steps) + 1e-300) for a, b in pairs])
        # An input that moves whenever the signal does, and within the same row, may be a controller acting on a code.
        follows = not shares.argmax() and 2 * np.count_nonzero(pushes[steps != 0]) > np.count_nonzero(steps)
        if not follows or 2 * len(np.unique(signal[cells])) > cells.sum() + 1:
            explained += shares.max()
    return explained > 0.6


def _steps_at(signal: np.ndarray, rows: np.ndarray, lags: range, bounds: np.ndarray) -> bool:
    """Return whether the signal takes a large step at most of `rows`, all shifted by one of the `lags`."""
    sizes = np.abs(_steps(signal, bounds))
    large = np.pad(sizes > min(3 * np.sqrt(np.mean(sizes**2)), sizes.max() / 2), 4)
    return any(2 * large[rows + 4 + lag].sum() > len(rows) for lag in lags)


def _setpoint_glitches(setpoint: np.ndarray, u: np.ndarray, blind: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return a mask of the setpoint's excursions to which u does not react, or during which y failed too."""
    cells = _excursions(setpoint, bounds, quantised=False)
    if not cells.any() or blind[cells].all():
        return cells
    runs = _runs(cells, bounds)
    # Only a pulse shows whether u reacts: a first or last value may be the setpoint that the loop had before or after.
    outer = np.isin(runs, bounds).any(axis=1)
    for start, stop in runs[outer]:
        cells[start:stop] = np.isin(setpoint[start], setpoint[runs[~outer, 0]])
    return cells & (not any(_steps_at(column, runs[:, 0], range(3), bounds) for column in u.T))


def _controller_answers(episode: Episode, suspect: np.ndarray) -> bool:
    """Say whether the known controller gives the logged u far better with these cells of the setpoint than without.

    That shows an answer which is too gentle to stand out among the other steps of u.
    """
    if episode.controller is None or episode.r_derived:
        return False
    held = hold_gaps(np.where(suspect, np.nan, episode.setpoint))
    with_cells, without = (
        np.abs(anchored_replay(episode.controller, episode.y, target, episode.r, episode.u).u - episode.u).sum()
        for target in (episode.setpoint, held)
    )
    return bool(2 * with_cells < without)


def _without_effect(signal: np.ndarray, y: np.ndarray, bounds: np.ndarray, causes: np.ndarray) -> np.ndarray:
    """Return a mask of an input's outlying cells, if none of the `causes` explains them and y does not respond.

    Pulses are normal in an input, so only one that is far beyond everything else in it would have to show.
    """
    cells, none = _isolated(signal, 10), np.zeros(len(signal), dtype=bool)
    runs = _runs(cells, bounds)
    # An answer needs room to show.
    rows = runs[bounds[np.searchsorted(bounds, runs[:, 1])] - runs[:, 0] > LONGEST_LAG, 0][:1000]
    if not len(rows) or any(_steps_at(cause, rows, range(-2, 1), bounds) for cause in causes.T):
        return none
    for output in y.T:
        steps = np.pad(_steps(output, bounds), (0, 16))
        for span in (1, 16):  # A slow plant spreads its answer over many rows.
            change = np.convolve(steps, np.ones(span), "valid")
            answer = change[rows[:, None] + np.arange(LONGEST_LAG)].mean(axis=0)
            if np.abs(answer).max() * np.sqrt(len(rows)) > 4.5 * change.std():
                return none
    return cells


def _input_glitches(episode: Episode, raw: Episode) -> np.ndarray:
    """Return a mask of the cells in which u jumps to an error code that the controller's law does not give.

    The law is replayed on the cleaned y of `episode`, and on the y of `raw` as it was logged.
    """
    nu, bounds = episode.nu - episode.disturbances, np.array([0, len(episode)])
    u, failed = episode.u[:, :nu], np.zeros((len(episode), nu), dtype=bool)
    for signal, found in zip(u.T, failed.T, strict=True):
        found |= _excursions(signal, bounds, faster=0) | _isolated(signal, 3)
        # A pulse that someone added to u has a new value each time.
        values, counts = np.unique(signal[found & ~np.roll(found, 1)], return_counts=True)
        found &= np.isin(signal, values[counts > 1]) | _isolated(signal, 3)
    if not failed.any():
        return failed
    unknown = np.where(failed, np.nan, u)
    filled = episode.with_signals(u=unknown).u[:, :nu]
    size = np.abs(u - hold_gaps(unknown))
    failed &= np.abs(u - filled) > size / 2
    blind = np.isnan(episode.y[: len(episode)]).any(axis=1)[:, None]
    if (failed & blind).any():
        seen = raw.with_signals(u=unknown).u[:, :nu]
        failed &= ~blind | (np.abs(u - seen) > size / 2) & ~np.isnan(raw.y[: len(raw)]).any(axis=1)[:, None]
    return failed
