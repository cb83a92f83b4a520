"""From snapshots to a certified reduced model."""

import warnings
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from closedloop_envs.checks import choice, count, positive
from metaici._util.errors import FitWarning
from metaici.data.arrays import numbers
from metaici.reduced.basis import POD, pod, require_rank
from metaici.reduced.field import Frame
from metaici.reduced.library import Library
from metaici.reduced.memory import MEMORY_GB, require_memory
from metaici.reduced.model import ReducedModel
from metaici.reduced.recipe import Recipe, Ridge
from metaici.reduced.regression import RidgeRegression, window_width
from metaici.reduced.runs import Run, alongside, parameter_rows, records
from metaici.reduced.selection import Search, check_class
from metaici.reduced.shooting import MOST_COEFFICIENTS, shoot

SPARSE_THRESHOLD = 0.02


def fit_reduced(
    states: Any,
    *,
    dt: float,
    inputs: Any = None,
    parameters: Any = None,
    rank: int | None = None,
    terms: str | list[str] = "quadratic",
    stability: Literal["none", "local", "global", "attractor"] = "global",
    sparse: bool | float = False,
    energy: float | None = None,
    centre: Any = False,
    basis: POD | None = None,
    constant: bool | None = None,
    dependence: int | dict[str, list[tuple[int, ...]]] = 1,
    outputs: Any = None,
    metric: Any = None,
    regularisation: float | tuple[float, float] | None = None,
    hold_out: list[int] | None = None,
    window: int | None = None,
    shooting: int | None = None,
    memory_gb: float = MEMORY_GB,
    seed: int = 0,
) -> ReducedModel:
    """Fit a stable low-order model to snapshots of a large state by operator inference, and return a `ReducedModel`.

    The model is dx/dt = c + A x + H(x, x) + B u in the POD coordinates x.

        model = metaici.reduced.fit_reduced(runs, dt=0.01, rank=8)

    states: a list of (time, n) arrays, one for each run.
    dt: the time between snapshots, in your own unit.

    inputs: a (time, nu) array for each run, with as many rows or one fewer. Row k is held over step k.
    parameters: a number or a vector for each run.
    rank, energy, centre, seed: as in `pod`; or pass its result as `basis`.
    terms: "linear" or "quadratic". "cubic", "quartic", "quintic", "sin", "cos", "tanh", or a list of these,
        fit without a certificate.
    stability: "none" is plain operator inference. "local" makes A stable. "global" also makes H preserve
        energy, so that every run decays. "attractor" traps every run in a ball with a learned centre.
    sparse: prune terms below 2% of their equation, or below this share.
    constant: whether c is fitted. By default it is for "attractor" and with centre=True.
    dependence: the degree of the operators in the parameters. Or, for each of "c", "A", "H" and "B", the
        products of parameters that multiply it, by index: [(), (0,), (0, 1)] is 1, mu[0] and mu[0] mu[1].
    outputs: a (time, p) array for each run, such as the pressure, regressed afterwards on the same terms.
    metric: the Lyapunov matrix Q: "identity", "learn", or an (r, r) matrix. By default a stable A gives it, or
        for an energy-preserving H it is the identity; up to order 10 it is learned if the data contradict that.
    regularisation: the ridge weights (wA, wH). By default they are chosen on held-out rollouts.
    hold_out: the indices of the runs on which they are chosen. By default every fourth.
    window: the steps over which the weak form averages. 1 is fourth-order differences. By default it suits
        the noise.
    shooting: refine the fit through the integrator, on rollouts of this many steps with free starts.
    memory_gb: a fit that would need more is refused.

    Gives a `FitWarning`, kept in the model's `notes`, if the data contradict the class or the model diverges.
    """
    snapshots, dt = records("states", states), positive("dt", dt)
    choice("stability", stability, "none", "local", "global", "attractor")
    if (shortest := min(snapshots, key=len)).shape[0] < 2:
        raise ValueError(f"Each run needs two snapshots or more; got shape {shortest.shape}. Arrays are (time, n).")
    given = [x[:, :0] for x in snapshots] if inputs is None else alongside("inputs", inputs, snapshots, (1, 0))
    measured = None if outputs is None else alongside("outputs", outputs, snapshots, (0,))
    mu, rows, n = parameter_rows(parameters, len(snapshots)), sum(map(len, snapshots)), snapshots[0].shape[1]
    threshold = SPARSE_THRESHOLD * sparse if isinstance(sparse, bool | np.bool_) else positive("sparse", sparse)
    if threshold >= 1:
        raise ValueError(f"sparse must be True, False or a share below 1; got {sparse}.")
    fixed, held = _ridge_weights(regularisation), _held_runs(hold_out, len(snapshots))
    constant = stability == "attractor" or centre is True if constant is None else constant

    def plan(order: int) -> Library:
        library = Library.of(order, given[0].shape[1], terms, bool(constant), dependence, mu)
        if library.count("c") and stability in ("local", "global") and not library.count("G"):
            raise ValueError(
                f'stability="{stability}" needs the equilibrium at the centre, so it has no constant term and no '
                'centre=True. Pass that equilibrium as centre, or use stability="attractor".'
            )
        require_memory(library, rows, "none" if library.count("G") else stability, threshold > 0, memory_gb)
        if shooting is not None and count("shooting", shooting, 2) and order * library.count() > MOST_COEFFICIENTS:
            raise ValueError(
                f"shooting fits up to {MOST_COEFFICIENTS} coefficients, and order {order} has "
                f"{order * library.count()}. Lower the rank, or leave shooting out: the weak form handles noise too."
            )
        return library

    plan(1 if rank is None else require_rank(rank, rows, n))
    basis = _basis(snapshots, basis, rank, energy, centre, seed)
    library, notes = plan(basis.rank), []
    if library.count("G") and stability != "none":
        notes.append(
            f'terms={terms!r} is richer than quadratic, so stability="{stability}" cannot be imposed. The model is '
            'not certified. Pass stability="none" to accept that.'
        )
        stability = "none"
    runs = [Run(basis.project(x), u[: len(x) - 1], row) for x, u, row in zip(snapshots, given, mu, strict=True)]
    if not any(np.ptp(run.x, axis=0).max() > 1e-12 * np.abs(run.x).max() for run in runs):
        raise ValueError("The states are constant in every run, so they show nothing of the dynamics.")
    width = window_width(runs, basis.reduces) if window is None else count("window", window)
    recipe = Recipe(library, runs, dt, stability, width, not basis.reduces, threshold, _frame(metric, basis.rank))
    search = Search(recipe, held, fixed)
    if isinstance(metric, str) and metric == "learn" and stability != "none":
        search = search.with_learned_metric()
    search, contradiction = check_class(search, may_learn=metric is None)

    dynamics, ridge = search.dynamics, recipe.ridge(search.regression, search.setting)
    if shooting is not None:
        dynamics = shoot(dynamics, search.recipe, ridge, shooting)
    notes += [contradiction] if contradiction else []
    if shooting is None and not search.training_error < 10:
        notes.append('The model diverges on its own data. Lower the rank, or use stability="attractor".')
    for note in notes:
        warnings.warn(note, FitWarning, stacklevel=2)
    names = library.columns[0]
    weights = (float(ridge[names == "A"].max()), float(ridge[names == "H"].max(initial=0)))
    model = ReducedModel(basis, dynamics, weights, notes=tuple(notes))
    return model if measured is None else _with_outputs(model, recipe, search.setting, given, measured)


def _basis(
    snapshots: list[np.ndarray], basis: Any, rank: int | None, energy: float | None, centre: Any, seed: int
) -> POD:
    if basis is None:
        return pod(snapshots, rank=rank, energy=energy, centre=centre, seed=seed)
    if not isinstance(basis, POD) or rank not in (None, basis.rank) or energy is not None or centre is not False:
        raise ValueError(f"basis must come from pod, and takes the place of rank, energy and centre; got {basis!r}.")
    return basis


def _with_outputs(
    model: ReducedModel, recipe: Recipe, setting: Ridge, inputs: list[np.ndarray], outputs: list[np.ndarray]
) -> ReducedModel:
    """Return the model with a readout y = readout regressors(x, u, mu), fitted by ridge regression to `outputs`."""
    library = model.readout_library
    rows = [
        library.regressors(library.terms(run.x[: len(u)], u), run.mu)
        for run, u in zip(recipe.runs, inputs, strict=True)
    ]
    regression = RidgeRegression(
        np.concatenate(rows), np.concatenate([y[: len(u)] for y, u in zip(outputs, inputs, strict=True)])
    )
    ridge = replace(recipe, library=library).ridge(regression, setting)
    return replace(model, readout=np.ascontiguousarray(regression.solution(ridge)))


def _ridge_weights(regularisation: Any) -> tuple[float, float] | None:
    if regularisation is None:
        return None
    weights = numbers("regularisation", regularisation)
    if weights.shape not in ((), (2,)) or weights.min() < 0:
        raise ValueError(f"regularisation must be a weight of 0 or more, or two: (wA, wH); got {regularisation!r}.")
    return float(weights.flat[0]), float(weights.flat[-1])


def _held_runs(hold_out: Any, runs: int) -> list[int] | None:
    if hold_out is None:
        return None
    indices = set(np.ravel(hold_out).tolist())
    if not indices or not indices < set(range(runs)):
        raise ValueError(f"hold_out must list some, but not all, of the runs 0 to {runs - 1}; got {hold_out!r}.")
    return sorted(map(int, indices))


def _frame(metric: Any, order: int) -> Frame | None:
    if metric is None or isinstance(metric, str):
        return Frame.of(np.eye(order)) if choice("metric", metric, None, "identity", "learn") == "identity" else None
    q = numbers("metric", metric)
    if q.shape != (order, order) or not np.allclose(q, q.T) or np.linalg.eigvalsh(q)[0] <= 0:
        raise ValueError(f"metric must be a symmetric positive definite matrix of shape {(order, order)}; got {q}.")
    return Frame.of(q)
