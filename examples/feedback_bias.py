"""Why the controller belongs in the fit: under feedback, a direct fit of u -> y stays wrong however long the log.

The plant is y = 0.3 / (z - 0.7) u + v under u = r - 2 y, with white r and a slow disturbance v.
"""

import argparse
import warnings

import matplotlib.pyplot as plt
import numpy as np
import scipy.signal

import metaici

POLE, GAIN, FEEDBACK = 0.7, 0.3, 2.0


def record(steps: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    r, v = rng.normal(size=steps), scipy.signal.lfilter([0.5 * np.sqrt(1 - 0.9**2)], [1, -0.9], rng.normal(size=steps))
    y = scipy.signal.lfilter([0, GAIN], [1, FEEDBACK * GAIN - POLE], r - FEEDBACK * v) + v
    return y, r - FEEDBACK * y, r


def error(episode: metaici.Episode) -> float:
    """Of the model's pulse response over 30 samples, relative to the true one."""
    model = metaici.fit(episode, operator=metaici.StateSpace(order=1, features=0, delay=0), progress=False)
    pulse, rest = (model.simulate(u, y0=0.0)[1:, 0] for u in (np.eye(30)[0], np.zeros(30)))
    true = GAIN * POLE ** np.arange(30)
    return float(np.linalg.norm(pulse - rest - true) / np.linalg.norm(true))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="stop at 20,000 samples, with one seed")
    short = parser.parse_args().short
    sizes, seeds = [2000, 6300, 20_000, 63_000, 200_000][: 3 if short else 5], range(1 if short else 5)
    errors = np.zeros((len(sizes), len(seeds), 2))
    warnings.simplefilter("ignore", metaici.FitWarning)  # The direct fit explains little, and says so.
    for i, steps in enumerate(sizes):
        for seed in seeds:
            y, u, r = record(steps, np.random.default_rng([steps, seed]))
            loop = metaici.Episode(y, u, r=r, dt=1, controller=metaici.Gain(FEEDBACK))
            errors[i, seed] = 100 * error(metaici.Episode(y, u, dt=1)), 100 * error(loop)
        print("{:>7} samples: direct {:.1f}%, in the loop {:.2f}%".format(steps, *errors[i].mean(axis=0)))

    figure, panel = plt.subplots(figsize=(6, 4), layout="constrained")
    for column, label in enumerate(["direct fit of u to y", "fit inside the known loop (default)"]):
        panel.loglog(sizes, errors[..., column].mean(axis=1), f"C{1 - column}o-", label=label)
        panel.fill_between(
            sizes, *np.percentile(errors[..., column], [0, 100], axis=1), color=f"C{1 - column}", alpha=0.2
        )
    panel.set(xlabel="samples", ylabel="error of the pulse response, %")
    panel.legend()
    figure.savefig("feedback_bias.png", dpi=110)


if __name__ == "__main__":
    main()
