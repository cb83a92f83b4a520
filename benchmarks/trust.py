"""How far a model can be trusted: bands, plants outside the family, designed excitation and harsh data.

The sections can be run one at a time: python -m benchmarks.trust bands
"""

import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

import closedloop_envs
import metaici
from benchmarks.common import SIZES, options, prior, sources, spread, target
from closedloop_envs import ContinuousPlant, Delayed
from closedloop_envs.arrays import join
from metaici.protocols import lienard_fit, pendulum_rollouts

KINDS = ("cubic spring", "dead time", "double parameter")


def members(name: str, count: int, seed: int) -> list[dict[str, float]]:
    """Target plants, from seeds that no prior's sources have."""
    return closedloop_envs.sample_tasks(f"{name}-ClosedLoop-v0", count, seed=1000 + seed)


def noted(call: Callable[[], metaici.Model]) -> metaici.Model | None:
    """The model, whose notes repeat its warnings; None if it was refused."""
    try:
        return call()
    except ValueError:
        return None


def coverage(name: str, models: list[tuple[metaici.Model, dict[str, float]]]) -> tuple[np.ndarray, np.ndarray]:
    """For each model, the share of true outputs inside its band, and the band's width over their spread.

    The test input and y0 are those of a fresh noise-free episode, applied in open loop.
    """
    covered, widths = [], []
    for i, (model, member) in enumerate(models):
        (test,) = target(name, 1, 50_000 + i, noise=0.0, **member)
        low, high = model.band(test.u, y0=test.y[0], seed=i)
        covered.append(((low <= test.y) & (test.y <= high))[1:].mean())
        widths.append(np.mean((high - low) / test.y.std(axis=0)))
    return np.array(covered), np.array(widths)


def _report(name: str, models: list[tuple[metaici.Model, dict[str, float]]]) -> None:
    covered, widths = coverage(name, models)
    print(
        f"{name}: 90% bands cover {100 * np.mean(covered):.1f}% over {len(covered)} targets; "
        f"median width {100 * np.median(widths):.1f}% of the output's standard deviation",
        flush=True,
    )


def bands(args: Any) -> None:
    """Of models adapted from one episode."""
    for name in ("Lienard", "Pendulum", "Tanks"):
        models = []
        for seed in args.range:
            family = prior(name, seed, args.priors)
            for i, member in enumerate(members(name, 100 // args.seeds, seed), start=100 * seed):
                models.append((family.adapt(target(name, 1, i, **member), progress=False), member))
        _report(name, models)


def fit_bands(args: Any) -> None:
    """As `bands`, for models fitted alone on 10 episodes."""
    for name in ("Lienard", "Pendulum"):
        plants = enumerate(members(name, args.targets, args.range[0]))
        _report(name, [(metaici.fit(target(name, 10, i, **member), progress=False), member) for i, member in plants])


def altered(name: str, member: dict[str, float], kind: str | None, **settings: Any) -> gym.Env:
    """A member of the family, or a plant outside it."""
    if kind == "double parameter":  # Twice the top of the largest parameter's range.
        member = member | ({"c": 4.0} if name == "Lienard" else {"omega": 9.0})
    env = gym.make(f"{name}-ClosedLoop-v0", **member, **settings)
    core, plant = env.unwrapped, env.unwrapped.plant
    if kind == "dead time":
        plant = Delayed(plant, 2, 1, lambda x: -core.plant.dynamics(x, 0 * x[..., :1], **member)[..., 1:])
    elif kind == "cubic spring":
        plant = ContinuousPlant(
            lambda x, u: core.plant.dynamics(x, u, **member) - join(0 * u, x[..., :1] ** 3),
            dt=core.dt,
            order=2,
            ny=plant.ny,
        )
    return gym.wrappers.TimeLimit(core.with_plant(plant), env.spec.max_episode_steps)


def flags(args: Any) -> None:
    """A refusal counts as a flag."""
    for name in args.families:
        families = [prior(name, seed, args.priors) for seed in args.range]
        for kind, count in ((None, 200), *((kind, 30) for kind in KINDS)):
            flagged = []
            for i, member in enumerate(members(name, count, args.range[0])):
                episodes = metaici.collect(altered(name, member, kind), args.shots, seed=i)
                model = noted(lambda i=i, e=episodes, f=families: f[i % len(f)].adapt(e, progress=False))
                flagged.append(model is None or any("outside the family" in note for note in model.notes))
            print(f"{name}, {kind or 'inside'}: {100 * np.mean(flagged):.1f}% of {count} flagged", flush=True)


def versus_fit(args: Any) -> None:
    """Median open-loop FIT on 20 fresh noise-free episodes; a refused or diverging model scores 0."""
    for name in args.families:
        families = [prior(name, seed, args.priors) for seed in args.range]
        for outside in (False, True):
            for episodes in args.episodes:
                scores = []
                for i, member in enumerate(members(name, args.targets, args.range[0])):
                    kind = KINDS[i % 3] if outside else None
                    data = metaici.collect(altered(name, member, kind), episodes, seed=i)
                    test = metaici.collect(altered(name, member, kind, noise=0.0), 20, seed=50_000 + i)
                    u, y = (np.stack([getattr(e, signal) for e in test]) for signal in "uy")
                    calls = (families[i % len(families)].adapt, metaici.fit)
                    for model in [noted(lambda c=call, d=data: c(d, progress=False)) for call in calls]:
                        fits = 0 if model is None else metaici.fit_percent(y, model.simulate(u, y0=y[:, 0]))
                        scores.append(max(0.0, np.median(fits)))
                adapt, fit = np.reshape(scores, (-1, 2)).mean(axis=0)
                where = "outside" if outside else "inside"
                print(f"{name}, {where}, {episodes} episodes: adapt {adapt:.1f}, fit {fit:.1f}", flush=True)


def design(args: Any) -> None:
    """One 50-step episode of the pendulum from rest, with |r| <= 5. The error is the paper's open-loop NRMSE."""
    errors: dict[str, list[float]] = {}
    env = gym.make("Pendulum-ClosedLoop-v0")
    for seed in args.range:
        family, rng = prior("Pendulum", seed, args.priors), np.random.default_rng(seed)
        r = family.design_excitation(env.unwrapped.controller, 50, 5.0, y0=0.0, seed=seed)
        for draw in range(40):
            signals = {"designed": r}
            for hold in (1, 10):
                signals[f"random binary, held {hold}"] = np.repeat(rng.choice([-5.0, 5.0], (50 // hold, 1)), hold, 0)
            for label, signal in signals.items():
                y = [env.reset(seed=40 * seed + draw, options={"state": np.zeros(2)})[0]]
                y += [env.step(row)[0] for row in signal]
                episode = metaici.Episode(y, r=signal, dt=env.unwrapped.dt, controller=env.unwrapped.controller)
                errors.setdefault(label, []).append(pendulum_rollouts(family.adapt(episode)).nrmse.mean())
    for label, values in errors.items():
        print(f"{label}: NRMSE {spread(np.reshape(values, (args.seeds, -1)).mean(axis=1), 3)}")


def spiked(name: str, task: list[metaici.Episode], member: dict[str, float], noise: float, seed: int) -> list:
    """The same runs with 1% of the readings off by 10 to 50 times the noise. The controller acts on them too."""
    rng, plant = np.random.default_rng(seed), gym.make(f"{name}-ClosedLoop-v0", **member).unwrapped.plant
    r, controller = np.stack([e.r for e in task]), task[0].controller
    shape = (len(task), *task[0].y.shape)
    spikes = (rng.random(shape) < 0.01) * rng.choice([-1, 1], shape) * rng.uniform(10, 50, shape)
    x, y = plant.init(np.stack([e.y[0] for e in task])), noise * (rng.normal(size=shape) + spikes)
    for k in range(shape[1]):
        y[:, k] += plant.output(x)
        if k < r.shape[1]:
            x = plant.step(x, controller.step(x[:, :0], y[:, k], 0 * y[:, k], r[:, k])[1])
    return [metaici.Episode(y[i], r=r[i], dt=task[0].dt, controller=controller) for i in range(len(task))]


def harsh(args: Any) -> None:
    """The few-shot protocols with worse data, for sources and target alike."""
    for name in args.families:
        noise = {"Lienard": 0.03, "Pendulum": 0.01}[name]
        for label in ("10x noise", "1% outliers", "4 sources"):
            settings = {"noise": 10 * noise} if label == "10x noise" else {}
            scores, warned, refused = [], 0, 0
            for seed in args.range:
                tasks = sources(name, seed, (4, 16) if label == "4 sources" else SIZES[name], **settings)
                targets = [target(name, 1 if name == "Lienard" else 100, 4 * seed + i, **settings) for i in range(4)]
                if label == "1% outliers":
                    plants = closedloop_envs.sample_tasks(f"{name}-ClosedLoop-v0", len(tasks), seed=seed)
                    tasks = [spiked(name, task, plants[i], noise, 1000 * seed + i) for i, task in enumerate(tasks)]
                    targets = [spiked(name, task, {}, noise, 1000 * seed + 900 + i) for i, task in enumerate(targets)]
                family = metaici.meta_fit(tasks, seed=seed, progress=False)
                for data in targets:
                    shot = data if name == "Lienard" else metaici.sample_transitions(data, 200, seed=seed)
                    if (model := noted(lambda f=family, s=shot: f.adapt(s, progress=False))) is None:
                        refused += 1
                        continue
                    warned += any("assumed" not in note for note in model.notes)
                    scores.append(lienard_fit(model) if name == "Lienard" else pendulum_rollouts(model).nrmse.mean())
            figure = f"FIT {spread(scores)}" if name == "Lienard" else f"NRMSE {spread(scores, 3)}"
            print(f"{name}, {label}: {figure}; {warned} warned and {refused} refused of {4 * args.seeds}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", metaici.FitWarning)
    sections = {section.__name__: section for section in (bands, fit_bands, flags, versus_fit, design, harsh)}
    parser = options(__doc__)
    parser.add_argument("sections", nargs="*", default=list(sections), help=", ".join(sections))
    parser.add_argument("--first-seed", type=int, default=0, help="calibration used 10 and up")
    parser.add_argument("--shots", type=int, default=1, help="the episodes of each target in `flags`")
    parser.add_argument("--targets", type=int, default=20)
    parser.add_argument("--episodes", type=int, nargs="+", default=[1, 10, 100])
    parser.add_argument("--families", nargs="+", default=["Lienard", "Pendulum"])
    arguments = parser.parse_args()
    arguments.range = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    for section in arguments.sections:
        sections[section](arguments)
