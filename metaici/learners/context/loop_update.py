"""Folding new data into the model of a closed loop, whose input r does not depend on the noise."""

from dataclasses import replace

import numpy as np

from metaici._util.threads import serial_blas
from metaici.estimation.fit import Fit
from metaici.estimation.posterior import faded_posterior, greatest_gain, with_posterior
from metaici.estimation.priors import Member
from metaici.estimation.shooting import MultipleShooting
from metaici.estimation.staging import require_convergence, train, window_lengths
from metaici.estimation.windows import Table
from metaici.operators.weights import Weights


def update_loop(weights: Weights, table: Table, forgetting: float) -> Weights:
    """Minimise the simulation error on the new data, with the model's posterior as the prior.

    The information of earlier data is first multiplied by `forgetting`. A loop operator has too many weights for the
    online filter, and its own kernels give their derivatives only over whole runs.
    """
    root = faded_posterior(weights, forgetting)
    with serial_blas(weights.theta.size):
        problem = MultipleShooting.of(weights, table, window_lengths(weights, table)[0])
        point = Member(weights.theta, root, np.zeros(root.shape[1]))
        fit = train(Fit(weights, point, [problem], greatest_gain(weights), damping=1e-7).with_best_starts(), 20)
        require_convergence(fit)
        new = with_posterior(fit, root, float(weights.learned["memory"]))
    return replace(new, learned=new.learned | {"root": weights.learned["root"]})
