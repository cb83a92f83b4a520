"""Checking the arguments of `simulate` and `simulate_loop`, and running them as batches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs.arrays import like
from closedloop_envs.checks import count
from closedloop_envs.controllers import check_controller, count_inputs, is_builtin
from closedloop_envs.controllers.purity import require_pure
from closedloop_envs.system import Controller, System
from metaici.data.arrays import is_constant, numbers
from metaici.data.checks import as_episodes
from metaici.data.disturbances import widened
from metaici.data.episode import Episode, same_controller
from metaici.learners.registry import is_built_in
from metaici.logs.table import MAX_ROWS
from metaici.models.base import LearnedPlant, plant_of
from metaici.systems.equilibria import engaged, holding_input
from metaici.systems.loops import Drive, run, unroll

History = Episode | Sequence[Episode] | None

# The estimator has long forgotten anything older than this many samples, and the dead time.
MEMORY = 2000


class LoopResponse(NamedTuple):
    """The result of a closed-loop simulation: the (T + 1, ny) outputs y and the (T, nu) inputs u."""

    y: np.ndarray
    u: np.ndarray


def simulate(model: LearnedPlant, u: ArrayLike, y0: ArrayLike | None, history: History, device: str) -> np.ndarray:
    """Simulate the plant in open loop under the inputs u, from y0 or from the end of a history, and return y."""
    inputs, alignment = _sequence("u", u, model.nu), model.operator.alignment
    plant, x, _ = start(model, y0, history, inputs[..., 0, :])
    (inputs, x), batched = _to_common_batch(u=(alignment.inputs(inputs), 2), start=(x, 1))
    y = _run(model, plant, x, Drive.open(inputs, model.ny), device).y
    return y if batched else y[0]


def simulate_loop(
    model: LearnedPlant,
    r: ArrayLike | None,
    setpoint: ArrayLike | None,
    steps: int | None,
    controller: Controller | None,
    y0: ArrayLike | None,
    history: History,
    device: str,
) -> LoopResponse:
    """Simulate the plant under a controller, from y0 or from the end of a history, and return y and u."""
    controller, profile = controller_of(model, controller), model.profile
    if controller is None:
        raise ValueError("The model was fitted on open-loop data. Pass the controller to close its loop with.")
    plant, x, past = start(model, y0, history)
    signals = _to_common_length(
        steps,
        r=(profile.r_rest if r is None else r, model.nu),
        setpoint=(profile.setpoint if setpoint is None else setpoint, model.ny),
    )
    (excitation, target, x), batched = _to_common_batch(r=(signals[0], 2), setpoint=(signals[1], 2), start=(x, 1))

    if past and setpoint is None:
        levels = np.stack([profile.setpoint if e.controller is None else e.setpoint[-1] for e in past])
        target = np.broadcast_to(levels[:, None], target.shape)
    if latency := model.operator.alignment.latency:  # Setpoints from before the start are still on their way.
        logged = [] if history is None else as_episodes(history)
        sent = [e.setpoint[np.arange(e.steps - latency, e.steps).clip(0)] for e in logged if e.controller is not None]
        early = np.stack(sent) if sent and len(sent) == len(logged) else target[:, :1]
        early = np.broadcast_to(early, (len(target), latency, model.ny))
        target = np.concatenate([early, target], axis=1)[:, :-latency]
    y, bias = plant.output(x), profile.r_rest if r is None else profile.r_mean
    if past and all(same_controller(episode.controller, controller) for episode in past):
        xc = np.stack([episode.replayed.xc[episode.steps] for episode in past])
        xc = np.broadcast_to(xc, (len(x), xc.shape[1]))
    elif past:
        u = np.stack([e.u[e.steps - 1] for e in past])  # A log may hold one more, which has yet to act.
        xc = engaged(controller, y, target[:, 0], u - bias + 0 * excitation[:, 0])
    else:
        u = holding_input(plant, x, profile)
        xc = engaged(controller, y, target[:, 0], u - bias)
    result = _run(model, plant, x, Drive.under(controller, xc, excitation, target), device)
    return result if batched else LoopResponse(result.y[0], result.u[0])


def controller_of(model: LearnedPlant, controller: Controller | None) -> Controller | None:
    """Return the given controller, checked and extended to the measured disturbances, or else the model's own."""
    if controller is None or same_controller(controller, model.controller):
        return model.controller
    driven = model.nu - model.disturbances
    if model.disturbances and count_inputs(controller, model.ny, driven) == driven:
        require_pure(controller, model.ny, driven)
        controller = widened(controller, model.ny, driven, model.disturbances)
    check_controller(controller, model.ny, model.nu, model.dt)
    require_pure(controller, model.ny, model.nu)
    return controller


def recheck_code(model: LearnedPlant) -> None:
    """Have a user's own operator compared with its compiled code again, since a global that it reads may change."""
    if not is_built_in("operator", model.operator):
        for equations in model.weights.traced.values():
            equations.check_next_uses()


def start(
    model: LearnedPlant, y0: ArrayLike | None, history: History, u0: np.ndarray | None = None
) -> tuple[System, np.ndarray, list[Episode]]:
    """Return the plant to simulate, its (n,) or (batch, n) initial state, and the history's episodes, if any.

    u0: the run's first input. Under feedthrough, the last y of an open-loop history has already answered it.
    """
    recheck_code(model)
    if history is not None:
        if y0 is not None:
            raise ValueError("Pass y0 or history, not both: a history's last y is where the run starts.")
        past = as_episodes(history, "history")
        model.signature.require(past[0], "history", "the model")
        alignment, rows = model.operator.alignment, MEMORY + len(model.profile.state_scale)
        past = [alignment(episode) for episode in past]
        records = [_recent(episode, rows) for episode in past]
        if alignment.feedthrough and u0 is not None and np.size(u0) in (model.nu, len(past) * model.nu):
            for episode, (_, u, _), last in zip(past, records, np.broadcast_to(u0, (len(past), model.nu)), strict=True):
                u[0, -1] = last if episode.controller is None else u[0, -1]
        x = np.concatenate([model.estimator.follow(*record) for record in records])
        return model.estimator.plant, (x[0] if isinstance(history, Episode) else x), past
    y = model.profile.y_mean if y0 is None else np.atleast_1d(numbers("y0", y0))
    y = y[:, None] if y.ndim == 1 and model.ny == 1 < len(y) else y
    if y.ndim > 2 or y.shape[-1] != model.ny or not y.size:
        raise ValueError(f"y0 must have shape ({model.ny},) or (batch, {model.ny}); got {y.shape}.")
    return model.plant, model.plant.init(y), []


def _recent(episode: Episode, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return (
        episode.y[None, -rows - 1 :],
        episode.u[None, : episode.steps][:, -rows:].copy(),
        episode.y_filled[None, -rows - 1 :],
    )


class _OnHost(NamedTuple):
    """Wraps a user's NumPy controller so that it can run beside a plant on a torch device."""

    controller: Controller

    def init(self, y0: Any, setpoint0: Any, u0: Any = None) -> Any:
        arrays = (a.cpu().numpy() if hasattr(a, "cpu") else a for a in (y0, setpoint0, u0))
        return like(self.controller.init(*arrays), y0)

    def step(self, xc: Any, y: Any, setpoint: Any, r: Any) -> tuple[Any, Any]:
        xc, u = self.controller.step(*(tensor.cpu().numpy() for tensor in (xc, y, setpoint, r)))
        return like(xc, y), like(u, y)


def _on_host(controller: Controller | None) -> Controller | None:
    return controller if controller is None or is_builtin(controller) else _OnHost(controller)


def _run(model: LearnedPlant, plant: System, x: np.ndarray, drive: Drive, device: str) -> LoopResponse:
    if device == "cpu":
        return LoopResponse(*run(plant, x, drive)[:2])
    import torch

    weights = model.weights
    system = weights.on_device(device, loaded=plant is not model.plant)
    plant = plant_of(weights, system, _on_host(model.controller), model.profile.setpoint)
    drive = drive._replace(controller=_on_host(drive.controller))
    return LoopResponse(*(signal.cpu().numpy() for signal in unroll(plant, torch.tensor(x, device=device), drive)[:2]))


def _sequence(name: str, value: ArrayLike, channels: int) -> np.ndarray:
    array = numbers(name, value)
    array = array[:, None] if array.ndim == 1 else array
    if array.ndim not in (2, 3) or array.shape[-1] != channels or 0 in array.shape[:-1]:
        raise ValueError(
            f"{name} must have shape (time, {channels}) or (batch, time, {channels}), with one row or more; "
            f"got {np.shape(value)}."
        )
    return array


def _to_common_length(steps: int | None, **signals: tuple[ArrayLike, int]) -> list[np.ndarray]:
    """Return the signals as arrays of one common length, with constants repeated."""
    arrays = {name: _sequence(name, *pair) for name, pair in signals.items() if not is_constant(*pair)}
    lengths = {name: array.shape[-2] for name, array in arrays.items()}
    lengths |= {} if steps is None else {"steps": count("steps", steps)}
    if lengths.get("steps", 0) > MAX_ROWS:
        raise ValueError(f"steps is {steps:,}, and the limit is {MAX_ROWS:,}. Simulate a shorter run.")
    if len(set(lengths.values())) != 1:
        raise ValueError(f"Give the run one length, by steps or by the rows of r or setpoint; got {lengths or 'none'}.")
    return [
        arrays[name] if name in arrays else np.full((max(lengths.values()), channels), numbers(name, value))
        for name, (value, channels) in signals.items()
    ]


def _to_common_batch(**arrays: tuple[np.ndarray, int]) -> tuple[list[np.ndarray], bool]:
    """Broadcast arrays to one batch axis, and return them and whether any of them was already batched.

    Each argument is a pair of an array and its number of axes when it is not batched.
    """
    sizes = {name: len(array) for name, (array, axes) in arrays.items() if array.ndim > axes}
    if len(set(sizes.values()) - {1}) > 1:
        raise ValueError(f"Batches must be of one size; got {sizes}.")
    batch = max(sizes.values(), default=1)
    return [
        np.broadcast_to(array, (batch, *array.shape[array.ndim - axes :])) for array, axes in arrays.values()
    ], bool(sizes)
