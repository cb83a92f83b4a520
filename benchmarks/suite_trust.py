"""The default's bands, and `adapt` beside `fit`, on the benchmark: python -m benchmarks.suite_trust [FAMILY ...]

A band is the 90% band of a forecast, and covers a sample if the noise-free output lies inside it. The errors are those
of the benchmark's forecasts. `fit` is slow, so only the first few targets of each family get it.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np

import closedloop_envs
import metaici
from metaici.benchmarking.protocol import Target, Trial
from metaici.benchmarking.scoring import WORST, geometric_mean, relative_error


def coverage(model: metaici.Model, target: Target) -> float:
    """Return the share of the true samples that lie inside the bands of this target's forecasts."""
    u, y = (np.stack([getattr(forecast, name) for forecast in target.forecasts]) for name in ("u", "y"))
    low, high = model.band(u, history=[forecast.history for forecast in target.forecasts])
    return float(np.mean((low[:, 1:] <= y) & (y <= high[:, 1:])))


def error(learn, target: Target) -> float:
    """Return the benchmark's `error` of the model that `learn` makes of this target's shot."""
    try:
        model = learn(target.shot, progress=False)
    except metaici.FitError:
        return WORST
    predicted = np.stack([model.simulate(each.u, history=each.history)[1:] for each in target.forecasts])
    return relative_error(predicted, np.stack([forecast.y for forecast in target.forecasts]), target.noise)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=closedloop_envs.families())
    parser.add_argument("--fits", type=int, default=2, help="how many targets of each family get `fit`")
    parser.add_argument("--priors", type=Path, help="a folder that keeps each family's prior for the next run")
    parser.add_argument("--seed", type=int, default=0, help="draws the plants and their records")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in options.families:
        trial, path = Trial.of(name, options.seed), options.priors and options.priors / f"{name}.safetensors"
        prior = metaici.load(path) if path and path.exists() else metaici.meta_fit(trial.sources(), progress=False)
        if path and not path.exists():
            prior.save(path)
        targets = trial.targets("test")
        covered = np.mean([coverage(prior.adapt(target.shot, progress=False), target) for target in targets])
        adapted, alone = (
            geometric_mean(error(learn, target) for target in targets[: options.fits])
            for learn in (prior.adapt, metaici.fit)
        )
        kind = type(prior.operator).__name__
        print(f"{name:<16}{kind:<12}bands cover {covered:4.0%}; adapt {adapted:6.1%}, fit {alone:6.1%}", flush=True)


if __name__ == "__main__":
    main()
