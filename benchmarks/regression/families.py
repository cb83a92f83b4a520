"""Sections on the simulated plants of the docs, under the protocols of the other benchmarks."""

from functools import cache

import gymnasium as gym
import numpy as np

import metaici
from benchmarks import common, mpc, new_families, trust
from benchmarks.common import target
from benchmarks.regression.figures import Figures, Trial, coverage, error, fit
from examples import feedback_bias
from metaici.protocols import lienard_fit, pendulum_rollouts

DRAWS = 10
prior = cache(common.prior)


def adapt(trial: Trial, name: str, seed: int, episodes: list[metaici.Episode]) -> metaici.Model:
    return prior(name, seed, trial.priors).adapt(episodes, progress=False)


def _alone(trial: Trial, name: str, seed: int) -> metaici.Model:
    model = metaici.fit(target(name, 10, seed), seed=seed, progress=False)
    trial.say(f"{name}, seed {seed}, fit: {model.operator}", *model.notes)
    return model


def lienard(trial: Trial) -> Figures:
    """Open-loop FIT."""
    adapted = [lienard_fit(adapt(trial, "Lienard", seed, target("Lienard", 1, seed))) for seed in trial.seeds]
    alone = [lienard_fit(_alone(trial, "Lienard", seed)) for seed in trial.seeds]
    trial.say("adapted", np.round(adapted, 2), "alone", np.round(alone, 2))
    return {"adapt, 1 episode: FIT": fit(adapted), "fit, 10 episodes: FIT": fit(alone)}


def pendulum(trial: Trial) -> Figures:
    """The paper's open-loop NRMSE."""
    cases = {
        "1 episode": lambda seed: target("Pendulum", 1, seed),
        "200 transitions": lambda seed: metaici.sample_transitions(target("Pendulum", 100, seed), 200, seed=seed),
    }
    models = {
        f"adapt, {label}": [adapt(trial, "Pendulum", s, data(DRAWS * s + i)) for s in trial.seeds for i in range(DRAWS)]
        for label, data in cases.items()
    }
    models["fit, 10 episodes"] = [_alone(trial, "Pendulum", seed) for seed in trial.seeds]
    figures = {}
    for label, group in models.items():
        errors = [pendulum_rollouts(model).nrmse.mean() for model in group]
        trial.say(label, np.round(errors, 3))
        figures[f"{label}: NRMSE"] = error(errors, 0.006)
    return figures


def family(name: str, trial: Trial) -> Figures:
    """FIT of the worst output, for a model adapted from one episode."""
    scores = [new_families.fits(name, adapt(trial, name, seed, target(name, 1, seed)), seed) for seed in trial.seeds]
    trial.say(*scores)
    return {f"{label}: FIT": fit([score[label].min() for score in scores]) for label in scores[0]}


def bias(trial: Trial) -> Figures:
    """The error of the pulse response under feedback and a slow disturbance, from 6,300 samples."""
    errors = []
    for seed in trial.seeds:
        y, u, r = feedback_bias.record(6300, np.random.default_rng([6300, seed]))
        known = metaici.Episode(y, u, r=r, dt=1, controller=metaici.Gain(feedback_bias.FEEDBACK))
        errors.append(
            [feedback_bias.error(feedback_bias.default_fit(log)) for log in (known, metaici.Episode(y, u, dt=1))]
        )
        trial.say(f"seed {seed}: with and without the controller", np.round(errors[-1], 1))
    known, unknown = np.transpose(errors)
    return {"with the controller: error, %": error(known, 1.0), "without it: error, %": error(unknown, 1.0)}


def bands(trial: Trial) -> Figures:
    """`Model.band` of members adapted from one episode."""
    figures = {}
    for name in ("Lienard", "Pendulum", "Tanks"):
        models = [
            (adapt(trial, name, seed, target(name, 1, i, **member)), member)
            for seed in trial.seeds
            for i, member in enumerate(trust.members(name, DRAWS, seed), start=100 * seed)
        ]
        covered, widths = trust.coverage(name, models)
        trial.say(name, "covered", np.round(covered, 2))
        figures |= {f"{name}: coverage, %": coverage(covered), f"{name}: width, %": error(100 * widths)}
    return figures


def regret(trial: Trial) -> Figures:
    """The extra cost of MPC with an adapted model over MPC with the true equations."""
    figures = {}
    for name, task in mpc.TASKS.items():
        costs, true = [], gym.make(f"{name}-OpenLoop-v0").unwrapped.plant
        for seed in trial.seeds:
            models = adapt(trial, name, seed, target(name, 1, seed)), true
            costs.append([mpc.controlled(name, model, seed, **task).cost for model in models])
            trial.say(f"{name}, seed {seed}: learned and true cost", np.round(costs[-1], 2))
        figures[f"{name}: regret, %"] = error([100 * (learned / best - 1) for learned, best in costs], 0.5)
    return figures
