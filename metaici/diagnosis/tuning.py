"""Whether a loop's tuning is aggressive or sluggish: from routine data alone, or on a model."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from metaici._util.wording import plain
from metaici.diagnosis.findings import Finding
from metaici.diagnosis.indices import SATURATED
from metaici.diagnosis.signals import LoopSignals, Stretch
from metaici.diagnosis.spectrum import plausible_plants
from metaici.tuning.proposal import Proposal

# The Ms that 90% of the possible plants must exceed for aggressive tuning: on a model, and on the coarser grid.
AGGRESSIVE_ON_MODEL, AGGRESSIVE_ON_GRID = 2.0, 2.2
# Tuning is sluggish if good gains would divide the error by this: that after a step of load on a model, or the logged
# rms error on the grid's median plant.
SLUGGISH_ON_MODEL, SLUGGISH_ON_GRID = 3.0, 1.5
# The spectrum is taken of this many rows at least, and at most.
FEWEST_ROWS, MOST_ROWS = 200, 20_000
# A linear law must explain this share of the variance of u's moves.
LEAST_EXPLAINED = 0.7
# Above this misfit of the spectrum, no plant of the grid is like the true one.
LARGEST_MISFIT = 4.0
# A swing is slow if a faster controller would divide it by this. The loop's own ringing is not.
SLOW_SWING = 1.5
AMBIGUOUS_SWING = (
    "the slow swing may come from too much integral action, or from upstream. Put the loop in manual for a few "
    "periods: a swing from upstream goes on"
)


class TuningVerdict(NamedTuple):
    """A finding or None, the likeliest dead time in seconds, and why the tuning could not be judged if it was not."""

    finding: Finding | None = None
    dead_time: float = np.nan
    obstacle: str = ""


def tuning_from_routine_data(loop: LoopSignals, oscillates: bool) -> TuningVerdict:
    """Judge the tuning of a single loop from the spectrum of its longest stretch in automatic."""
    stretch = max(loop.stretches, key=lambda each: len(each.y), default=None)
    if stretch is None or len(stretch.y) < FEWEST_ROWS:
        return TuningVerdict(obstacle=f"the log has no {FEWEST_ROWS} rows on end in automatic")
    stretch = stretch.rows(slice(-MOST_ROWS, None))
    if (law := integrating_law(stretch)) is None:
        return TuningVerdict(obstacle=f"{loop.u_name} does not follow the error by a linear law with integral action")
    found = plausible_plants(stretch, law)
    if not found.misfit < LARGEST_MISFIT:
        return TuningVerdict(obstacle="the plant does not behave like lags with a dead time")
    verdict = TuningVerdict(dead_time=found.quantile(found.plants.dead_time, 0.5) * loop.stretch_dt)
    peaks, ratios = found.sensitivity.max(axis=1), found.error_over_retuned(stretch.error)
    ratio = found.quantile(ratios, 0.5)
    if found.quantile(peaks, 0.1) > AGGRESSIVE_ON_GRID:
        if ratio > SLOW_SWING:
            return verdict._replace(obstacle=AMBIGUOUS_SWING)
        return verdict._replace(finding=_aggressive(found.quantile(peaks, 0.5)))
    # Higher gains would not remove the error at a limit. They would shrink a swing from upstream, but not cure it.
    if ratio > SLUGGISH_ON_GRID and not oscillates and loop.at_limit.mean() <= SATURATED:
        sentence = f"The tuning is sluggish: higher gains would probably remove {1 - 1 / ratio:.0%} of the error."
        return verdict._replace(finding=Finding("sluggish", ratio, sentence))
    return verdict


def integrating_law(stretch: Stretch, taps: int = 4) -> np.ndarray | None:
    """Return b of the law u[k] - u[k - 1] = sum_i b[i] e[k - i], or None if no such law with an integral moves u.

    A PID has this form, and so has one whose u is logged a row late. Moves of the setpoint and a constant are further
    regressors, which allow for a setpoint weight and for a setpoint that is not logged.
    """
    u, moves = stretch.u, np.diff(stretch.feedback)[taps - 2 :]
    errors = sliding_window_view(stretch.error, taps)[:, ::-1]
    kicks = sliding_window_view(np.diff(stretch.setpoint), 2)[taps - 3 :]
    inside = (u > u.min()) & (u < u.max())
    free = (inside[:-1] & inside[1:])[taps - 2 :]
    regressors, moves = np.column_stack([errors, kicks, np.ones(len(moves))])[free], moves[free]
    if np.count_nonzero(moves) < 10 * taps:
        return None
    coefficients = np.linalg.lstsq(regressors, moves)[0]
    law, residual = coefficients[:taps], moves - regressors @ coefficients
    integral_moves = abs(law.sum()) * errors[free, 0].std()
    integrates = integral_moves > 3 * residual.std() / np.sqrt(len(moves)) and abs(law.sum()) > 1e-4 * abs(law).max()
    return law if integrates and residual.var() < (1 - LEAST_EXPLAINED) * moves.var() else None


def tuning_on_model(proposal: Proposal, oscillates: bool) -> TuningVerdict:
    """Judge the present gains of a proposal on its model."""
    present, proposed = (proposal.performance.get(name) for name in ("present", "proposed"))
    model = proposal.tuner.scenarios.model
    if present is None or proposed is None or not model.has_posterior or (np.isinf(present.ms) and not oscillates):
        return TuningVerdict(obstacle="the log does not settle a model")
    verdict = TuningVerdict(dead_time=proposal.process.dead_time + model.dt if proposal.process else np.nan)
    peaks = proposal.tuner.uncertainty.loops(proposal.present)[0].peak
    if min(present.ms, np.quantile(peaks, 0.1, method="lower")) > AGGRESSIVE_ON_MODEL:
        return verdict._replace(finding=_aggressive(present.ms))
    if (ratio := present.load_error / proposed.load_error) > SLUGGISH_ON_MODEL:
        sentence = f"The tuning is sluggish: a load leaves {plain(ratio, 2)} times the error that safe gains would."
        return verdict._replace(finding=Finding("sluggish", ratio, sentence))
    return verdict


def _aggressive(ms: float) -> Finding:
    """Return the finding for a loop with this peak of the sensitivity."""
    effect = f"amplifies some disturbances {plain(ms, 2)} times, where 1.2 to 2 is usual"
    return Finding(
        "aggressive", ms, f"The tuning is aggressive: the loop {effect if ms < 20 else 'is unstable, or nearly'}."
    )
