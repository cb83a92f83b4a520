"""The default settings on four measured plants: python -m benchmarks.measured FOLDER [SET ...]

FOLDER holds peltier_pid, emps, qube_pendulum and go2_joints, as docs/reference/accuracy.md describes them.
"""

import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np

import metaici
from benchmarks import datasets
from benchmarks.common import options, timed
from examples import qube_pendulum
from metaici.models.evaluation import Evaluation


def fitted(episodes: list[metaici.Episode], seed: int) -> metaici.Model:
    model, seconds = timed(metaici.fit, episodes, seed=seed, progress=False)
    print(f"  seed {seed}, {seconds:.0f} s: {model.operator}", *model.notes, flush=True)
    return model


def peltier(folder: Path, seed: int) -> dict[str, float]:
    runs = datasets.peltier(folder / "peltier_pid")
    model, tests = fitted([runs[16]], seed), [runs[i] for i in range(5, 21) if i != 16]
    rest, warm = (model.evaluate(tests, warmup=warmup) for warmup in (0, 100))

    def in_celsius(score: Evaluation) -> float:
        pairs = [map(datasets.celsius, (run.episode.y[run.warmup :], run.y_open_loop)) for run in score.runs]
        return np.median([metaici.fit_percent(*pair) for pair in pairs])

    return {
        "open loop, from rest": in_celsius(rest),
        "open loop, warm": in_celsius(warm),
        "closed loop, from rest": np.median([model.evaluate(test, warmup=0).fit_y[0] for test in tests]),
        "u, from rest": np.median([model.evaluate(test, warmup=0).fit_u[0] for test in tests]),
    }


def emps(folder: Path, seed: int) -> dict[str, float]:
    train, test = datasets.emps(folder / "emps")
    score = fitted([train], seed).evaluate(test, warmup=0)
    return {"open loop": -np.inf if score.fit_open_loop is None else score.fit_open_loop[0], "u": score.fit_u[0]}


def qube(folder: Path, seed: int, count: int = 3) -> dict[str, float]:
    episodes = qube_pendulum.read_episodes(folder / "qube_pendulum")
    model = fitted(episodes[:count], seed)
    scores = [model.evaluate(test) for test in episodes[qube_pendulum.FIRST_TEST_EPISODE :]]
    arm, pendulum, voltage = np.median([[*score.fit_y, *score.fit_u] for score in scores], axis=0)
    pole = qube_pendulum.fastest_growth(model)
    return {"arm": arm, "pendulum": pendulum, "voltage": voltage, "pole": pole}


def qube28(folder: Path, seed: int) -> dict[str, float]:
    return qube(folder, seed, 28)


def go2(folder: Path, seed: int, legs: Iterable[int] = range(4)) -> dict[str, float]:
    """Each leg is left out in turn. A refused model scores minus infinity."""
    joints, scores = datasets.go2(folder / "go2_joints"), {"adapted": [], "from scratch": [], "another leg": []}
    for leg in legs:
        others = [[joint[:3200]] for i, joint in enumerate(joints) if i // 3 != leg]
        prior = metaici.meta_fit(others, seed=seed, progress=False)
        for i in range(3 * leg, 3 * leg + 3):
            shot, alike = joints[i][220:420], joints[(i + 6) % 12][:3200]
            for label, data in zip(scores, (shot, shot, alike), strict=True):
                try:
                    model = prior.adapt(data) if label == "adapted" else metaici.fit(data, seed=seed, progress=False)
                    scores[label].append(model.evaluate(joints[i][3200:]).fit_y[0])
                except metaici.FitError:
                    scores[label].append(-np.inf)
    found = {label: np.median(values) for label, values in scores.items()}
    return found | {f"{label}, worst": min(values) for label, values in scores.items()}


if __name__ == "__main__":
    sets = {function.__name__: function for function in (peltier, emps, qube, qube28, go2)}
    parser = options(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sets", nargs="*", default=list(sets), help=", ".join(sets))
    args = parser.parse_args()
    warnings.simplefilter("ignore", metaici.FitWarning)
    for name in args.sets:
        results = [sets[name](args.folder, seed) for seed in range(args.seeds)]
        for label in results[0]:
            values = [result[label] for result in results]
            print(
                f"{name}, {label}: median {np.median(values):.1f} ({min(values):.1f} to {max(values):.1f})", flush=True
            )
