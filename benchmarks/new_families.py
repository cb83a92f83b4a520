"""FIT against noise-free outputs on CartPole and Tanks, with a model adapted from one closed-loop episode."""

import numpy as np

import metaici
from benchmarks.common import options, prior, spread, target

EPISODES = 20


def fits(name: str, model: metaici.Model, seed: int) -> dict[str, np.ndarray]:
    """The mean FIT of each output over fresh episodes of the true plant without noise, each run from its first y."""
    episodes = target(name, EPISODES, 1000 + seed, noise=0.0)
    y, u, r, setpoint = (np.stack([getattr(e, signal) for e in episodes]) for signal in ("y", "u", "r", "setpoint"))
    runs = {"closed loop": model.simulate_loop(r=r, setpoint=setpoint, y0=y[:, 0]).y}
    if name == "Tanks":  # The pole falls in open loop.
        runs["open loop"] = model.simulate(u, y0=y[:, 0])
    return {label: metaici.fit_percent(y, simulated).mean(axis=0) for label, simulated in runs.items()}


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("families", nargs="*", default=["CartPole", "Tanks"])
    args = parser.parse_args()
    for family in args.families:
        models = [prior(family, s, args.priors).adapt(target(family, 1, s), progress=False) for s in range(args.seeds)]
        scores = [fits(family, model, seed) for seed, model in enumerate(models)]
        for label in scores[0]:
            for i, column in enumerate(np.transpose([score[label] for score in scores])):
                print(f"{family}, {label}, y[{i}]: FIT {spread(column)}")
