"""Reduced models on six cases. Errors are relative Frobenius errors of full-state rollouts, averaged over test runs.

A  Burgers with fixed ends, beside the `opinf` package     D  shallow water, with the latitude as a parameter
B  Burgers with free ends, where "global" is wrong         E  the driven cavity, with an input and its pressure
C  the Lorenz system, with noise                           F  sparse recovery of a lossless MHD triad
"""

import argparse
import itertools
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import flows
from benchmarks.common import spread
from metaici import FitWarning
from metaici.reduced import POD, ReducedModel, fit_reduced, pod

TEST = [4, 8, 12]
TRAINING = [i for i in range(17) if i not in TEST]
HELD = [TRAINING.index(i) for i in (2, 6, 10, 14)]
SCALES = np.array([5, 10, 20, 50])


def error(predicted: np.ndarray, true: np.ndarray) -> float:
    """In percent. Infinite if a run diverges."""
    with np.errstate(all="ignore"):
        errors = np.linalg.norm(predicted - true, axis=(-2, -1)) / np.linalg.norm(true, axis=(-2, -1))
    return 100 * float(np.nan_to_num(errors.mean(), nan=np.inf, posinf=np.inf))


def floor(basis: POD, true: np.ndarray) -> float:
    return error(basis.lift(basis.project(true)), true)


def cpu_timed(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> tuple[Any, float]:
    start = time.process_time()
    return function(*arguments, **keywords), time.process_time() - start


def diverged(runs: np.ndarray) -> int:
    """How many runs grow tenfold or overflow."""
    with np.errstate(all="ignore"):
        norms = np.linalg.norm(runs, axis=-1)
    return int(np.sum(~(norms <= 10 * norms[:, :1]).all(axis=1)))


def burgers_row(label: str, training: np.ndarray, test: np.ndarray, **settings: Any) -> ReducedModel:
    """Fit on every second snapshot, and test on all."""
    model, seconds = cpu_timed(fit_reduced, training[:, ::2], dt=0.004, **settings)
    growth = np.linalg.eigvals(model.operators().A).real.max()
    print(
        f"  {label}: {error(model.simulate(test[:, 0], 500, dt=0.002), test):.2f}% "
        f"(floor {floor(model.basis, test):.2f}%) in {seconds:.2f} s; wH {model.regularisation[1]:.2g}; "
        f"top eigenvalue {growth:+.3g}; proved {model.certificate().proved}"
    )
    return model


def opinf_row(training: np.ndarray, test: np.ndarray, basis: POD, large: np.ndarray) -> None:
    """The same basis and held-out runs. Its two Tikhonov weights are chosen on a grid."""
    import opinf

    times, r = np.linspace(0, 1, 501), basis.rank

    def fitted(runs: np.ndarray, weights: tuple[float, float]) -> Any:
        states, rates = zip(
            *(
                opinf.ddt.UniformFiniteDifferencer(times[::2], "ord4").estimate(x.T)
                for x in basis.project(runs[:, ::2])
            ),
            strict=True,
        )
        solver = opinf.lstsq.TikhonovSolver(np.repeat(weights, [r, r * (r + 1) // 2]))
        return opinf.models.ContinuousModel("AH", solver=solver).fit(np.hstack(states), np.hstack(rates))

    def simulated(model: Any, starts: np.ndarray) -> np.ndarray:
        runs = np.full((len(starts), len(times), r), np.nan)
        with warnings.catch_warnings(action="ignore"):
            for run, start in zip(runs, basis.project(starts), strict=True):
                found = model.predict(start, times, rtol=1e-5).T
                run[: len(found)] = found
        return basis.lift(runs)

    def searched() -> tuple[float, float]:
        kept, held = np.delete(training, HELD, axis=0), training[HELD]
        grid = itertools.product([1e-3, 1e-1], 10 ** np.arange(-2, 2.1, 0.5))
        return min(grid, key=lambda weights: error(simulated(fitted(kept, weights), held[:, 0]), held))

    weights, search = cpu_timed(searched)
    model, seconds = cpu_timed(fitted, training, weights)
    print(
        f"  opinf {opinf.__version__}: {error(simulated(model, test[:, 0]), test):.2f}% in {seconds:.2f} s, after "
        f"{search:.1f} s of search; wH {weights[1]:.2g}; {diverged(simulated(model, large))} of 12 large starts diverge"
    )


def case_a(seeds: int) -> None:
    runs = flows.dirichlet()
    training, test = runs[TRAINING], runs[TEST]
    large = np.concatenate(SCALES[:, None, None] * test[:, 0])
    for label, stability in (("plain", "none"), ("lasMI", "local"), ("gasMI", "global")):
        model = burgers_row(label, training, test, rank=20, stability=stability, hold_out=HELD)
        print(f"    {diverged(model.simulate(large, 500, dt=0.002))} of 12 large starts diverge")
    burgers_row("gasMI at those weights", training, test, basis=model.basis, regularisation=model.regularisation)
    enriched = np.concatenate([training, flows.dirichlet(-1)[TRAINING], flows.dirichlet(0.5)[TRAINING]])
    held = [i + copy * len(training) for copy in range(3) for i in HELD]
    burgers_row("gasMI, enriched", enriched, test, basis=model.basis, hold_out=held)
    opinf_row(training, test, model.basis, large)


def case_b(seeds: int) -> None:
    runs = flows.neumann()
    classes = {"least squares": "none", "SLSI": "global"}, {"plain": "none", "lasMI": "local", "gasMI": "global"}
    for terms, named in zip(("linear", "quadratic"), classes, strict=True):
        for label, stability in named.items():
            with warnings.catch_warnings(action="ignore", category=FitWarning):
                model = burgers_row(
                    label, runs[TRAINING], runs[TEST], rank=21, terms=terms, stability=stability, hold_out=HELD
                )
            for note in model.notes:
                print(f"    {note}")


def recovery(model: ReducedModel, truth: list[dict[str, float]], names: list[str]) -> tuple[float, bool]:
    """The relative error of all the coefficients in percent, and whether the terms are exactly the true ones."""
    pairs = list(zip(model.coefficients(names), truth, strict=True))
    misses = [found.get(term, 0) - true.get(term, 0) for found, true in pairs for term in found | true]
    size = np.linalg.norm([value for true in truth for value in true.values()])
    return 100 * float(np.linalg.norm(misses) / size), all(found.keys() == true.keys() for found, true in pairs)


def case_c(seeds: int) -> None:
    names, starts = ["x", "y", "z"], np.array([[10.0, 10, -10], [100, -100, 100], [-500, 500, 500]])
    run = flows.polynomial(flows.LORENZ, names, np.array([-8.0, 7, 27]), 0.004, 5000)
    methods: dict[str, dict[str, Any]] = {"weak form": {}, "shooting": {"shooting": 50}, "sparse": {"sparse": True}}
    for noise, (label, settings) in itertools.product((0.1, 1.0), methods.items()):
        rows = []
        for seed in range(seeds):
            noisy = run + noise * np.random.default_rng(seed).normal(size=run.shape)
            model = fit_reduced([noisy], dt=0.004, stability="attractor", **settings)
            ball, tight = (model.certificate()[name].constants for name in ("trapping", "tight_trapping"))
            late = model.simulate(starts, 5000)[:, 1250:]
            offsets = late - ball["centre"]
            distance = np.sqrt(np.sum(offsets @ ball["lyapunov"] * offsets, axis=-1)).max(axis=1)
            trapped = np.sum(distance <= tight["radius"])
            rows.append(
                [*recovery(model, flows.LORENZ, names), trapped, ball["radius"], tight["radius"], late[..., 2].mean()]
            )
        miss, exact, trapped, radius, tight, height = np.transpose(rows)
        print(
            f"  noise {noise}, {label}: coefficients off by {spread(miss, 2)}%; exact terms {exact.sum():.0f}/{seeds}; "
            f"in the tight ball from t = 5 on {trapped.sum():.0f}/{3 * seeds}\n"
            f"    radius {spread(radius)}; tight radius {spread(tight, 2)} (true 38.8); mean z {spread(height)}"
        )


def case_d(seeds: int) -> None:
    latitudes = np.arange(8, 17) * np.pi / 48
    runs, mu = (
        np.stack([flows.shallow_water(x) for x in latitudes]),
        np.column_stack([np.sin(latitudes), np.cos(latitudes)]),
    )
    dependence = {"c": [(0, 1)], "A": [(), (0,), (1,), (0, 1), (1, 1)], "H": [(), (1,), (1, 1)]}
    for rank in (20, 30, 75):
        basis = pod(runs[::2, ::2], rank=rank)
        settings = {"basis": basis, "parameters": mu[::2], "dependence": dependence, "stability": "none"}
        model, seconds = cpu_timed(fit_reduced, runs[::2], dt=0.02, **settings)
        predicted = np.stack([model.simulate(runs[i, 0], 500, parameters=mu[i]) for i in (1, 3, 5, 7)])
        found, least = error(predicted, runs[1::2]), floor(basis, runs[1::2])
        print(f"  rank {rank}: {found:.3f}%, {found / least:.2f} x the floor of {least:.3f}%, in {seconds:.1f} s")


def case_e(seeds: int) -> None:
    drives = [(1, 0.3, 1), (0.8, 0.5, 2), (0.6, 0.4, 3), (0.9, 0.2, 4), (0.5, 0.5, 1.5), (0.7, 0.3, 2.5)]
    drives, t = [*drives, (0.75, 0.4, 1.75), (0.85, 0.3, 3.5)], 0.0125 * np.arange(481)
    lid = np.array([(1 - np.exp(-2 * t)) * (a + b * np.sin(w * t)) for a, b, w in drives])[..., None]
    states, pressures = map(np.stack, zip(*(flows.cavity(speeds[:, 0]) for speeds in lid), strict=True))
    basis = pod(states[:6, ::3], rank=12)
    print(f"  largest divergence of a mode: {max(np.abs(flows.divergence(mode)).max() for mode in basis.modes.T):.0e}")
    for stability in ("none", "global"):
        settings = {"basis": basis, "inputs": lid[:6], "outputs": pressures[:6], "stability": stability}
        model, seconds = cpu_timed(fit_reduced, states[:6], dt=0.0125, **settings)
        predicted, strong = (model.simulate(states[6:, 0], 480, size * lid[6:]) for size in (1, 20))
        found, least = error(predicted, states[6:]), floor(basis, states[6:])
        with np.errstate(all="ignore"):
            peaks = [np.linalg.norm(runs, axis=-1).max() for runs in (predicted, strong)]
        print(
            f"  {stability}: {found:.3f}%, {found / least:.2f} x the floor of {least:.3f}%, in {seconds:.1f} s; "
            f"pressure {error(model.outputs(predicted, lid[6:]), pressures[6:]):.2f}%; "
            f"peak {peaks[0]:.2f}, at 20 x the input {peaks[1]:.3g}"
        )
    print(f"  certified bound on the peak: {model.certificate()['input_gain'].constants['gain'] * lid[6:].max():.1f}")


def case_f(seeds: int) -> None:
    rows = []
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        runs = np.stack(
            [flows.polynomial(flows.MHD, flows.MHD_NAMES, x, 0.02, 2500) for x in rng.uniform(-0.5, 0.5, (3, 6))]
        )
        model = fit_reduced(runs + 0.01 * rng.normal(size=runs.shape), dt=0.02, sparse=True)
        rows.append(recovery(model, flows.MHD, flows.MHD_NAMES))
    miss, exact = np.transpose(rows)
    print(f"  exact terms {exact.sum():.0f}/{seeds}; coefficients off by {spread(miss, 2)}%")


if __name__ == "__main__":
    cases = {"A": case_a, "B": case_b, "C": case_c, "D": case_d, "E": case_e, "F": case_f}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--seeds", type=int, default=5, help="of the noise in C and F; the other cases have none")
    args = parser.parse_args()
    for name in args.cases:
        print(name, flush=True)
        cases[name](args.seeds)
