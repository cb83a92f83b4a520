"""Choosing between the two criteria, and so the whole estimator for one plant.

The prediction error is efficient if its model is adequate. The simulation error needs the exact controller and suffers
under slow loads, but stays right if the model class is too poor. So the first is used unless its residuals fail their
tests, and the second then simulates the data better than chance allows: a specification test after Hausman.
"""

from dataclasses import replace
from typing import NamedTuple, TypeVar

from metaici._util.errors import FitError
from metaici._util.progress import Progress
from metaici.estimation.diagnostics import controllers_are_exact, hidden_feedback, residual_tests
from metaici.estimation.levenberg_marquardt import Fit, Point
from metaici.estimation.prediction import PredictionError, can_predict
from metaici.estimation.priors import Single
from metaici.estimation.search import Choice, Search
from metaici.estimation.selection import PLAUSIBLE, advantage, best_of, with_best_decay
from metaici.estimation.staging import best_predictor, follow, start_simulation, train
from metaici.estimation.windows import Table
from metaici.operators.state_space import StateSpace
from metaici.operators.weights import Weights

P = TypeVar("P", bound=Point)

# A residual test fails below this p-value.
LEVEL = 0.01


class Selection(NamedTuple):
    """A plant's model under the criterion that suits its data. Only a `StateSpace` has a search."""

    choice: Choice
    search: Search | None

    def rivals(self) -> list[Fit[Single]]:
        """The chosen fit and, if it is linear, the best of each other order that is plausible."""
        fit, linear = self.choice
        linears = self.search.linears if self.search and fit is linear else []
        others = {other.problems[0].order: other for other in linears if advantage(other, fit) > -PLAUSIBLE}
        return [fit, *(other for order, other in others.items() if order != fit.problems[0].order)]


def select(first: Weights, table: Table, seed: int, device: str, progress: Progress) -> Selection:
    """The model of one task, from the operator's `first` weights."""
    searches, predicted = isinstance(first.operator, StateSpace), None
    if can_predict(table):
        try:
            predicted = _predict(first, table, seed, device, progress.part(0, 0.4))
        except FitError:
            if not controllers_are_exact(table):
                raise
        else:
            if not worth_simulating(predicted.choice.fit):
                return predicted
    try:
        if searches:
            linears = predicted.search.linears if predicted and predicted.search else []
            search = Search.of(first, table, seed, False, tuple(fit.result for fit in linears))
            simulated = Selection(search.best(progress.part(0.4, 1)), search)
        else:
            starts = [first, *([predicted.choice.fit.weights[0]] if predicted else [])]
            fit = best_of(train(start_simulation(start, table, device), 50, progress.part(0.4, 1)) for start in starts)
            simulated = Selection(Choice(fit, fit), None)
    except FitError:
        if predicted is None:
            raise
        return predicted
    return simulated if predicted is None or simulation_wins(simulated.choice.fit, predicted.choice.fit) else predicted


def _predict(first: Weights, table: Table, seed: int, device: str, progress: Progress) -> Selection:
    if isinstance(first.operator, StateSpace):
        search = Search.of(first, table, seed, True)
        return Selection(search.best(progress), search)
    fit = Fit(first, Single.at(first), [best_predictor(first, table, True, device)])
    fit = with_best_decay(train(fit, 50, progress))
    return Selection(Choice(fit, fit), None)


def can_simulate(predicted: Fit) -> bool:
    """Whether every loop in a fit's data is known exactly. Replaying u around a hidden one would favour bias."""
    return controllers_are_exact(predicted.problems[0].table) and (predicted.diverged or not hidden_feedback(predicted))


def worth_simulating(predicted: Fit) -> bool:
    """Whether the simulation error may do better than this prediction-error fit."""
    return (predicted.diverged or min(residual_tests(predicted)) < LEVEL) and can_simulate(predicted)


def simulation_wins(simulated: Fit, predicted: Fit) -> bool:
    """Whether the plant that was fitted to the simulation error lowers it by more than fitting to noise would."""
    if predicted.diverged:
        return True
    problem = predicted.problems[0]
    rival = follow(predicted.result.with_noise_model(None), problem.table, problem.device)
    return advantage(simulated, rival, old_is_free=True) > 0


def is_better(new: Fit, old: Fit) -> bool:
    """Whether to prefer one fit of a task to another, whichever criteria they had."""
    predicted = [isinstance(fit.problems[0], PredictionError) for fit in (new, old)]
    if predicted[0] == predicted[1]:
        return advantage(new, old) > 0
    return not simulation_wins(old, new) if predicted[0] else simulation_wins(new, old)


def with_best_loads(fit: Fit[P]) -> Fit[P]:
    """A prediction-error fit with loads or without, whichever the data support. Any other is returned as it is."""
    (problem,) = fit.problems
    if not isinstance(problem, PredictionError) or fit.diverged:
        return fit
    other = best_predictor(fit.result, problem.table, not problem.noise.channels.loads, problem.device)
    return best_of([with_best_decay(fit), with_best_decay(train(replace(fit, problems=[other]), 20))])
