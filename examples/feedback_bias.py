"""Why feedback must be allowed for: an output-error fit of u -> y stays wrong however long the log.

The plant is y = 0.3 / (z - 0.7) u + v under u = r - 2 y, with white r and a slow disturbance v.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import scipy.optimize
import scipy.signal

import metaici

POLE, GAIN, FEEDBACK = 0.7, 0.3, 2.0


def record(steps: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    r, v = rng.normal(size=steps), scipy.signal.lfilter([0.5 * np.sqrt(1 - 0.9**2)], [1, -0.9], rng.normal(size=steps))
    y = scipy.signal.lfilter([0, GAIN], [1, FEEDBACK * GAIN - POLE], r - FEEDBACK * v) + v
    return y, r - FEEDBACK * y, r


def error(pulse: np.ndarray) -> float:
    """Of a pulse response over 30 samples, in percent of the true one."""
    true = GAIN * POLE ** np.arange(30)
    return float(100 * np.linalg.norm(pulse - true) / np.linalg.norm(true))


def output_error_fit(y: np.ndarray, u: np.ndarray) -> np.ndarray:
    """The pulse response of the plant that follows y best under the logged u."""

    def misses(guess: np.ndarray) -> np.ndarray:
        return scipy.signal.lfilter([0, guess[1]], [1, -guess[0]], u) - y

    pole, gain = scipy.optimize.least_squares(misses, [POLE, GAIN], bounds=([-0.99, -9], [0.99, 9])).x
    return gain * pole ** np.arange(30)


def default_fit(episode: metaici.Episode) -> np.ndarray:
    model = metaici.fit(episode, operator=metaici.StateSpace(order=1, features=0, delay=0), progress=False)
    pulse, rest = (model.simulate(u, y0=0.0)[1:, 0] for u in (np.eye(30)[0], np.zeros(30)))
    return pulse - rest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="stop at 20,000 samples, with one seed")
    short = parser.parse_args().short
    sizes, seeds = [2000, 6300, 20_000, 63_000, 200_000][: 3 if short else 5], range(1 if short else 5)
    errors = np.zeros((len(sizes), len(seeds), 2))
    for i, steps in enumerate(sizes):
        for seed in seeds:
            y, u, _ = record(steps, np.random.default_rng([steps, seed]))
            errors[i, seed] = error(output_error_fit(y, u)), error(default_fit(metaici.Episode(y, u, dt=1)))
        print("{:>7} samples: output error {:.1f}%, metaici {:.2f}%".format(steps, *errors[i].mean(axis=0)))

    figure, panel = plt.subplots(figsize=(6, 4), layout="constrained")
    for column, label in enumerate(["output-error fit of u to y", "metaici.fit, not told of the controller"]):
        panel.loglog(sizes, errors[..., column].mean(axis=1), f"C{1 - column}o-", label=label)
        panel.fill_between(
            sizes, *np.percentile(errors[..., column], [0, 100], axis=1), color=f"C{1 - column}", alpha=0.2
        )
    panel.set(xlabel="samples", ylabel="error of the pulse response, %")
    panel.legend()
    figure.savefig("feedback_bias.png", dpi=110)


if __name__ == "__main__":
    main()
