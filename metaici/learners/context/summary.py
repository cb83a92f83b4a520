"""From a fitted family to the prior that is kept of it."""

from dataclasses import replace

import numpy as np

from metaici.estimation.fit import Fit
from metaici.estimation.posterior import effective_memory, embed
from metaici.estimation.priors import Member
from metaici.learners.context.cross_validation import GAUGE_STD, SourceCosts, family_error, is_sampled
from metaici.learners.context.family import Family
from metaici.learners.contract import source_summary
from metaici.operators.weights import Learned, Weights

# A misfit that all sources share cannot be seen by leaving one out. This factor on the variance allows for it.
SHARED_BIAS = 3.0


def summarise(fit: Fit[Family], may_shrink: bool) -> Weights:
    """Return the mean plant with what `adapt` needs. `may_shrink` drops directions that no new plant needs."""
    family, ranks, a = fit.point, fit.ranks, fit.point.adaptable
    release = np.minimum(family.prior.pooled, np.maximum(1.0, np.abs(family.mean)))
    release[fit.form.at(family.mean).gauge & (family.prior.group == 0)] = GAUGE_STD
    memory = _memory(fit, release)
    weighting = fit.residuals.weighting * [[(fit.residuals.memory / memory) ** 0.5], [1.0]]
    normals = fit.normals(weighting)
    # In a curved operator, a move that the sources seem to leave open changes the plant all the same.
    slack = np.full(len(release), GAUGE_STD) if fit.form.operator.curved else release
    sources = SourceCosts.of(
        family, normals, slack, fit.form.flatten({name: i for i, name in enumerate(fit.form.params)})
    )
    found = sources.cross_validate(family.size)
    if may_shrink and 1 < family.size < ranks.tasks - 1 and sources.cross_validate(family.size - 1).cost < found.cost:
        smaller = replace(fit, point=family.truncate(normals, family.size - 1)).minimise(20, 1e-3)
        if not smaller.diverged:
            return summarise(smaller, True)
    error = SHARED_BIAS * family_error(family, normals, slack)
    error[0, :, 0] += np.diag(found.spread**2)
    learned: Learned = {
        "dead_times": fit.dead_times,
        "basis": family.root,
        "sources": np.array(ranks.gather(list(family.z))),
        "error": error,
        "scale": np.array(found.scale),
        "release": release,
        "noise": fit.residuals.variance * fit.residuals.active,
        "memory": np.array(memory),
        "adaptable": a,
    }
    learned |= source_summary([problem.table for problem in fit.problems], ranks)
    mean = replace(fit.form.at(family.mean), learned=learned)
    typical = np.linalg.norm(learned["sources"], axis=1).argmin()
    noise_model = ranks.gather([getattr(problem, "noise", None) for problem in fit.problems])[typical]
    return mean.with_dead_times(np.quantile(fit.dead_times, 0.5, axis=0, method="lower")).with_noise_model(noise_model)


def _memory(fit: Fit[Family], release: np.ndarray) -> float:
    """Return the sources' mean `effective_memory`, and at least the `memory` of their errors."""
    family, ranks, a = fit.point, fit.ranks, fit.point.adaptable
    root = family.root if family.size else embed(np.diag(release[a]), a, len(release))
    alone = [
        Fit(fit.form, Member(theta, root, np.zeros(root.shape[1])), [problem])
        for i, theta, problem in zip(ranks.share, family.thetas, fit.problems, strict=True)
        if is_sampled(i, ranks)
    ]
    memories = ranks.gather([effective_memory(one, root) for one in alone])
    return max(float(np.mean(memories)), fit.residuals.memory)
