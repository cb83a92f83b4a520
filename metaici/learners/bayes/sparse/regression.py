"""Choosing terms by linear regression, which ranks thousands of them without fitting or compiling any.

A term with a small coefficient pushes on the plant, and the filter's predictions respond to that push linearly. So the
innovations are regressed on each term's response. The plants share the terms, and each has its own coefficients.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from itertools import groupby
from typing import NamedTuple, cast

import numpy as np

from metaici._util.differences import jacobian
from metaici._util.threads import spread
from metaici.learners.bayes.fitting import LikelihoodFit
from metaici.learners.bayes.innovations import Innovations, Linearisation
from metaici.learners.bayes.population import Gaussian
from metaici.learners.bayes.sparse.candidates import LONGEST_WAIT, fixed_terms, plainer_terms
from metaici.operators import mass_matrix
from metaici.operators.factors import Terms, factors_of, is_unit, unit_weights
from metaici.operators.sparse import KINETIC, Sparse, SparsePlant, Term, coefficient

# Candidates are screened this many times, as the terms chosen in one pass have new neighbours.
PASSES = 3
# In each pass, this many of each equation's candidates go on to the stepwise selection.
SHORTLIST = 12
# Each further factor, and each function, adds this share to a term's price. So the simpler of two lookalikes wins.
SURCHARGE = 0.08
# It must also take this share off whatever the model fails to explain. Some high power always fits a little of a real
# machine's misfit, and then runs away on faster motion.
MISFIT_SHARE = 0.015


def earlier_inputs(plant: Linearisation) -> dict[str, np.ndarray]:
    """Return each input at each further dead time, as a (T,) column under its variable's name."""
    rows, age = np.arange(len(plant.inputs)), plant.record.table.age
    waits = range(
        1,
        1 + max([LONGEST_WAIT, *map(cast(Sparse, plant.weights.operator).longest_wait, range(plant.inputs.shape[1]))]),
    )
    return {f"u{i}@{wait}": u[rows - np.minimum(wait, age)] for i, u in enumerate(plant.inputs.T) for wait in waits}


class PlantRegression:
    """The responses of one plant's predictions to terms, at its present parameters."""

    def __init__(self, filtered: Innovations) -> None:
        self.filtered, reference, weights = filtered, filtered.plant, filtered.plant.weights
        self.plant = SparsePlant(cast(Sparse, weights.operator), weights.params, weights.constants)
        # A push is integrated by the trapezoidal rule, so it is needed at the ends of each substep: the nodes.
        nodes = [reference.states]
        for _ in range(self.plant.operator.substeps - 1):
            nodes.append(self.plant.substep(nodes[-1], reference.inputs))
        self.nodes = np.stack([*nodes, reference.next_states], axis=1)
        present = self.plant.terms(self.nodes, self._held(reference.inputs)).variables
        earlier = {name: self._held(value[:, None]) for name, value in earlier_inputs(reference).items()}
        self.terms = Terms({**present, **earlier}, weights.params, weights.constants)

    def set_weights(self, weights: dict[str, float]) -> None:
        """Use these weights for a unit that the plant does not have yet."""
        self.terms = Terms(self.terms.variables, {**self.terms.params, **weights}, self.terms.constants)

    def _held(self, signal: np.ndarray) -> np.ndarray:
        """Return a (T, channels) signal at each node, where it has the same value."""
        return np.broadcast_to(signal[:, None], (*self.nodes.shape[:2], signal.shape[1]))

    @cached_property
    def _directions(self) -> np.ndarray:
        """The (T, n, nodes, equations) effect on the next state of a unit push on each equation, at each node."""
        plant, (rows, nodes, n), reference = self.plant, self.nodes.shape, self.filtered.plant
        scales = np.array(plant.equation_scales()) * plant.constants["dt"] / (nodes - 1)
        effect = np.tile(np.eye(n, len(scales), -plant.ny * plant.operator.rates) * scales, (rows, nodes, 1, 1))
        effect[:, [0, -1]] /= 2
        if plant.operator.kinetic:
            entries = plant.mass_and_coriolis(self.terms)[0]
            mass = np.block([[(entry + np.zeros((rows, nodes, 1)))[..., None] for entry in row] for row in entries])
            effect[..., : plant.ny] = effect[..., : plant.ny] @ np.linalg.inv(mass)
        # The substeps that are left carry each push on to the end of the step.
        effect[:, 0], onward = reference.affine_model[0][..., :n] @ effect[:, 0], np.eye(n)
        for node in range(nodes - 2, 0, -1):
            slopes = jacobian(
                lambda x: plant.substep(x, reference.inputs + 0 * x[..., :1]),
                self.nodes[:, node],
                self.filtered.noise.state_spread,
            )
            effect[:, node] = (onward := onward @ slopes) @ effect[:, node]
        return effect.swapaxes(1, 2)

    def _kinetic_pushes(self, terms: list[str]) -> np.ndarray:
        """Return the (T, nodes, joints, terms) forces that are left if each term is added to the kinetic energy."""
        rates, accelerations = self.plant.scaled_rates(self.terms), self.plant.derivatives(self.terms)
        pushes = np.zeros((*rates[0].shape[:2], self.plant.ny, len(terms)))
        for column, term in enumerate(terms):
            a, b, shape, coriolis = mass_matrix.kinetic_effect(term, self.terms, rates)
            for joint, force in (*coriolis.items(), (a, shape * accelerations[b]), (b, shape * accelerations[a])):
                pushes[..., joint, column : column + 1] -= force
        return pushes

    def responses(self, terms: list[Term]) -> np.ndarray:
        """Return the (T x ny, terms) response to each term."""
        found, (rows, n), size = [], self.filtered.plant.states.shape, self.filtered.states.shape[1]
        for equation, group in groupby(terms, key=lambda term: term[0]):
            names = [name for _, name in group]
            if equation == KINETIC:
                directions, pushes = self._directions[..., : self.plant.ny], self._kinetic_pushes(names)
            else:
                directions, pushes = self._directions[..., equation], np.empty((len(names), *self.nodes.shape[:2], 1))
                for column, name in enumerate(names):
                    pushes[column] = self.terms[name]
                pushes = np.moveaxis(pushes, 0, -1)
            flat = directions.reshape(rows, n, -1), pushes.reshape(rows, -1, len(names))
            found.append(self.filtered.responses(slice(None), np.zeros((2, size, len(names))), *flat))
        return (
            np.nan_to_num(np.hstack(found), posinf=0.0, neginf=0.0)
            if found
            else np.zeros((self.filtered.errors.size, 0))
        )

    @cached_property
    def target(self) -> np.ndarray:
        """The weighted innovations, with the effect of the present terms added back."""
        terms = self.plant.operator.all_terms
        values = np.array([self.plant.params[coefficient(term)] for term in terms])
        return (self.filtered.errors * self.filtered.weights).ravel() + self.responses(terms) @ values

    @cached_property
    def nuisances(self) -> np.ndarray:
        """The responses to the parameters that are no coefficients. They may move too, to make room for a term."""
        weights = self.filtered.plant.weights
        others = weights.flatten({name: "=" not in name for name in weights.params})
        if not others.any():
            return self.responses([])
        return self.filtered.sensitivities(slice(None), np.zeros((2, self.filtered.states.shape[1], len(others))))[
            :, others
        ]

    def with_prior(self, terms: list[Term], precision: float) -> np.ndarray:
        """Return [X, target] for these terms, above rows that hold the prior of this precision on each coefficient."""
        data = np.column_stack([self.nuisances, self.responses(terms), self.target])
        return np.vstack([data, precision**0.5 * np.eye(data.shape[1] - 1, data.shape[1])])


class PartialRegression(NamedTuple):
    """Each plant's least-squares fit, on the chosen terms, of some other terms and, last, of the target.

    coefficients: (plants, chosen, others + 1).
    variances: of the coefficients, (plants, chosen).
    sizes: the sum of squares of what is left of each column, (plants, others + 1).
    overlaps: the product of that with what is left of the target, (plants, others + 1).
    """

    coefficients: np.ndarray
    variances: np.ndarray
    sizes: np.ndarray
    overlaps: np.ndarray

    def savings(self, chosen_prices: list[float], other_prices: list[float]) -> np.ndarray:
        """Return what it saves to remove chosen term i and add other term j. The last i and the last j mean none."""
        added, precision = self.overlaps / self.sizes, 1 / self.sizes
        added[:, -1] = precision[:, -1] = 0.0
        gains = (added * self.overlaps).sum(axis=0) - [*other_prices, 0.0]
        after = self.coefficients[..., -1:] - self.coefficients * added[:, None]
        losses = (after**2 / (self.variances[..., None] + self.coefficients**2 * precision[:, None])).sum(axis=0)
        return np.vstack([np.array(chosen_prices)[:, None] - losses, 0 * gains]) + gains


class Shortlist(NamedTuple):
    """Each plant's regression on a few dozen terms, as the triangle R of the QR factorisation of [X, target].

    Responses differ in size by many orders of magnitude and are nearly collinear, which X'X could not hold.
    The first `nuisances` columns of X are no terms.
    """

    terms: list[Term]
    nuisances: int
    triangles: np.ndarray

    def solve(self, chosen: list[Term], others: Sequence[Term] = ()) -> PartialRegression:
        """Regress on the nuisances and the chosen terms. The `others` are regressed on those too."""
        picked = [self.nuisances + self.terms.index(term) for term in (*chosen, *others)]
        triangles = np.asarray(np.linalg.qr(self.triangles[..., [*range(self.nuisances), *picked, -1]], "r"))
        size = self.nuisances + len(chosen)
        inverse = np.linalg.inv(triangles[:, :size, :size])[:, self.nuisances :]
        left = triangles[:, size:, size:]
        products = np.sum(left**2, axis=1), np.einsum("pij,pi->pj", left, left[..., -1])
        return PartialRegression(inverse @ triangles[:, :size, size:], np.sum(inverse**2, axis=-1), *products)

    def coefficients(self, chosen: list[Term]) -> np.ndarray:
        """Return the (plants, chosen) coefficients of these terms, with all the other parameters as they are."""
        return Shortlist(self.terms, 0, self.triangles[..., self.nuisances :]).solve(chosen).coefficients[..., -1]


def term_price(fit: LikelihoodFit, term: Term) -> float:
    """Return what a term must take off the fit's cost. It pays for any new weights, and for its complexity."""
    listed, units = factors_of(term[1]), cast(Sparse, fit.plants[0].plant.weights.operator).units
    new_weights = sum(len(unit_weights(f)) for f in listed if is_unit(f) and f not in units)
    complexity = max(len(listed) - 1, 0) + term[1].count("(")
    for_misfit = MISFIT_SHARE * min(fit.unexplained, fit.rows) * complexity
    return fit.price * fit.overfit * (1 + new_weights + SURCHARGE * complexity) + for_misfit


class TermSelection:
    """The choice of terms by regression around one fit, with the price that each term must be worth.

    discount: the factor on every price.
    """

    def __init__(self, fit: LikelihoodFit, discount: float = 1.0) -> None:
        self.operator, self.plants = cast(Sparse, fit.form.operator), [PlantRegression(each) for each in fit.plants]
        self.precision = float(np.diag(Gaussian.belief_of(fit.form).root).max(initial=1.0)) ** -2
        self.price = cache(lambda term: discount * term_price(fit, term))

    def regression(self, terms: list[Term]) -> Shortlist:
        """Return each plant's regression on these terms."""
        triangles = spread(lambda plant: np.linalg.qr(plant.with_prior(terms, self.precision), "r"), self.plants)
        return Shortlist(terms, self.plants[0].nuisances.shape[1], np.array(triangles))

    def best_of(self, table: Shortlist, start: list[Term]) -> tuple[float, list[Term]]:
        """Return the least priced sum of squares that was found among the table's terms, and the terms that have it."""
        prices = {term: self.price(term) for term in table.terms}
        # Terms that only pay together, as the two rotors' shares of a thrust do, are found by starting from all.
        starts = [start, _eliminated(table, prices)]
        # Functions that imitate plain products hold each other in place, so they are also replaced all at once.
        if (plain := {t for term in start for t in plainer_terms(term) or [term] if t in prices}) != set(start):
            starts.append(sorted(plain))
        return min((_stepwise(table, terms, prices) for terms in starts), key=lambda option: option[0])

    def choose(self, offer: Callable[[list[Term]], list[Term]]) -> tuple[list[Term], np.ndarray]:
        """Return the best terms near the fit's own, and their (plants, terms) coefficients.

        offer: from the terms chosen so far to those that may be added.
        """
        chosen = self.operator.all_terms
        for _ in range(PASSES):
            before = sorted(chosen)
            plainer = {t for term in before for t in plainer_terms(term)} - fixed_terms(self.operator)
            table = self.regression(sorted({*before, *plainer, *self._shortlist(before, offer(before))}))
            if set(chosen := self.best_of(table, before)[1]) <= set(before):
                break
        return chosen, table.coefficients(chosen)

    def _shortlist(self, chosen: list[Term], offered: list[Term]) -> list[Term]:
        """Return the few offered terms of each equation that would save most, if each came alone."""
        candidates = [term for term in offered if term not in chosen]
        each_plant = spread(partial(_screen, chosen, candidates, self.precision), self.plants)
        screened = PartialRegression(*map(np.array, zip(*each_plant, strict=True)))
        savings = screened.savings([*map(self.price, chosen)], [*map(self.price, candidates)])[:, :-1]
        # A term that only stands in for a chosen one gains nothing by being added, so exchanges count too.
        ranked = [candidates[i] for i in np.argsort(-savings.max(axis=0), kind="stable")]
        return [t for number in {t[0] for t in ranked} for t in [t for t in ranked if t[0] == number][:SHORTLIST]]


def _screen(chosen: list[Term], candidates: list[Term], precision: float, plant: PlantRegression) -> PartialRegression:
    """Regress each of many candidates on the chosen terms of one plant. The result has no axis for the plants."""
    new, first = plant.responses(candidates), plant.nuisances.shape[1]
    basis, triangle = np.linalg.qr(plant.with_prior(chosen, precision))
    along, size = basis[: len(new)].T @ new, np.einsum("ij,ij->j", new, new)
    inverse, rest = np.linalg.inv(triangle[:-1, :-1])[first:], triangle[-1, -1]
    unexplained = np.maximum(size - np.sum(along[:-1] ** 2, axis=0), 0) + 1e-14 * size + precision
    coefficients = inverse @ np.column_stack([along[:-1], triangle[:-1, -1]])
    return PartialRegression(
        coefficients, np.sum(inverse**2, axis=1), np.append(unexplained, rest**2), rest * np.append(along[-1], rest)
    )


def _eliminated(table: Shortlist, prices: dict[Term, float]) -> list[Term]:
    """Start from all the terms, and remove the least useful until each is worth its price."""
    terms = list(table.terms)
    while terms:
        coefficients, variances, _, _ = table.solve(terms)
        worth = (coefficients[..., -1] ** 2 / variances).sum(axis=0) / [prices[term] for term in terms]
        if worth.min() >= 1:
            break
        terms.pop(worth.argmin())
    return terms


def _stepwise(table: Shortlist, chosen: list[Term], prices: dict[Term, float]) -> tuple[float, list[Term]]:
    """Remove, add or exchange one term at a time, while that pays. Return the priced sum of squares, and the terms."""
    for _ in range(4 * len(table.terms)):
        others = [term for term in table.terms if term not in chosen]
        solution = table.solve(chosen, others)
        cost = solution.sizes[:, -1].sum() + sum(prices[term] for term in chosen)
        savings = solution.savings([prices[term] for term in chosen], [prices[term] for term in others])
        if not savings.max() > 1e-3:
            break
        removal, addition = np.unravel_index(savings.argmax(), savings.shape)
        chosen = [*chosen[:removal], *chosen[removal + 1 :], *others[addition : addition + 1]]
    return cost, chosen
