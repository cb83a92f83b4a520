"""What a fit shows of where its data lay and how noisy they were, and how its model behaves beyond them."""

from dataclasses import replace

import numpy as np

from closedloop_envs.system import System
from metaici._util.differences import variation
from metaici.data.episode import Episode
from metaici.estimation.fit import Fit
from metaici.estimation.prediction import PredictionError
from metaici.estimation.residuals import FLOOR
from metaici.estimation.staging import follow
from metaici.estimation.windows import Table
from metaici.operators.scaling import pace
from metaici.systems.loops import Drive, run, split_delay
from metaici.systems.profile import Profile, data_range, leading, move_energy, operating_point, under_leading
from metaici.systems.stability import Loop

KEPT_STATES = 64
# The filter's process noise, as a share of the variance of each state's step. The first is the default.
PROCESS_NOISE = np.array([1e-2, 1e-6, 1e-4, 1.0, 1e2])


def data_fields(table: Table) -> dict[str, np.ndarray]:
    """Return the fields of a profile that follow from the data alone."""
    return operating_point(under_leading(table.episodes)) | {
        "y_range": data_range(table.y),
        "u_range": data_range(table.u),
        "y_mean": table.y.mean(axis=0),
        "u_mean": table.u.mean(axis=0),
        "longest": np.array(table.steps.max()),
        "excitation": move_energy(table.episodes),
    }


def settling_rows(episodes: list[Episode]) -> int:
    """Return about the number of samples in which the loop acts, and a state estimator settles."""
    return int(np.clip(round(2 / pace([episodes])), 10, 100))


def profile_of(plant: System, fit: Fit, tuned: bool = True) -> Profile:
    """Return the profile of a plant from its fit to whole episodes. With `tuned`, its Kalman filter is tuned."""
    (problem,), (core, dead_times) = fit.problems, split_delay(plant)
    table = problem.table
    episodes, z, error = table.episodes, problem.states(fit.weights[0]), problem.errors(fit.weights[0])
    u = np.concatenate([np.vstack([e.u, e.u[-1:]])[: len(e.y)] for e in episodes])
    if table.as_loop:
        z = np.hstack([z, np.concatenate([e.replayed.xc[: len(e.y)] for e in episodes])])
    loads = problem.noise.channels.loads if isinstance(problem, PredictionError) else 0
    known = np.flatnonzero(np.isfinite(z).all(axis=1))
    kept, n = known[np.linspace(0, len(known) - 1, KEPT_STATES).astype(int)], z.shape[1] - loads
    pairs = known[:-1][(np.diff(known) == 1) & (table.age[known[1:]] > 0)]
    queue = u[kept[:, None] + np.arange(-dead_times.max(initial=0), 0)].reshape(KEPT_STATES, -1)

    # Half the variance of the error's steps is that of its white part, which is the sensor's.
    steps = error[pairs + 1] - error[pairs]
    sensor = np.nansum(steps**2, axis=0) / np.maximum(2 * np.isfinite(steps).sum(axis=0), 1)
    moves = np.mean((z[pairs + 1] - z[pairs]) ** 2, axis=0)
    offsets = z[kept] - np.pad(core.init(table.y[kept]), ((0, 0), (0, loads))) if tuned else 0 * z[kept]
    covariance, own = offsets.T @ offsets / len(kept), under_leading(episodes)
    profile = Profile(
        **data_fields(table) | {"u_range": data_range(u), "u_mean": u.mean(axis=0)},  # A loop's table holds r for u.
        warmup=np.array(settling_rows(episodes) + dead_times.max(initial=0)),
        states=np.hstack([z[kept, :n], queue]),
        inputs=u[kept],
        state_scale=np.append(variation(z[known, :n]), np.resize(variation(u), queue.shape[1])),
        sensor_variance=sensor + (FLOOR * variation(table.y)) ** 2,
        process_variance=moves,
        start_covariance=covariance + 0.1 * np.diag(np.diag(covariance)),
    )
    # A fitted gain already does the work of the process noise, except against a plant that has changed.
    if fit.is_predictor or not tuned:
        return replace(profile, process_variance=moves * PROCESS_NOISE[0])
    return replace(profile, process_variance=moves * _best_share(profile, plant, own, fit.residuals.weighting[0]))


def _best_share(profile: Profile, plant: System, episodes: list[Episode], gain: np.ndarray) -> float:
    """Return the share in `PROCESS_NOISE` with which free runs from the estimated state follow the data best."""
    warmup = min(int(profile.warmup), max(e.steps for e in episodes) // 4)
    places = [(e, k) for e in episodes for k in range(0, e.steps - 3 * warmup, max(warmup, 1))]
    if warmup < 3 or not places:
        return float(PROCESS_NOISE[0])
    picks = np.unique(np.linspace(0, len(places) - 1, 16).astype(int))
    pieces = [e[k : k + 3 * warmup] for e, k in (places[i] for i in picks)] * len(PROCESS_NOISE)
    trials = replace(profile, process_variance=np.outer(np.repeat(PROCESS_NOISE, len(picks)), profile.process_variance))
    y, u, filled = (np.stack([getattr(p, name)[: 3 * warmup] for p in pieces]) for name in ("y", "u", "y_filled"))
    x = trials.filter(plant).follow(y[:, :warmup], u[:, :warmup], filled)
    with np.errstate(all="ignore"):
        simulated = run(plant, x, Drive.logged(pieces, warmup, 3 * warmup))
        y_error = np.where(np.isnan(y[:, warmup:]), 0.0, simulated.y[:, :-1] - y[:, warmup:])
        error = np.concatenate([y_error, simulated.u - u[:, warmup:]], axis=-1) * gain
        costs = np.nan_to_num((error**2).reshape(len(PROCESS_NOISE), -1).sum(axis=1), nan=np.inf, posinf=np.inf)
    return float(PROCESS_NOISE[costs.argmin() if costs.min() < 0.95 * costs[0] else 0])


def runs_away(fit: Fit) -> bool:
    """Return whether one plant's model diverges on its data, or its loop does when it runs on past them."""
    if fit.is_predictor and not fit.diverged:  # A predictor must find its way from a rough initial state.
        fresh = follow(fit.result, fit.table)
        if fresh.diverged or fresh.residuals.size > fit.residuals.size + 1:
            return True
    if fit.diverged or (controller := leading(fit.table.episodes).controller) is None:
        return is_fragile(fit)
    profile = profile_of(plant := fit.result.system, fit, tuned=False)
    return Loop(plant, controller, profile.setpoint, profile).diverges()


def is_fragile(fit: Fit) -> bool:
    """Return whether one plant's fit diverges, or follows its data only from initial states that are exact to 0.1%."""
    if fit.diverged:
        return True
    problem, ny = fit.problems[0], fit.problems[0].table.y.shape[1]
    states = problem.states(fit.weights[0])[:, : problem.order]
    nudged = replace(problem, starts=problem.starts + 1e-3 * variation(states[np.isfinite(states).all(axis=1)]))
    return not np.all(replace(fit, problems=[nudged]).residuals.loss[:ny] < 100 * fit.variation[:ny] ** 2)
