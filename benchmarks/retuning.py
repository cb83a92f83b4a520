"""What `tune` and the verdict do on the true plants: of the seeded process loops, or of the two tanks."""

import argparse
import time
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import scipy.optimize
import scipy.signal

import metaici
from benchmarks import loops
from benchmarks.common import prior, spread, target
from benchmarks.mpc import run
from metaici.models.linearization import LinearPlant, frequency_response
from metaici.report.verdict import Evidence
from metaici.systems.equilibria import linear_part
from metaici.tuning.sensitivity import LinearLoop, Responses

DETUNED = metaici.PID(kp=0.1, ki=0.001, dt=3.0, limits=(0, 10))
EPISODES = 5


def _load_response(plant: loops.Plant, kp: float, ki: float) -> np.ndarray:
    """y after a unit step of load, under a PI with ki per sample."""
    b, a = plant.polynomials[:, 0, 0]
    b = np.append(np.zeros(int(plant.dead_times[0])), b)
    poles = np.polynomial.polynomial.polyadd(np.convolve([1, -1], a), np.convolve([kp + ki, -kp], b))
    return scipy.signal.lfilter(b, poles, np.eye(1, 60_000)[0])


def true_peak(plant: loops.Plant, pi: metaici.PID) -> float:
    """Ms of a PI on the true plant; infinite if its answer to a load does not fade."""
    kp, ki = pi.kp.item(), pi.ki.item() * pi.dt
    y = abs(_load_response(plant, kp, ki))
    return float(1 / abs(1 + plant.loop_gain(kp, ki)).min()) if y[-5000:].max() < 0.5 * y[:5000].max() else np.inf


def least_load_error(plant: loops.Plant, start: metaici.PID) -> float:
    """The least summed |error| after a load, of any PI with a true Ms of at most 1.6. The search begins at `start`."""

    def pi(logs: np.ndarray) -> tuple[float, float]:
        return start.kp.item() * np.exp(logs[0]), start.ki.item() * start.dt * np.exp(logs[1])

    def cost(logs: np.ndarray) -> float:
        return float(np.log(np.fmin(abs(_load_response(plant, *pi(logs))[:20_000]).sum(), 1e300)))

    margin = {"type": "ineq", "fun": lambda logs: abs(1 + plant.loop_gain(*pi(logs))).min() - 1 / 1.6}
    found = scipy.optimize.minimize(cost, [-0.3, -0.6], method="SLSQP", constraints=margin, options={"ftol": 1e-3})
    return float(np.exp(found.fun)) if found.success and found.fun < cost(np.zeros(2)) + 1 else np.nan


def process_loops(seeds: range) -> None:
    """One line for each loop, and then the totals."""
    rows = []
    for seed in seeds:
        loop, start = loops.draw(seed), time.process_time()
        error, peak, ratio, answer = np.inf, np.nan, np.nan, "No"
        try:
            model = metaici.fit(loop.episode, progress=False)
        except metaici.FitError:
            pass
        else:
            evidence, error = Evidence.of(model, loop.episode), loop.error(frequency_response(model, loop.angles))
            answer, pi = evidence.uses[0].answer, evidence.proposal and evidence.proposal.proposed
            if pi is not None and (peak := true_peak(loop.plant, pi)) < np.inf:
                own = abs(_load_response(loop.plant, pi.kp.item(), pi.ki.item() * pi.dt)).sum()
                ratio = own / least_load_error(loop.plant, pi)
        rows.append((error, peak, ratio, answer == "Yes", answer == "No"))
        figures = f"error {error:.0%}, true Ms {peak:.2f}, load error {ratio:.2f}, {answer}"
        print(f"{seed} {loop.label}: {figures}, {time.process_time() - start:.1f} s", flush=True)
    error, peak, ratio, yes, no = np.transpose(rows)
    good = error <= 0.1
    print(f"of {len(rows)}: refused {np.isnan(peak).sum()}, unstable {np.isinf(peak).sum()}, Ms over 2 {sum(peak > 2)}")
    print(f"median true Ms {np.nanmedian(peak):.2f}; median load error over the least {np.nanmedian(ratio):.2f}")
    print(f"Yes {yes.sum():.0f}, of which Ms over 2 {yes[peak > 2].sum():.0f}")
    print(f"within 10% {good.sum()}, of which Yes {yes[good].sum():.0f} and No {no[good].sum():.0f}")


def tanks(seeds: range, priors: Path | None) -> None:
    """The detuned PI loops, retuned on a model adapted from one episode under those same loops."""

    def cost(controller: metaici.PID, seed: int) -> float:
        env = gym.make("Tanks-ClosedLoop-v0", controller=controller)
        runs = [run(env, lambda _: (np.zeros(2), None), 1000 + EPISODES * seed + i) for i in range(EPISODES)]
        return np.mean([each.cost for each in runs])

    env, rows = gym.make("Tanks-ClosedLoop-v0"), []
    start = env.reset()[1]
    plant = linear_part(env.unwrapped.plant, start["state"], start["u"], np.ones(10))
    true = Responses.of([LinearPlant(*plant, np.zeros(2), start["state"], start["u"])], 2)
    for seed in seeds:
        model = prior("Tanks", seed, priors).adapt(target("Tanks", 1, seed, controller=DETUNED), progress=False)
        tuned = metaici.tune(model, DETUNED, seed=seed)
        before, after = cost(DETUNED, seed), cost(tuned, seed)
        rows.append((before, after, 100 * (1 - after / before), LinearLoop(true, tuned, np.ones(2)).peak[0]))
    for label, column in zip(("cost, detuned", "cost, retuned", "cut, %", "true Ms"), np.transpose(rows), strict=True):
        print(f"{label}: {spread(column, 2)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plants", choices=["loops", "tanks"])
    parser.add_argument("seeds", nargs=2, type=int, help="the first, and one past the last")
    parser.add_argument("--priors", type=Path, help="a folder that keeps the tanks' priors")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.plants == "loops":
        process_loops(range(*options.seeds))
    else:
        tanks(range(*options.seeds), options.priors)
