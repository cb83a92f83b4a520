"""From fitted weights to a `Model`, or to a refusal: no diverging model is handed out as a success."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from metaici._util.errors import ADVICE, FitError, FitWarning
from metaici.data.checks import Signature
from metaici.data.episode import Episode
from metaici.data.excitation import REMEDY, UNEXCITED
from metaici.estimation.staging import followed, fragile
from metaici.models.model import Model
from metaici.models.simulation import plant_of
from metaici.operators.contract import Weights
from metaici.systems.profile import Profile, leading
from metaici.systems.stability import Loop

# Below this FIT on its own data, a model comes with a warning.
POOR_FIT = 25.0
ASSUMED = "u was not logged: the controller's law was assumed."


def accept(
    weights: Weights, task: list[Episode], known_doubts: Sequence[str] = (), earlier: Model | None = None
) -> Model:
    """The model, after simulating it on its data and beyond them. `earlier` is the one that these data update."""
    if not np.isfinite(weights.theta).all():
        raise FitError(f"The fit ended with weights that are not finite. {ADVICE}")
    fit, last = followed(weights, task, noise=weights.learned.get("noise")), leading(task)
    spread = fit.variation[: last.ny] if earlier is None else np.ptp(earlier.profile.y_range, axis=0) / 4
    if last.ny > 10:  # In a field some points hardly move, so each is judged against a typical one.
        spread = np.maximum(spread, np.median(spread))
    error = np.sqrt(fit.residuals.variance[: last.ny]) / spread
    if fit.diverged or not error.max() < 10 or (last.controller is None and fragile(fit)):
        raise FitError(f"The fitted model diverges when it is simulated on its own data. {ADVICE}")
    plant = plant_of(weights, last.controller, last.setpoint[0])
    profile = Profile.of(plant, fit) if earlier is None else earlier.profile.extended(task, earlier.controller)
    model = Model(weights, Signature.of(last), last.controller, profile, (), last.names, last.disturbances)

    doubts = list(known_doubts)
    if (worst := 100 * (1 - error.max())) < POOR_FIT:
        if any(doubt.startswith(UNEXCITED) for doubt in doubts):
            raise FitError(f"Neither r nor the setpoint varies and y is mostly noise, so there is no model. {REMEDY}")
        doubts.append(f"The model explains little of y[:, {error.argmax()}]: FIT {worst:.0f} on its own data. {ADVICE}")
    if last.controller is not None:
        loop = Loop(plant, last.controller, model.profile.setpoint, model.profile)
        if loop.diverges() and not (last.referenced and loop.nears_setpoint()):
            raise FitError(
                f"The fitted model's closed loop diverges when it runs on past the data. {ADVICE} "
                "If the real loop is unstable too, record under a controller that stabilises it."
            )
        if loop.spectral_radius > 1 + 1e-6:
            doubts.append(
                f"The model's closed loop is unstable at its equilibrium (spectral radius "
                f"{loop.spectral_radius:.5f}), though it stays bounded. Trust it only if the real loop hunts too."
            )
    for doubt in doubts:
        warnings.warn(doubt, FitWarning, stacklevel=3)
    # Further data may settle an earlier doubt, but cannot undo an assumption.
    assumed = any(e.u_assumed for e in task) or (earlier is not None and ASSUMED in earlier.notes)
    return replace(model, notes=(*[ASSUMED] * assumed, *doubts))
