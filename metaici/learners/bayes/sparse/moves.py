"""The moves that change the form of a `Sparse` plant. Each yields fits for the search to judge."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from metaici._util.differences import jacobian, variation
from metaici.learners.bayes.dead_times import longest_dead_time
from metaici.learners.bayes.fitting import LikelihoodFit
from metaici.learners.bayes.innovations import Innovations, Linearisation
from metaici.learners.bayes.noise_fitting import first_noise
from metaici.learners.bayes.population import Gaussian
from metaici.learners.bayes.sparse import candidates
from metaici.learners.bayes.sparse.regression import TermSelection, earlier_inputs, term_price
from metaici.operators.contract import Arrays
from metaici.operators.sparse import Sparse, SparsePlant, Term, coefficient
from metaici.operators.weights import Weights

MOST_PARAMETERS, MOST_SUBSTEPS = 150, 8
# RK4's error in a step is about 1e-6 of a mode that turns or fades by this much in it.
ACCURATE_STEP = 0.15
# It is unstable on a mode that does so by more than 2.8.
STABLE_STEP = 2.0
# The factor on the prices of terms that a disturbance may be masking.
DISCOUNT = 0.2


def restructured(fit: LikelihoodFit, operator: Sparse, values: list[Arrays] | None = None) -> LikelihoodFit:
    """Return the fit under another operator. Parameters, states and noise carry over by name, but for these values."""
    old, (ny, nu) = fit.form, (len(fit.form.constants[name]) for name in ("y_scale", "v_scale"))
    before, after = operator_of(fit).state_names(ny, nu), operator.state_names(ny, nu)
    form, plants = Weights(operator, operator.first_params(nu), old.constants, traced=old.traced), []
    for filtered, own in zip(fit.plants, values or [{}] * len(fit.plants), strict=True):
        plant = filtered.plant
        known = dict(zip(before, plant.states.T, strict=True))
        known = {f"u{i}": column for i, column in enumerate(plant.inputs.T)} | earlier_inputs(plant) | known
        states = np.column_stack([known.get(name, 0 * known["y0"]) for name in after])
        weights = form.at(form.flatten(form.params | plant.weights.params | own))
        plants.append(Linearisation(weights, plant.record, states, plant.loads, states[filtered.table.first]))
    noise = fit.noise
    if after != before:
        noise = replace(first_noise(plants), parts=noise.parts)
        noise = (
            noise
            if operator.order == operator_of(fit).order
            else noise.with_much_process_noise(float(old.constants["h"]))
        )
    return LikelihoodFit([Innovations(plant, noise).relinearised() for plant in plants], Gaussian.belief_of(form))


def other_terms(fit: LikelihoodFit) -> Iterator[LikelihoodFit]:
    """Yield the fit with the terms that regression prefers, among products of the factors that it has or may have."""
    return pruned(fit) if fit.is_precise else _regressed(fit, offered_terms(fit))


def offered_terms(fit: LikelihoodFit) -> Callable[[list[Term]], list[Term]]:
    """Return the function that lists the neighbours of some terms, with no unit that the fit lacks."""
    operator, constants = operator_of(fit), fit.form.constants
    factors = [*candidates.fixed_factors(operator, constants), *operator.units]
    return partial(candidates.neighbours, operator, constants, factors)


def masked_terms(fit: LikelihoodFit) -> Iterator[LikelihoodFit]:
    """Yield the fit with terms whose effect its disturbances have taken over.

    The regression holds the noise model fixed, so it understates what a term gains once the disturbances shrink. Here
    it runs at a discount, and the terms pay their full price after the noise model has been fitted again.
    """
    trial = fit if fit.is_explained else next(_regressed(fit, offered_terms(fit), DISCOUNT), fit)
    if trial.cost < fit.cost - fit.price:
        trial = next(pruned(trial), trial)
        added = set(operator_of(trial).all_terms) - set(operator_of(fit).all_terms)
        if trial.cost < fit.cost - sum(map(partial(term_price, fit), added)):
            yield trial


def later_inputs(fit: LikelihoodFit) -> Iterator[LikelihoodFit]:
    """Yield the fit in which an input reaches some equations after a further dead time, or along two paths."""
    if not fit.is_explained and fit.dead_times.size:
        longest = longest_dead_time([plant.table for plant in fit.plants]) - fit.dead_times.max()
        offered = candidates.earlier_inputs(operator_of(fit), fit.form.constants, longest)
        yield from _regressed(fit, lambda _: offered) if offered else ()


def tanh_terms(fit: LikelihoodFit) -> Iterator[LikelihoodFit]:
    """Yield the fit with new tanh units among its factors, for what the other factors cannot state."""
    operator, constants = operator_of(fit), fit.form.constants
    if not fit.is_explained:
        yield from _regressed(
            fit, partial(candidates.neighbours, operator, constants, candidates.tanh_units(operator, constants))
        )


def _regressed(
    fit: LikelihoodFit, offer: Callable[[list[Term]], list[Term]], discount: float = 1.0
) -> Iterator[LikelihoodFit]:
    """Yield fits with the terms that regression prefers, among the fit's own and those that are offered."""
    if fit.cost < np.inf:
        with np.errstate(all="ignore"):
            terms, values = TermSelection(fit, discount).choose(offer)
        yield from with_terms(fit, terms, [dict(zip(map(coefficient, terms), row, strict=True)) for row in values])


def pruned(fit: LikelihoodFit) -> Iterator[LikelihoodFit]:
    """Yield the fit without the terms that are not worth their price, if it has any."""
    return _regressed(fit, lambda _: [])


def with_terms(fit: LikelihoodFit, terms: list[Term], named: list[Arrays]) -> Iterator[LikelihoodFit]:
    """Yield the fit with these terms from each plant's `named` values, and then one that starts from its own.

    A regression is only linear, so its coefficients may be far off. In the second fit the new terms start at zero.
    """
    old = operator_of(fit)
    operator, union = old.with_terms(terms), old.with_terms(terms + old.all_terms)
    if operator == old or not 0 < len(operator.first_params(len(fit.dead_times))) <= MOST_PARAMETERS:
        return
    speed = max(_speed(plant.plant, operator, own) for plant, own in zip(fit.plants, named, strict=True))
    while speed > STABLE_STEP * operator.substeps and operator.substeps < MOST_SUBSTEPS:
        operator = replace(operator, substeps=2 * operator.substeps)
    trial = restructured(fit, operator, named).with_best_parameters(1)
    # A filter without process noise does not forgive the regression's error.
    yield (trial := (trial if trial.cost < fit.cost + 20 * fit.price else trial.from_afar()).converge(4))
    if union != old and trial.cost > fit.cost:
        of_units = [{name: value for name, value in own.items() if "=" not in name} for own in named]
        yield (trial := restructured(fit, replace(union, substeps=operator.substeps), of_units).converge(4))
        if trial.cost < fit.cost:  # It still pays for the terms that the new ones were to replace.
            yield from pruned(trial)


def _speed(reference: Linearisation, operator: Sparse, values: Arrays) -> float:
    """Return how far the fastest mode turns or fades in a sample, under this operator and these changed parameters."""
    weights, rows = reference.weights, slice(None, None, max(1, len(reference.states) // 40))
    plant = SparsePlant(
        operator, operator.first_params(reference.inputs.shape[1]) | weights.params | values, weights.constants
    )
    x, u, n = reference.states[rows], reference.inputs[rows], cast(int, operator.order)
    if len(plant.names) != x.shape[1]:  # Earlier inputs have come or gone, which moves no mode.
        return 0.0
    with np.errstate(all="ignore"):
        slopes = jacobian(lambda x: plant.slope(x, u + 0 * x[..., :1]), x, variation(x))[:, :n, :n]
    return float(np.abs(np.linalg.eigvals(np.nan_to_num(slopes, posinf=0, neginf=0))).max() * weights.constants["dt"])


def other_lag(fit: LikelihoodFit) -> Iterator[LikelihoodFit]:
    """Yield the fit with a lag on its inputs if it has none, and else without. A lag can stand in for dead time."""
    operator, dead_times = operator_of(fit), fit.dead_times
    if not dead_times.size or (fit.is_explained and not operator.lag):
        return
    trial, change = restructured(fit, replace(operator, lag=not operator.lag)), 1 if operator.lag else -1
    options = [trial]
    if operator.searches_dead_times and dead_times.min() + change >= 0:
        options.append(trial.with_dead_times(dead_times + change))
    yield (trial := min((option.with_best_parameters(3) for option in options), key=lambda each: each.cost).converge())
    if trial.cost < fit.cost:  # Terms that stood in for the lag may be all that spoils its score.
        yield from other_terms(trial)


def other_starts(fit: LikelihoodFit) -> Iterator[LikelihoodFit]:
    """Yield the fit in which the plants that it suits least have started again, if it has hidden states."""
    if operator_of(fit).hidden and not fit.is_explained:
        yield fit.with_restarts()


def more_substeps(fit: LikelihoodFit) -> Iterator[LikelihoodFit]:
    """Yield the fit with twice the Runge-Kutta steps in a sample, if its modes are fast enough for that to matter."""
    operator = operator_of(fit)
    speed = _speed(fit.plants[0].plant, operator, {})
    if speed > ACCURATE_STEP * operator.substeps and operator.substeps < MOST_SUBSTEPS:
        yield restructured(fit, replace(operator, substeps=2 * operator.substeps)).converge()


def operator_of(fit: LikelihoodFit) -> Sparse:
    """Return the form that the fit's plants share."""
    return cast(Sparse, fit.plants[0].plant.weights.operator)
