"""The moves to two forms of mechanism that no single term leads to: coupled inertias, and a drive with backlash."""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy as np

from metaici.estimation.improve import improve
from metaici.learners.bayes.fitting import LikelihoodFit
from metaici.learners.bayes.sparse import candidates
from metaici.learners.bayes.sparse.moves import operator_of, other_terms, restructured
from metaici.operators.factors import factors_of, parse
from metaici.operators.sparse import KINETIC, Sparse, SparsePlant, coefficient
from metaici.operators.weights import Weights

# The coefficients from which an elastic drive starts: a damped resonance, faster than the outputs move.
FIRST_DRIVE = {"1=v0": -3.0, "2=h0": -10.0, "2=h1": -3.0}
BACKLASH = "clip0(h0)"


def elastic_drive(first: Weights, fit: LikelihoodFit) -> Iterator[LikelihoodFit]:
    """Yield a load that a motor drives through an elastic gear with backlash, if one position is measured.

        y'' = h0 - a clip(h0) + dry friction,    h0' = h1 - b y',    h1' = c u - d h1 - e h0 + f clip(h0)

    h0 is the gear's twist and h1 the motor's speed. A linear fit leaves its hidden states in any coordinates, in which
    the backlash is a function of them all. So this form starts afresh, and keeps only the fit's forces of position.
    """
    present = operator_of(fit)
    if fit.is_explained or not present.rates or len(fit.dead_times) != 1 or present.order != 2:
        return
    of_position = [term for _, term in present.all_terms if all(parse(f)[1] == ("y0",) for f in factors_of(term))]
    equations = ((*of_position, "tanh0(v0)"), ("v0",), ("h0", "h1", "u0"))
    operator = Sparse(equations, True, hidden=(0, 1), substeps=2, delay=cast(Sparse, first.operator).delay)
    params = operator.first_params(1) | {name: np.array(value) for name, value in FIRST_DRIVE.items()}
    start = LikelihoodFit.start(replace(first, operator=operator, params=params), [plant.table for plant in fit.plants])
    if (tight := start.with_best_noise(6).converge().with_restarts()).cost < fit.cost:
        yield min(tight, _with_backlash(tight), key=lambda each: each.score)


def _with_backlash(tight: LikelihoodFit) -> LikelihoodFit:
    """Return the drive with a gap. It starts at half the stiffness within one standard deviation of the twist."""
    operator, values = operator_of(tight), []
    gain = SparsePlant(operator, tight.form.params, tight.form.constants).hidden_gain(0)
    for filtered in tight.plants:
        twist, stiffness = filtered.plant.states[:, 2].std() + 1e-9, filtered.plant.weights.params["2=h0"]
        slopes = {f"0={BACKLASH}": gain, f"2={BACKLASH}": stiffness}
        values.append({name: -0.5 * twist * slope for name, slope in slopes.items()} | {f"{BACKLASH}:h0": 1 / twist})
    loose = operator.with_terms([*operator.all_terms, (0, BACKLASH), (2, BACKLASH)])
    return restructured(tight, loose, values).converge().with_restarts()


def a_mass_matrix(fit: LikelihoodFit) -> Iterator[LikelihoodFit]:
    """Yield a mechanism in which input i drives joint i alone, and the joints are coupled through their inertia."""
    operator, constants = operator_of(fit), fit.form.constants
    ny, nu = len(constants["y_scale"]), len(constants["v_scale"])
    if fit.is_explained or operator.kinetic or operator.hidden or not (operator.rates and ny > 1 and 0 < nu <= ny):
        return
    plain = replace(operator, equations=((),) * ny)
    linear = [term for i in range(ny) for term in candidates.linear_terms(plain, constants, i)]
    fit = _with_room(
        restructured(fit, plain.with_terms(linear), [dict.fromkeys(map(coefficient, linear), 0.0)] * len(fit.plants))
    )
    fit, values = fit.converge(3), []
    inputs = [name for _, name in linear[: len(linear) // ny]].index("u0") + np.arange(nu)
    kinetic = [(a, b) for a in range(ny) for b in range(a, ny) if b]
    for plant in fit.plants:
        slopes = np.reshape([plant.plant.weights.params[coefficient(term)] for term in linear], (ny, -1))
        if np.linalg.eigvalsh(mass := _decoupling_mass(slopes[:, inputs])).min() <= 0:
            return
        own = dict(zip(map(coefficient, linear), (mass @ slopes).ravel(), strict=True))
        values.append(own | {coefficient((KINETIC, f"v{a}*v{b}")): mass[a, b] / (1 + (a == b)) for a, b in kinetic})
    terms = [(i, term) for i, term in linear if term[0] != "u" or term == f"u{i}"]
    mechanism = plain.with_terms(terms + [(KINETIC, f"v{a}*v{b}") for a, b in kinetic])
    yield improve(restructured(fit, mechanism, values).converge(2), [other_terms])


def _decoupling_mass(gains: np.ndarray) -> np.ndarray:
    """Return the symmetric M, with M[0, 0] = 1, for which M gains is diagonal; of several, the least coupled."""
    ny, sizes = len(gains), np.linalg.norm(gains, axis=1) + 1e-12
    units = np.eye(ny * ny).reshape(-1, ny, ny)
    symmetric = units + units.mT
    coupling = (symmetric @ (gains / sizes[:, None]))[:, np.eye(ny, gains.shape[1]) == 0]
    system = np.hstack([1e4 * coupling, symmetric.reshape(ny * ny, -1)]).T
    shares = np.linalg.lstsq(system, np.append(np.zeros(coupling.shape[1]), np.eye(ny)))[0]
    mass = np.tensordot(shares, symmetric, 1) / np.outer(sizes, sizes)
    return mass / mass[0, 0]


def _with_room(fit: LikelihoodFit) -> LikelihoodFit:
    """Return the fit under much process noise, which lets its parameters move far."""
    return fit.with_noise(fit.noise.with_much_process_noise(float(fit.form.constants["h"])))
