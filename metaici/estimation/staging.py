"""Starting a fit from given weights, and the window lengths that a fit to the simulation error goes through.

Short windows make the cost nearly quadratic, even around an unstable plant. Long ones remove the bias that free
initial states bring when the noise is coloured. So a fit from scratch starts short and ends on whole episodes.
A predictor forgets its initial state by itself, and so needs no stages.
"""

from dataclasses import replace

import numpy as np

from metaici._util.errors import ADVICE, FitError
from metaici._util.progress import SILENT, Progress
from metaici.estimation.fit import Fit, P
from metaici.estimation.prediction import PredictionError
from metaici.estimation.priors import Single
from metaici.estimation.residuals import rough_weighting
from metaici.estimation.shooting import MultipleShooting
from metaici.estimation.windows import LONGEST_WINDOW, Table
from metaici.operators.weights import Weights

# The first guess of a predictor's slowest pole is one of these.
POLES = (0.25, 0.6, 0.85, 0.95, 0.985)


def window_lengths(weights: Weights, table: Table, longest: int | None = None, growth: float = 4) -> list[int]:
    """Return lengths that grow about `growth`-fold up to `longest`, which by default is the longest episode.

    A loop operator has no free initial state, so it takes whole episodes.
    """
    delay, longest = int(weights.operator.dead_times(table.u.shape[1]).max()), int(longest or table.steps.max())
    if table.as_loop:
        return [longest]
    states = weights.operator.first_states(weights.core, table.y[:1]).shape[1]
    settling = min(round(1 / float(weights.constants.get("h", 0.1))), 25)
    first = max(4 * -(-states // table.y.shape[1]), settling) + 2 * delay
    if longest <= 1.5 * first:
        return [longest]
    last = min(longest, LONGEST_WINDOW + 2 * delay)
    count = max(1, round(np.log(last / first) / np.log(growth)))
    return [round(length) for length in np.geomspace(first, last, count + 1)]


def start_simulation(weights: Weights, table: Table) -> Fit[Single]:
    """Start a fit to the simulation error from these weights, on the shortest windows."""
    problem = MultipleShooting.of(weights, table, window_lengths(weights, table)[0])
    return Fit(weights, Single.at(weights), [problem]).with_best_starts()


def best_predictor(weights: Weights, table: Table, has_loads: bool = True) -> PredictionError:
    """Return the prediction-error problem of these weights, under the best of the first guesses `POLES`."""
    weighting = rough_weighting(table.variation)
    problems = [PredictionError.start(weights, table, (pole, has_loads)) for pole in POLES]
    return min((p.with_best_starts(weights, weighting, 1) for p in problems), key=lambda p: p.cost(weights, weighting))


def train(fit: Fit[P], iterations: int, progress: Progress = SILENT) -> Fit[P]:
    """Minimise one plant's fit from a rough start, through any stages that its criterion needs."""
    if fit.is_predictor:
        return fit.minimise(iterations, 3e-4, progress)
    return fit.minimise_in_stages(window_lengths(fit.result, fit.table), iterations, progress)


def follow(weights: Weights, table: Table, noise: np.ndarray | None = None) -> Fit[Single]:
    """Run fixed weights over whole episodes, through their noise model if any, and fit only the initial states.

    noise: the variance of each channel's error on similar data. If whole episodes reach it, the stages are skipped.
    """
    point = Single.at(weights)
    if weights.noise_model is not None:
        return Fit(weights, point, [PredictionError.start(weights, table, weights.noise_model)]).with_best_starts()
    lengths = window_lengths(weights, table)
    if noise is not None and len(lengths) > 1:
        fit = Fit(weights, point, [MultipleShooting.of(weights, table, lengths[-1])]).with_best_starts(iterations=4)
        if fit.residuals.excess(noise) < 1.1:
            return fit
    fit = start_simulation(weights, table)
    for length in lengths[1:]:
        fit = fit.recut(length).with_best_starts(None if fit.diverged else fit.residuals.weighting)
    return fit


def simulation_of(predictor: Fit) -> Fit[Single]:
    """Return the plant of a prediction-error fit, unchanged, on the simulation error."""
    return follow(predictor.result.with_noise_model(None), predictor.table, predictor.residuals.variance)


def restart(fit: Fit[P]) -> Fit[P]:
    """Go through the stages again in smaller steps. This is for a fit to an excerpt that diverges on all the data."""
    if fit.is_predictor:
        return replace(fit, problems=fit.each(lambda p, w: best_predictor(p.result(w), p.table)), damping=1e-4)
    longest = max(fit.ranks.gather([problem.table.steps.max() for problem in fit.problems]))
    lengths = window_lengths(fit.form, fit.table, longest, 2)
    fresh = fit.each(lambda p, weights: MultipleShooting.of(p.result(weights), p.table, lengths[0]))
    return replace(fit, problems=fresh, damping=1e-4).with_best_starts().minimise_in_stages(lengths, 15)


def require_convergence(fit: Fit) -> None:
    """Raise `FitError` if the fit has diverged."""
    if fit.diverged:
        raise FitError(f"The model diverged on the data that it was being fitted to. {ADVICE}")
