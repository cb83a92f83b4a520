"""Tables 2 and 3 and figure 1 of the Meta-ICI paper: open-loop rollouts of the pendulum after 200 transitions."""

from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np

import metaici
from benchmarks.common import prior, sources, target
from benchmarks.paper import cell, kept, options, rebuilt, true_equations, write_table
from metaici import HybridMAML, SchurKoopman
from metaici._util import archive
from metaici.learners.contract import Job
from metaici.operators.weights import Weights
from metaici.protocols import Rollouts, pendulum_cases, pendulum_rollouts

VALIDATION = {"angles": (0.75, 1.5, 2.2), "steps": (0.75, 1.5, 2.6)}
# With an eighth held out, 64 are trained on.
SOURCES = (73, 1800)
# The paper's means, then its deviations, for the angle and the rate: four free quarters, then four of the steps.
PUBLISHED = {
    "paper: full data": (
        [0.1211, 0.2262, 0.2767, 0.3232, 0.0876, 0.3213, 0.1960, 0.1609],
        [0.1418, 0.2064, 0.2687, 0.3204, 0.1327, 0.4220, 0.6337, 0.8930],
        [0.0241, 0.0277, 0.0401, 0.0633, 0.0311, 0.1635, 0.0985, 0.0915],
        [0.0357, 0.0315, 0.0292, 0.0503, 0.0430, 0.1188, 0.1461, 0.1912],
    ),
    "paper: Fast Meta-ICI": (
        [0.1090, 0.2845, 0.3912, 0.3856, 0.0922, 0.2394, 0.2228, 0.2243],
        [0.1335, 0.2893, 0.3679, 0.4591, 0.1284, 0.3969, 0.7468, 0.9099],
        [0.0556, 0.1210, 0.1972, 0.1973, 0.0182, 0.1392, 0.01362, 0.1930],
        [0.0605, 0.1279, 0.1544, 0.2419, 0.0314, 0.0673, 0.1765, 0.3482],
    ),
}


@cache
def transitions(seed: int) -> list[metaici.Episode]:
    """The target's data. Seed 0 is for validation only."""
    return metaici.sample_transitions(target("Pendulum", 200, 2000 + seed), 200, seed=seed)


def validation_scores(form: Weights, thetas: list[np.ndarray]) -> np.ndarray:
    """The paper's score of each parameter vector: the NRMSE of the last quarter of the target's own rollouts."""
    stacked = {name: np.stack([form.unflatten(theta)[name] for theta in thetas]) for name in form.params}
    plant, (y0, u) = rebuilt(replace(form, params=stacked), transitions(0)), pendulum_cases(**VALIDATION)
    states = [plant.init(np.tile(y0, (len(thetas), 1, 1)))]
    with np.errstate(all="ignore"):
        for k in range(u.shape[1]):
            states.append(plant.step(states[k], u[:, k]))
    return np.array([Rollouts(_true(), y).nrmse[:, -1].mean() for y in plant.output(np.stack(states, axis=2))])


@cache
def _true() -> np.ndarray:
    return pendulum_rollouts(gym.make("Pendulum-OpenLoop-v0").get_wrapper_attr("plant"), **VALIDATION).true


@dataclass(frozen=True)
class TargetValidated(HybridMAML):
    """`fit` keeps the epoch with the paper's best validation score."""

    def select(self, weights: Weights, updates: int, errors: np.ndarray) -> np.ndarray:
        return validation_scores(weights, [weights.theta])


@dataclass(frozen=True)
class Recorded(HybridMAML):
    """Keeps every validated checkpoint, so that one run serves every way of choosing among them."""

    torch_start: bool = False
    folder: Path = field(default=Path(), repr=False)

    def meta_fit(self, first: Weights, tasks: list[list[metaici.Episode]], job: Job) -> Weights:
        return super().meta_fit(as_torch_starts(first) if self.torch_start else first, tasks, job)

    def select(self, weights: Weights, updates: int, errors: np.ndarray) -> np.ndarray:
        groups = {"params": weights.params, "constants": weights.constants, "learned": weights.learned}
        archive.write(
            self.folder / f"{updates}.safetensors",
            "snapshot",
            {},
            archive.prefixed(**groups) | {"learned/errors": errors},
        )
        return errors

    def checkpoints(self) -> dict[int, Weights]:
        """By their number of updates. It trains, or resumes, if the folder lacks any."""
        paths = {k: self.folder / f"{k}.safetensors" for k in range(self.updates, 0, -self.validate_every)}
        if not all(path.exists() for path in paths.values()):
            self.folder.mkdir(parents=True, exist_ok=True)
            run = self.folder / f"run-{self.updates}.safetensors"
            metaici.meta_fit(family(), operator=SchurKoopman(), learner=self, checkpoint=run)
        saved = {k: archive.read(path)[2] for k, path in paths.items()}
        names = ("params", "constants", "learned")
        return {k: Weights(SchurKoopman(), *(archive.group(saved[k], name) for name in names)) for k in saved}


@cache
def family() -> list[list[metaici.Episode]]:
    return sources("Pendulum", 0, SOURCES)


def path(start: Weights, seed: int, steps: int) -> list[np.ndarray]:
    """The parameters after 0 to `steps` steps on one seed's transitions."""
    return [thetas[0] for thetas, _ in HybridMAML().path(start, transitions(seed), steps, Job())]


def on_target(start: Weights) -> np.ndarray:
    """The paper's score after 0 to 19 steps on one draw of the target's transitions."""
    return validation_scores(start, path(start, 0, 19))


def recipes(name: str, checkpoints: dict[int, Weights], seeds: range) -> dict[str, list[Any]]:
    """The adapted plants, for each way of choosing a checkpoint and of adapting it."""
    choices = {
        "as printed": {k: on_target(start) for k, start in checkpoints.items()},
        "chosen on sources": {k: np.nan_to_num(w.learned["errors"], nan=np.inf) for k, w in checkpoints.items()},
    }
    plants = {}
    for label, scores in choices.items():
        best = min(scores, key=lambda k: scores[k].min())
        start, steps = checkpoints[best], int(scores[best].argmin())
        print(f"{name}, {label}: {best} updates, {steps} steps, score {scores[best].min():.3f}", flush=True)
        plants[f"{name}, {label}"] = [stepped(start, steps, seed) for seed in seeds]
    # This is what `HybridMAML` does by itself, from the choice on sources.
    converged = [rebuilt(HybridMAML().adapt(start, transitions(seed), Job()), transitions(seed)) for seed in seeds]
    return plants | {f"{name}, L-BFGS": converged}


def stepped(start: Weights, steps: int, seed: int) -> Any:
    return rebuilt(start.at(path(start, seed, steps)[-1]), transitions(seed))


def as_torch_starts(first: Weights) -> Weights:
    """With the layers and B uniform within 1 / sqrt(fan-in), as in `torch.nn.Linear`. A stays near I."""
    rng, layers = np.random.default_rng(0), [name for name in first.params if "coder" in name or name == "B"]
    drawn = {name: rng.uniform(-1, 1, first.params[name].shape) for name in layers}
    return replace(first, params=first.params | {name: p / p.shape[1] ** 0.5 for name, p in drawn.items()})


def scratch() -> Weights:
    """Random weights, with the inner rate of the recipe."""
    first = as_torch_starts(Weights.first(SchurKoopman(), [transitions(0)], 0))
    return replace(first, learned={"rates": np.array(HybridMAML().inner_rate)})


def full_data(seed: int, folder: Path) -> metaici.Model:
    def fitted(run: Path) -> metaici.Model:
        data, learner = target("Pendulum", 1600, 3000 + seed), TargetValidated(held_out=0)
        return metaici.fit(data, operator=SchurKoopman(), learner=learner, seed=seed, checkpoint=run)

    return kept(folder / f"pendulum-full-{seed}.safetensors", fitted)


def tables(rollouts: dict[str, list[Rollouts]], folder: Path) -> None:
    header = ["Method", *(f"{test} Q{quarter}" for test in ("Free", "Step") for quarter in "1234"), "Mean of both"]
    for state in (0, 1):
        rows = [
            [name, *map("{:.2f} ± {:.2f}".format, values[state], values[2 + state]), f"{np.mean(values[:2]):.3f}"]
            for name, values in PUBLISHED.items()
        ]
        for name, runs in rollouts.items():
            errors = np.array([run.nrmse for run in runs])
            cells = [cell(column, 2) for column in errors[..., state].reshape(len(runs), -1).T]
            rows.append([name, *cells, cell(errors.mean(axis=(1, 2, 3)), 3)])
        write_table(folder / f"table{2 + state}.md", header, rows)
    for name, runs in rollouts.items():
        theirs = np.array(PUBLISHED["paper: full data" if name == "full data" else "paper: Fast Meta-ICI"])
        ours = np.mean([run.nrmse for run in runs], axis=0).reshape(8, 2).T
        print(f"{name}: {np.sum(ours <= theirs[:2] + theirs[2:])} of 16 cells within one deviation or better")


def figure(rollouts: dict[str, list[Rollouts]], names: list[str], folder: Path) -> None:
    """The first seed, in the paper's two cases. The axes fit the true plant, so a bad run leaves them."""
    drawing, axes = plt.subplots(2, 2, sharex=True, layout="constrained", figsize=(9, 5))
    time = 0.05 * np.arange(200)
    for (state, test), panel in np.ndenumerate(axes):
        panel.plot(time, rollouts[names[0]][0].true[test, 2, :, state], color="0.75", lw=4, label="true plant")
        panel.set_ylim(np.mean(panel.get_ylim()) + 0.65 * np.ptp(panel.get_ylim()) * np.array([-1, 1]))
        for name in names:
            panel.plot(time, rollouts[name][0].predicted[test, 2, :, state], lw=1.2, label=name)
    for i in (0, 1):
        axes[0, i].set_title(("Free swing from 1.8 rad", "Step of u = 1.8 from rest")[i])
        axes[1, i].set_xlabel("time, s")
        axes[i, 0].set_ylabel(("angle, rad", "rate, rad/s")[i])
    drawing.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    drawing.savefig(folder / "figure1.png", dpi=110)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--updates", type=int, default=30_000, help="of meta-training; a multiple of 100")
    parser.add_argument("--no-full-data", action="store_true", help="leave out that row, which takes minutes a seed")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    seeds = range(1, args.seeds + 1)
    plants = {} if args.no_full_data else {"full data": [full_data(seed, args.out) for seed in seeds]}
    for name, folder in {"our start": "fast-meta-ici", "torch's start": "fast-meta-ici-torch"}.items():
        learner = Recorded(updates=args.updates, torch_start=name != "our start", folder=args.out / folder)
        plants |= recipes(name, learner.checkpoints(), seeds)
    plants["scratch"] = [stepped(scratch(), on_target(scratch()).argmin(), seed) for seed in seeds]
    plants["default method"] = [prior("Pendulum", seed - 1, args.priors).adapt(transitions(seed)) for seed in seeds]
    ranges = {"zeta": (0.05, 0.3), "omega": (0.5, 4.5)}
    plants["true equations"] = [true_equations("Pendulum", transitions(seed), **ranges) for seed in seeds]
    rollouts = {name: [pendulum_rollouts(plant) for plant in group] for name, group in plants.items()}
    tables(rollouts, args.out)
    shown = ("torch's start, as printed", "our start, L-BFGS", "full data", "default method")
    figure(rollouts, [name for name in shown if name in rollouts], args.out)


if __name__ == "__main__":
    main()
