"""The defaults beside N4SID on open-loop records of linear plants: python -m benchmarks.disturbed [FIRST LAST]

Each plant has up to 3 inputs, 5 outputs and 8 states, and slow disturbances that move its outputs together. The error
is that of a free run against the undisturbed output, as a share of its deviation. N4SID (`nfoursid`) has the order and
depth that suit the test best.
"""

import argparse
import time
import warnings

import numpy as np
import scipy.linalg
import scipy.signal

import metaici
from benchmarks.field import n4sid
from benchmarks.regression.records import WARMUP, forecast


def records(seed: int) -> tuple[metaici.Episode, metaici.Episode]:
    """One to fit, and one with no disturbance and no noise."""
    rng = np.random.default_rng(seed)
    nu, ny = [(1, 1), (2, 1), (1, 2), (2, 2), (3, 3), (2, 4), (3, 5)][seed % 7]
    blocks = []
    for _ in range(rng.integers(2, 5)):
        pole = np.exp(-np.exp(rng.uniform(np.log(0.02), np.log(0.7))) * (1 + 1j * rng.uniform(0, 3)))
        blocks.append([[pole.real, pole.imag], [-pole.imag, pole.real]] if rng.random() < 0.4 else [[abs(pole)]])
    a = scipy.linalg.block_diag(*blocks)
    b, c = rng.normal(size=(len(a), nu)) * (1 - np.sum(a**2, axis=1))[:, None] ** 0.5, rng.normal(size=(ny, len(a)))
    hold, rows = rng.integers(1, 8), rng.integers(500, 1500)

    def run() -> tuple[np.ndarray, np.ndarray]:
        u = np.repeat(rng.choice([-1.0, 1.0], (rows, nu)) * rng.uniform(0.7, 1, (rows, nu)), hold, axis=0)[:rows]
        return scipy.signal.dlsim((a, b, c, np.zeros((ny, nu)), 1), u)[1], u

    (y, u), test = run(), run()
    pole, sources = 1 - np.exp(rng.uniform(np.log(0.003), np.log(0.1))), rng.integers(1, ny + 1)
    slow = scipy.signal.lfilter([1], np.poly([pole, rng.uniform(0, 0.9)]), rng.normal(size=(rows, sources)), axis=0)
    slow = (slow - slow.mean(axis=0)) @ rng.normal(size=(sources, ny))
    share, noise = np.exp(rng.uniform(np.log([0.1, 0.01]), np.log([0.6, 0.1])))
    y = y + y.std(axis=0) * (share * slow / slow.std(axis=0) + noise * rng.normal(size=y.shape))
    return metaici.Episode(y, u, dt=1.0), metaici.Episode(*test, dt=1.0)


def error(miss: np.ndarray, test: metaici.Episode) -> float:
    return float(np.nan_to_num(np.mean(np.sqrt(np.mean(miss**2, axis=0)) / test.y.std(axis=0)), nan=np.inf))


def trial(seed: int) -> tuple[float, float, metaici.Model]:
    """The default's error, its CPU seconds, and its model."""
    train, test = records(seed)
    start, model = time.process_time(), metaici.fit(train, progress=False)
    seconds = time.process_time() - start
    return error(forecast(model, test, 0, WARMUP, len(test)), test), seconds, model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[0, 14])
    warnings.simplefilter("ignore")
    found = []
    for number in range(*parser.parse_args().seeds):
        (train, test), (miss, cpu, model) = records(number), trial(number)
        found.append((miss, min(error(predict(test) - test.y[WARMUP:], test) for predict in n4sid(train))))
        print(f"{number}: {miss:.1%} in {cpu:.1f} s; N4SID {found[-1][1]:.1%}; {model.operator}", flush=True)
    print("geometric mean {:.1%}; N4SID {:.1%}".format(*np.exp(np.log(found).mean(axis=0))))
