"""From a search to a decision: new gains, the present ones, or none."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from closedloop_envs.controllers import BuiltinController, Cascade
from metaici._util.wording import duration
from metaici.control.measured import narrowed
from metaici.tuning.search import Found, Tuner, gains_of

# New gains must lower the cost by this much, which is about this share of the error.
WORTH_A_CHANGE = 0.02
# An inner loop keeps this share of its best gains while the outer loop is tuned, which needs a little of its margin.
INNER_SHARE = 0.8


class Retuning(NamedTuple):
    """The result of a search for new gains.

    `controller` is None if no gains are safe. `advice` says why, or why gains were kept or held back.
    """

    controller: Any
    kept: bool
    advice: str


def retune(tuner: Tuner, start: Any, present: Any, near: bool = False) -> Retuning:
    """Return better gains for `start`, or keep those of `present`.

    present: the controller that runs now, or None if there is none or if it has terms that are not wanted. Where it
        keeps the margin on the model, nothing of a higher cost replaces it. Where the log was recorded under it, it
        also stays if no gains keep the margin.
    near: `start` is a good guess.
    """
    model, allowed = tuner.scenarios.model, tuner.request.max_sensitivity
    logged = narrowed(model.controller, model)
    found = (
        _cascade(tuner, start, logged) if isinstance(start, Cascade) else tuner.search(start, near=near, also=[logged])
    )
    if near and not found.safe:
        found = tuner.search(start)
    if present is not None:
        margin, has_run = tuner.margin(present), _same_gains(present, logged)
        within = margin.model >= 1 / allowed and (has_run or margin.posterior > 0)
        if within and not (found.safe and found.cost < tuner.cost(present) - WORTH_A_CHANGE):
            return _unless_better(tuner, start, present, found)
        if has_run and not found.safe:
            return Retuning(present, True, f"The present gains are kept. {_why_unsafe(tuner, found, margin.model)}")
    if not found.safe:
        return Retuning(None, False, _why_unsafe(tuner, found, None))
    if not _is_held_back(found, allowed):
        return Retuning(found.controller, False, "")
    margin = found.margin
    cause = "could hide a resonance or a lag" if margin.hidden < margin.posterior else "leave the model uncertain"
    held = f"The gains are held back, to Ms {1 / margin.model:.2f} on the model, as the data {cause}."
    return Retuning(found.controller, False, f"{held} {_experiment(tuner, found.controller)}")


def _unless_better(tuner: Tuner, start: Any, present: Any, found: Found) -> Retuning:
    """Keep present gains that hold the margin on the model, and that the gains which were `found` do not beat.

    If the present gains lack that margin on the posterior, others need only be as robust there as they are.
    """
    allowed, margin = tuner.request.max_sensitivity, tuner.margin(present)
    if min(margin) >= 1 / allowed and not _is_held_back(found, allowed):
        return Retuning(present, True, f"The present gains are kept: no others do better at Ms {allowed:g}.")
    if 0 < min(margin) < 1 / allowed:
        found = tuner.search(start, enough=margin)
        if found.safe and found.cost < tuner.cost(present) - WORTH_A_CHANGE:
            reason = "The data leave the model uncertain, so the gains are only as robust to that as the present ones."
            return Retuning(found.controller, False, f"{reason} {_experiment(tuner, found.controller)}")
    reason = "The present gains are kept: the data allow no better ones with certainty."
    return Retuning(present, True, f"{reason} {_experiment(tuner, found.controller)}")


def _cascade(tuner: Tuner, start: Cascade, logged: Any) -> Found:
    """Tune the inner loop on its own, then the outer loop around it, and last refine both together.

    Where that fails, as it does if only the outer loop can stabilise the plant, both are tuned at once.
    """
    ny = tuner.scenarios.model.ny
    inner, gains = start.inner_output % ny, gains_of(start.inner)
    # The inner process does not see the poles of the outer one, which may integrate.
    plants = [plant._replace(lag=0 * plant.lag) for plant in tuner.uncertainty.plants]
    alone = Tuner(tuner.scenarios.of_inner_loop(inner), replace(tuner.uncertainty, plants=plants), tuner.request)
    alone = alone.asking(focus="load")
    first = alone.search(start.inner.replace(**{name: k.item() * np.eye(ny)[inner] for name, k in gains.items()}))
    if first.safe:
        tuned = {
            name: np.reshape(INNER_SHARE * k[inner], gains[name].shape)
            for name, k in gains_of(first.controller).items()
        }
        both = tuner.search(start.replace(inner=start.inner.replace(**tuned)), "outer.", also=[logged])
        if both.safe:
            return tuner.search(both.controller, near=True)
    return tuner.search(start, also=[logged])


def _same_gains(a: BuiltinController, b: Any) -> bool:
    """Return whether b is a controller of the same kind as a, with the same gains to within 1%."""
    if type(a) is not type(b):
        return False
    pairs = [(gain.ravel(), np.ravel(gains_of(b).get(name, ()))) for name, gain in gains_of(a).items()]
    return all(ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=0.01, atol=0) for ours, theirs in pairs)


def _is_held_back(found: Found, allowed: float) -> bool:
    """Return whether the uncertainty has kept the gains well short of the margin that the model alone would allow."""
    return min(found.margin) < 1 / (1 + 0.6 * (allowed - 1)) < found.margin.model


def _why_unsafe(tuner: Tuner, found: Found, logged_margin: float | None) -> str:
    """Return why no gains keep the margin. `logged_margin` is that of the logged gains, where those are the start."""
    margin, head = found.margin, f"No gains were found with max_sensitivity <= {tuner.request.max_sensitivity:g}"
    if margin.model > 0 and min(margin) < 0.8 * margin.model:
        return f"{head} for all the plants that the data allow. {_experiment(tuner, found.controller)}"
    if margin.model > 0:
        return f"{head}; the most robust had {1 / min(margin):.3g}. Raise it, or use a controller with more terms."
    if logged_margin is not None:
        return (
            "The model is unstable under them, and under all others that were tried. If the logged loop ran stably, "
            "the model is wrong: record larger steps of the setpoint, and fit again."
        )
    return f"{head}; on this model, none with these signs and terms was stable. Check the signs, or add terms."


def _experiment(tuner: Tuner, controller: BuiltinController) -> str:
    """Return the experiment that would teach most where the uncertainty leaves this controller the least margin."""
    half_period = np.pi / tuner.uncertainty.weakest(tuner.uncertainty.loops(controller)) * tuner.scenarios.model.dt
    pause = duration(float(f"{half_period:.2g}"))
    return (
        f"To allow more, record abrupt steps of the setpoint, up and down about every {pause} "
        "and as large as the process permits, and fit again."
    )
