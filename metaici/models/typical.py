"""The typical plant of a family, as a model whose posterior is the prior."""

from dataclasses import replace
from typing import Any

import numpy as np

from metaici._util.differences import jacobian
from metaici.data.checks import Signature
from metaici.estimation.posterior import embed, square_root
from metaici.estimation.profiling import KEPT_STATES, PROCESS_NOISE
from metaici.estimation.residuals import FLOOR
from metaici.learners.bayes.noise import Noise, has_noise_variances
from metaici.learners.bayes.profile import start_covariance
from metaici.learners.context.cross_validation import error_at
from metaici.learners.network.profile import WARMUP, filter_variances
from metaici.learners.process import profile as process_profile
from metaici.models.model import Model
from metaici.operators.network import Network, trusted_range
from metaici.operators.process.operator import Process
from metaici.operators.weights import Weights
from metaici.systems.loops import split_delay
from metaici.systems.profile import Profile

# A prior does not keep the length of its sources' episodes. This many steps stand in for it.
STEPS = 200


def typical_model(prior: Weights, signature: Signature) -> Model:
    """Return the model of a plant of the family before any of its own data. It has no controller."""
    learned: Any = prior.learned
    if prior.operator.kind != "plant" or not {"y_range", "head_precision"} & learned.keys():
        raise ValueError(
            "This needs a prior with a distribution over plants, as meta_fit gives by default and for Equations and "
            f"Network; got one for {prior.operator}. Adapt it to an episode first, or learn a prior with the default."
        )
    if not isinstance(prior.operator, Network):
        root = (
            learned["root"]
            if has_noise_variances(prior) or isinstance(prior.operator, Process)
            else _context_root(prior)
        )
        prior = replace(prior, learned=learned | {"root": root, "posterior": root})
    return Model(prior, signature, None, _profile(prior, signature))


def _context_root(prior: Weights) -> np.ndarray:
    """Return the L for which L L' is the covariance of theta under a prior of `Context`."""
    learned, adaptable = prior.learned, prior.learned["adaptable"]
    basis = (learned["basis"] * learned["scale"])[adaptable]
    covariance = basis @ basis.T + error_at(learned["error"], np.zeros(basis.shape[1]))
    return embed(square_root(covariance), adaptable, len(prior.theta))


def _profile(prior: Weights, signature: Signature) -> Profile:
    """Return where the sources' data lay and how noisy they were, as far as the prior remembers."""
    (ny, nu, _), learned, constants = signature, prior.learned, prior.constants
    if isinstance(prior.operator, Network):
        (y_mean, u_mean), (y_scale, u_scale) = (np.split(constants[name], [ny]) for name in ("offset", "scale"))
        y_range = np.where(np.isfinite(edges := trusted_range(constants)), edges, y_mean + np.outer([-2, 2], y_scale))
    else:
        y_range, u_mean = learned["y_range"], learned["u_mean"]
        y_mean, y_scale = y_range.mean(axis=0), np.ptp(y_range, axis=0) / 4
        u_scale = np.broadcast_to(constants.get("v_scale", 1.0), nu)
    states = prior.system.init(np.linspace(y_mean - y_scale, y_mean + y_scale, KEPT_STATES))
    queued = split_delay(prior.system)[1].max(initial=0)
    scale = _state_scale(prior, y_mean, y_scale, states.shape[1] - queued * nu)
    return Profile(
        y_range=y_range,
        u_range=u_mean + np.outer([-2, 2], u_scale),
        y_mean=y_mean,
        u_mean=u_mean,
        r_mean=np.zeros(nu),
        r_rest=np.zeros(nu),
        setpoint=y_mean,
        longest=np.array(STEPS),
        warmup=np.array(WARMUP + queued),
        states=states,
        inputs=np.linspace(u_mean - u_scale, u_mean + u_scale, KEPT_STATES),
        state_scale=np.append(scale, np.tile(u_scale, queued)),
        **_variances(prior, scale, y_scale, u_scale),
    )


def _state_scale(prior: Weights, y_mean: np.ndarray, y_scale: np.ndarray, n: int) -> np.ndarray:
    """Return the typical variation of each state: that which the outputs imply, or else the operator's own guess."""
    if isinstance(prior.operator, Process):
        return process_profile.state_scale(prior, y_scale, prior.constants["v_scale"])
    if has_noise_variances(prior):
        return prior.learned["state_spread"] / 3  # type: ignore[typeddict-item]
    implied = np.abs(jacobian(prior.core.init, y_mean, y_scale)) @ y_scale
    guess = np.broadcast_to(prior.operator.state_spread(prior.params, prior.constants), n) / 3
    return np.where(np.isfinite(guess), guess, np.where(implied > 0, implied, 1.0))


def _variances(prior: Weights, scale: np.ndarray, y_scale: np.ndarray, u_scale: np.ndarray) -> dict[str, np.ndarray]:
    """Return the fields of a profile that belong to its Kalman filter."""
    if isinstance(prior.operator, Network):
        return filter_variances(prior)
    if isinstance(prior.operator, Process):
        return process_profile.filter_variances(prior, scale)
    if has_noise_variances(prior):
        noise = Noise.from_arrays(prior.learned)
        sensor, process, start = noise.variance("sensor"), noise.process_variance, start_covariance(noise, scale)
    else:
        if model := prior.noise_model:
            _, _, loads, on_inputs = model.channels
            scale = np.concatenate([scale, u_scale[:on_inputs], y_scale[len(y_scale) - loads + on_inputs :]])
        sensor = prior.learned["noise"][: len(y_scale)] + (FLOOR * y_scale) ** 2
        process = PROCESS_NOISE[0] * (scale * prior.constants.get("h", 0.1)) ** 2
        start = np.diag(scale**2)
    return {"sensor_variance": sensor, "process_variance": process, "start_covariance": start}
