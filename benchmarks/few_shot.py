"""The default method on the two families of the Meta-ICI paper."""

import numpy as np

import metaici
from benchmarks.common import options, prior, spread, target, timed
from metaici.protocols import lienard_fit, pendulum_rollouts

DRAWS = 20


def lienard(priors: list[metaici.Prior]) -> None:
    cases = {
        "1 episode": (1, {}),
        "1 episode under Gain(1.5), which no source had": (1, {"controller": metaici.Gain(1.5)}),
        "3 episodes": (3, {}),
        "10 episodes": (10, {}),
    }
    for label, (episodes, settings) in cases.items():
        runs = [timed(p.adapt, target("Lienard", episodes, seed, **settings)) for seed, p in enumerate(priors)]
        fits, seconds = [lienard_fit(model) for model, _ in runs], np.median([s for _, s in runs])
        print(f"Lienard, {label}: FIT {spread(fits)}; adapt {1000 * seconds:.0f} ms")


def pendulum(priors: list[metaici.Prior]) -> None:
    cases = {
        "200 transitions": lambda seed: metaici.sample_transitions(target("Pendulum", 100, seed), 200, seed=seed),
        "1 episode": lambda seed: target("Pendulum", 1, seed),
    }
    for label, data in cases.items():
        runs = [timed(p.adapt, data(DRAWS * seed + draw)) for seed, p in enumerate(priors) for draw in range(DRAWS)]
        errors = np.reshape([pendulum_rollouts(model).nrmse.mean() for model, _ in runs], (len(priors), DRAWS))
        print(
            f"Pendulum, {label}: NRMSE {spread(errors.mean(axis=1), 3)}, worst draw {errors.max():.3f}; "
            f"adapt {1000 * np.median([s for _, s in runs]):.0f} ms"
        )


if __name__ == "__main__":
    args = options(__doc__).parse_args()
    for name, report in (("Lienard", lienard), ("Pendulum", pendulum)):
        report([prior(name, seed, args.priors) for seed in range(args.seeds)])
