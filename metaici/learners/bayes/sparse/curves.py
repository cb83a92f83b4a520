"""The move that puts one fitted curve of a variable in place of several terms that together imitate it.

Powers, roots and sines of a variable can follow any curve within the data, but each costs a parameter in every plant,
and their sum runs away outside. A rate law or a saturation needs one term and one or two weights.
"""

from collections.abc import Iterator
from itertools import count, islice, product
from typing import NamedTuple, cast

import numpy as np

from metaici.learners.bayes.fitting import LikelihoodFit
from metaici.learners.bayes.sparse import moves
from metaici.learners.bayes.sparse.candidates import fixed_terms
from metaici.learners.bayes.sparse.regression import PlantRegression, TermSelection
from metaici.operators import factors
from metaici.operators.contract import Arrays
from metaici.operators.sparse import KINETIC, Sparse, Term, coefficient

# The weights that are tried for each kind of unit, in each plant. A curve's middle is at -bias / weight.
GRIDS = {
    "hill": [(power, -power * middle) for power, middle in product((1.0, 3.0), (-1.2, -0.8, -0.4, 0.0, 0.5))],
    "tanh": [(weight, -weight * middle) for weight, middle in product((0.7, 1.5, 4.0), (-1.0, 0.0, 1.0))],
}
# Curves are tried for at most this many variables.
MOST_VARIABLES = 2
# A grid is too coarse to tell similar curves apart, so this many are fitted.
FINALISTS = 2


class CurveTerms(NamedTuple):
    """Terms with one new unit, their priced sum of squares, and each plant's coefficients and weights by name."""

    cost: float
    terms: list[Term]
    values: list[Arrays]


def a_curve(fit: LikelihoodFit) -> Iterator[LikelihoodFit]:
    """Yield the fit with the curve that regression prefers, if some factor multiplies two bends of one variable."""
    operator = cast(Sparse, fit.form.operator)
    if fit.cost == np.inf or not (variables := _bent_variables(operator)):
        return
    with np.errstate(all="ignore"):
        selection = TermSelection(fit)
        units = [unit for name in variables for unit in _new_units(operator, name, fit.form.constants)]
        proposals = sorted((_proposal(selection, unit) for unit in units), key=lambda proposal: proposal.cost)
    curved = [each for each in proposals if set(operator.with_terms(each.terms).units) - set(operator.units)]
    fitted = (islice(moves.with_terms(fit, each.terms, each.values), 1) for each in curved[:FINALISTS])
    if trials := [trial for first in fitted for trial in first]:
        trial = min(trials, key=lambda each: each.score)
        yield trial
        # Other terms were chosen beside the bends, and may be all that spoils its score.
        yield from moves.other_terms(trial)


def _split(term: Term, variable: str) -> tuple[list[str], Term]:
    """Return a term's factors that depend on this variable alone, and the term without them."""
    listed = factors.factors_of(term[1])
    own = [factor for factor in listed if factors.parse(factor)[1] == (variable,)]
    return own, (term[0], factors.product(*(factor for factor in listed if factor not in own)))


def _bends(term: Term, variable: str) -> bool:
    """Say whether a term is a nonlinear function of this variable."""
    return term[0] != KINETIC and _split(term, variable)[0] not in ([], [variable])


def _bent_variables(operator: Sparse) -> list[str]:
    """List the variables of which several bends multiply the same other factors, those with the most first."""
    repeats = {}
    for name in sorted(operator.variables):
        bends = [_split(term, name) for term in operator.all_terms if _bends(term, name)]
        # A unit comes alone and times its variable. Those two terms are one bend.
        shapes = {(tuple(filter(factors.is_unit, own)) or tuple(own), rest) for own, rest in bends}
        repeats[name] = len(shapes) - len({rest for _, rest in shapes})
    return sorted(filter(repeats.__getitem__, repeats), key=lambda name: -repeats[name])[:MOST_VARIABLES]


def _new_units(operator: Sparse, variable: str, constants: Arrays) -> Iterator[str]:
    """Yield a name that is not yet taken for each kind of unit that suits this variable."""
    i = factors.channel(variable)
    # Noise takes the measurement of a concentration a little below zero.
    is_positive = variable[0] == "y" and constants["y_least"][i] > -0.1 * constants["y_offset"][i]
    for kind in GRIDS:
        if kind != "hill" or is_positive:
            yield next(name for number in count(1) if (name := f"{kind}{number}({variable})") not in operator.units)


def _proposal(selection: TermSelection, unit: str) -> CurveTerms:
    """Regress with this unit in place of every bend of its variable, alone and times that variable."""
    (variable,), present = factors.parse(unit)[1], selection.operator.all_terms
    others = {_split(term, variable)[1] for term in present if _bends(term, variable)}

    def times(*more: str) -> set[Term]:
        return {(number, factors.product(*factors.factors_of(rest), *more)) for number, rest in others}

    unbent = {term for term in present if not _bends(term, variable)}
    straight = sorted(unbent | (times() | times(variable)) - fixed_terms(selection.operator))
    curved = sorted(times(unit) | times(unit, variable))
    weights = [_best_weights(plant, unit, straight, curved, selection.precision) for plant in selection.plants]
    table = selection.regression(sorted(straight + curved))
    cost, terms = selection.best_of(table, table.terms)
    values = [dict(zip(map(coefficient, terms), row, strict=True)) for row in table.coefficients(terms)]
    return CurveTerms(
        cost,
        terms,
        [own | {n: np.array(w) for n, w in of_unit.items()} for own, of_unit in zip(values, weights, strict=True)],
    )


def _best_weights(
    plant: PlantRegression, unit: str, straight: list[Term], curved: list[Term], precision: float
) -> dict[str, float]:
    """Give the unit those weights of its grid under which the terms fit this plant best, and return them."""
    basis, triangle = np.linalg.qr(plant.with_prior(straight, precision))
    basis, left = basis[:, :-1], basis[:, -1] * triangle[-1, -1]

    def explained(weights: dict[str, float]) -> float:
        plant.set_weights(weights)
        new = np.pad(plant.responses(curved), ((0, basis.shape[1]), (0, 0)))
        new -= basis @ (basis.T @ new)
        return float(left @ new @ np.linalg.solve(new.T @ new + precision * np.eye(len(curved)), left @ new))

    grid = [dict(zip(factors.unit_weights(unit), values, strict=True)) for values in GRIDS[factors.kind_of(unit)]]
    plant.set_weights(best := max(grid, key=explained))
    return best
