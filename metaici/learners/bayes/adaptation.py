"""Fitting one plant under a Gaussian prior, which gives way as far as the plant's data ask."""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy as np

from metaici.estimation.improve import improve
from metaici.estimation.windows import Table
from metaici.learners.bayes.dead_times import other_dead_times
from metaici.learners.bayes.disturbances import DISTURBANCE_MOVES, fewer_disturbances
from metaici.learners.bayes.fitting import LikelihoodFit
from metaici.learners.bayes.noise import Noise
from metaici.learners.bayes.population import Gaussian
from metaici.learners.bayes.sparse.moves import offered_terms, restructured
from metaici.learners.bayes.sparse.regression import TermSelection
from metaici.operators.sparse import Sparse
from metaici.operators.weights import Learned, Weights

# The multiples of each parameter's slack by which a prior may be widened.
WIDTHS = np.append(0.0, np.geomspace(1e-3, 30, 15))
# By how much -2 log evidence must fall before the prior is widened, and before the plant is called an outsider.
WIDENING_EVIDENCE, OUTSIDE_EVIDENCE = 6.0, 40.0
# A widening under this multiple of the slack mends the prior's own error, and does not leave the family.
OUTSIDE_WIDTH = 0.5
# The plant needs its own noise model if its innovations' power is off by more than this factor, and more than chance.
NOISE_TOLERANCE = 1.4


def adapt(prior: Weights, table: Table) -> tuple[LikelihoodFit, bool]:
    """Return the fit of one plant under a prior of `EmpiricalBayes`, and whether the plant lies outside the family."""
    gaussian, slack = Gaussian(prior.theta, prior.learned["root"]), prior.learned["release"]
    noise = Noise.from_arrays(prior.learned)
    known = np.unique(prior.learned["dead_times"], axis=0)
    fit = min(
        (LikelihoodFit.approach(prior.with_dead_times(samples), table, noise, gaussian) for samples in known), key=_cost
    )
    fit, outside = _widened(fit, gaussian, slack)
    if is_surprised(fit) or len(known) > 1:
        timing, start = [other_dead_times] * bool(prior.learned["searched_dead_times"]), fit.converge()
        fit, outside = _widened(improve(start, [*timing, *DISTURBANCE_MOVES]), gaussian, slack)
        # Where the family's terms left nothing but noise, a new disturbance may be standing in for a new term.
        if prior.learned.get("searched_terms", False) and prior.learned["explained"] and not _is_like(fit, noise):
            larger = _with_further_terms(start.with_dead_times(fit.dead_times))
            if len(larger.prior.mean) > len(gaussian.mean) and larger.is_explained and larger.score < fit.score:
                return larger, True
    return fit, outside


def _with_further_terms(member: LikelihoodFit) -> LikelihoodFit:
    """Return the fit of one `Sparse` plant with any terms that its family lacks, each under a wide prior."""
    family = cast(Sparse, member.form.operator).all_terms

    def further_terms(fit: LikelihoodFit) -> Iterator[LikelihoodFit]:
        old = cast(Sparse, fit.form.operator)
        if (operator := old.with_terms(family + TermSelection(fit).choose(offered_terms(fit))[0])) != old:
            trial = restructured(fit, operator)
            known = trial.form.flatten({name: name in member.form.params for name in trial.form.params})
            mean, root = trial.prior.mean.copy(), trial.prior.root.copy()
            mean[known], root[np.ix_(known, known)] = member.prior
            yield replace(trial, prior=Gaussian(mean, root)).from_afar().converge()

    return improve(member, [further_terms, fewer_disturbances])


def _is_like(fit: LikelihoodFit, noise: Noise) -> bool:
    """Say whether a fit explains its data with no other parts in its noise model than the family's."""
    return set(fit.noise.parts) <= set(noise.parts) and fit.is_white


def is_surprised(fit: LikelihoodFit) -> bool:
    """Say whether some output's innovations are clearly larger or smaller than the noise model expects."""
    (plant,) = fit.plants
    counts = np.maximum(plant.table.seen.sum(axis=0), 1)
    power = (plant.standardised**2).sum(axis=0) / counts
    tolerance = np.maximum(np.log(NOISE_TOLERANCE), 3.5 * np.sqrt(2 / counts))
    return not np.all((np.abs(np.log(power + 1e-300)) < tolerance) | (counts < 20) & (power < 1)) or not fit.is_white


def _cost(fit: LikelihoodFit) -> float:
    return fit.cost


def _widened(fit: LikelihoodFit, prior: Gaussian, slack: np.ndarray) -> tuple[LikelihoodFit, bool]:
    """Refit under the widening of the prior that has the most evidence, and say whether that left the family."""
    options, chosen, surprises = [prior.widened(1.0, width * slack) for width in WIDTHS], None, 0 * WIDTHS
    for _ in range(4):
        data = fit.plants[0].quadratic
        surprises = np.array([option.surprise(data) for option in options]) + WIDENING_EVIDENCE * (WIDTHS > 0)
        if (best := int(surprises.argmin())) == chosen:
            break
        fit, chosen = replace(fit, prior=options[best]).with_best_parameters(10), best
    return fit, bool(surprises[OUTSIDE_WIDTH > WIDTHS].min() > surprises.min() + OUTSIDE_EVIDENCE)


def with_posterior(fit: LikelihoodFit) -> Weights:
    """Return the weights of a fit of one plant, with their Gaussian posterior (Laplace's) and the noise model.

    Innovations that are not white are partly the model's own error, so they count as fewer samples.
    """
    (plant,), nu = fit.plants, len(fit.dead_times)
    data = plant.quadratic
    posterior = fit.prior.posterior(data._replace(information=data.information / fit.correlation_time))
    learned = Learned(posterior=posterior.root, root=fit.prior.root, noise=innovation_variances(fit))
    return replace(fit.form, learned=learned | fit.noise.arrays(nu))  # type: ignore[arg-type]


def innovation_variances(fit: LikelihoodFit) -> np.ndarray:
    """Return the typical variance of the error in each channel of (y, u). That of u is zero, as u is not predicted."""
    return np.append(fit.typical_variances, 0.0 * fit.dead_times)
