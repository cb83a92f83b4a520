"""Whether the data settle a model: how far its frequency response varies over the posterior, where a loop acts."""

import numpy as np

from metaici._util.wording import duration, plain
from metaici.models.base import LearnedPlant
from metaici.models.linearization import mean_linear_plant
from metaici.operators.process.operator import Process

DRAWS = 32
# The response is unsettled if a quarter of the draws differ from it by more than this share of it. The rivals of a
# `Process` are weighted generously, so its draws may differ by more.
UNSETTLED, UNSETTLED_PROCESS = 0.25, 1 / 3


def response_spread(model: LearnedPlant) -> tuple[float, float]:
    """Return the largest upper quartile of |G_draw - G| / |G| over the band in which a loop acts, and its angle.

    The band spans the factor of 30 below 180 degrees of lag, or 5 for a nonlinear plant, whose slow response depends on
    the amplitude. With several channels, |.| is Frobenius's norm of the driven inputs' response, in the data's ranges.
    """
    profile, driven = model.profile, model.nu - model.disturbances
    units = np.ptp(profile.u_range, axis=0)[:driven] / np.ptp(profile.y_range, axis=0)[:, None]
    plant = mean_linear_plant(model)
    angles = plant.phase_crossover(int(profile.longest)) * np.geomspace(1 / (30 if model.operator.linear else 5), 1, 12)
    own = plant.response(angles)[..., :driven] * units
    draws = np.array([mean_linear_plant(draw).response(angles)[..., :driven] for draw in model.sample(DRAWS)])
    with np.errstate(all="ignore"):
        errors = np.linalg.norm(draws * units - own, axis=(2, 3)) / np.linalg.norm(own, axis=(1, 2))
        spread = np.quantile(errors, 0.75, axis=0)
    worst = np.nan_to_num(spread, nan=np.inf).argmax()
    return float(spread[worst]), float(angles[worst])


def unsettled(model: LearnedPlant) -> str:
    """Return a sentence on what the data leave open and which experiment would settle it, or an empty string."""
    if not model.has_posterior or model.operator.kind == "loop" or not model.nu:
        return ""
    spread, angle = response_spread(model)
    if spread <= (UNSETTLED_PROCESS if isinstance(model.operator, Process) else UNSETTLED):
        return ""
    period, factor = 2 * np.pi / angle * model.dt, min(np.nan_to_num(spread, nan=np.inf) / (UNSETTLED / 2), 30)
    size = f"{spread:.0%}" if spread < 3 else "several times its size"
    more = f"{plain(factor, 2)} times as large as in these data" if factor < 10 else "as large as the process permits"
    more += f", or {factor**2:.0f} times as many" * bool(factor < 3)
    return (
        f"The data do not settle the model: its response to u at periods near {duration(period)} is uncertain by "
        f"{size}. Step the setpoint or r up and down about every {duration(period / 2)}, with steps {more}."
    )
