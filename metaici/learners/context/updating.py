"""Folding new data into a model: its posterior is their prior, so the cost does not grow with the past."""

from dataclasses import replace

import numpy as np

from metaici.data.episode import Episode
from metaici.estimation.levenberg_marquardt import Fit
from metaici.estimation.posterior import greatest_gain, posterior, square_root
from metaici.estimation.priors import Member
from metaici.estimation.shooting import MultipleShooting
from metaici.estimation.staging import require_convergence, stages
from metaici.operators.contract import Weights


def updated(weights: Weights, task: list[Episode], forgetting: float) -> Weights:
    """The information of earlier data is multiplied by `forgetting`; that of the first prior never fades.

    So the covariance stays bounded in the directions that new data do not excite.
    """
    first_root, root = weights.learned["root"], weights.learned["posterior"]
    if forgetting < 1:
        factor = np.linalg.lstsq(first_root, root)[0]
        variances, directions = np.linalg.eigh(factor @ factor.T)
        root = first_root @ square_root(
            directions * variances / (forgetting + (1 - forgetting) * variances) @ directions.T
        )
    lengths, point = stages(weights, task), Member(weights.theta, root, np.zeros(root.shape[1]))
    fit = Fit(weights, point, [MultipleShooting.of(weights, task, lengths[0])], greatest_gain(weights), damping=1e-7)
    fit = fit.settled().staged(lengths, 20)
    require_convergence(fit)
    return replace(
        fit.weights[0], learned=posterior(fit, root, float(weights.learned["memory"])) | {"root": first_root}
    )
