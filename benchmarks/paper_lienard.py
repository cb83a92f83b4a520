"""Table 1 of the Meta-ICI paper: open-loop FIT on the Lienard target, by data size and adaptation step."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import metaici
from benchmarks.common import prior, sources, target
from benchmarks.paper import cell, kept, options, rebuilt, true_equations, write_table
from metaici import MAML, REN
from metaici.learners.contract import Job
from metaici.operators.weights import Weights
from metaici.protocols import lienard_fit

SIZES, STEPS = (1, 3, 10), (0, 1, 3, 5, 10)


class LongMemory(MAML):
    """From the first weights that `Context` takes."""

    def meta_fit(self, first: Weights, tasks: list[list[metaici.Episode]], job: Job) -> Weights:
        return super().meta_fit(replace(first, params=REN().with_long_memory(first.params)), tasks, job)


LEARNERS = {
    "Meta-ICI": MAML(),
    "pooled": MAML(inner_steps=0),
    "Meta-ICI, long memory, clipped": LongMemory(clip=1.0),
    "Meta-ICI, clipped": MAML(clip=1.0),
    "Meta-ICI, as printed": MAML(over_time="sum"),
}
# The paper's means and deviations: at step 0, then for each size at steps 1, 3, 5 and 10.
PUBLISHED = {
    "Meta-ICI": (
        (-73.26, 20.52),
        [(-47.62, 17.47), (-4.69, 11.55), (26.95, 7.56), (58.79, 8.91)],
        [(-40.30, 17.13), (14.12, 9.98), (47.92, 8.29), (64.13, 12.07)],
        [(-32.05, 15.71), (34.73, 7.84), (58.36, 11.08), (64.30, 12.38)],
    ),
    "scratch": (
        (-97.78, 37.54),
        [(-76.36, 35.07), (-52.10, 32.13), (-39.82, 30.43), (-28.38, 28.38)],
        [(-74.95, 34.93), (-49.86, 31.91), (-37.58, 30.16), (-26.69, 28.10)],
        [(-73.21, 34.69), (-46.55, 31.37), (-33.91, 29.42), (-23.69, 27.16)],
    ),
}


def published(name: str) -> Iterator[list[str]]:
    start, *rows = PUBLISHED[name]
    for size, row in zip(SIZES, rows, strict=True):
        yield [f"paper: {name}", str(size), *("{:.1f} ± {:.1f}".format(*pair) for pair in (start, *row))]


def by_steps(
    name: str, learner: MAML, starts: list[Weights], shots: list[list[metaici.Episode]]
) -> Iterator[list[str]]:
    """Plain gradient descent from each seed's start on that seed's data, with no safeguard."""
    for size in SIZES:
        fits = []
        for start, shot in zip(starts, shots, strict=True):
            path = [thetas[0] for thetas, _ in learner.path(start, shot[:size], Job())]
            finite = [start.at(path[k]) if np.isfinite(path[k]).all() else None for k in STEPS]
            fits.append([-np.inf if weights is None else lienard_fit(rebuilt(weights, shot)) for weights in finite])
        row = [name, str(size), *(cell(column, 1) for column in np.transpose(fits))]
        print(*row, sep=" | ", flush=True)
        yield row


def final(name: str, sizes: tuple[int, ...], model: Callable[[int, int], Any], seeds: int) -> Iterator[list[str]]:
    """A method without adaptation steps, in the last column."""
    for size in sizes:
        fits = [lienard_fit(model(seed, size)) for seed in range(seeds)]
        yield [name, str(size), *[""] * (len(STEPS) - 1), cell(fits, 1)]


def main() -> None:
    args = options(__doc__).parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    seeds = args.seeds
    shots = [target("Lienard", 100, 1000 + seed) for seed in range(seeds)]
    family = cache(partial(sources, "Lienard"))

    def trained(name: str, size: tuple[int, int], operator: REN, learner: Any) -> Iterator[metaici.Prior]:
        """One for each seed, each from its own sources and first weights."""
        for seed in range(seeds):

            def train(run: Path, seed: int = seed) -> metaici.Prior:
                tasks = family(seed, size)
                return metaici.meta_fit(tasks, operator=operator, learner=learner, seed=seed, checkpoint=run)

            path = args.out / f"lienard {name} {seed}.safetensors".replace(",", "").replace(" ", "-")
            yield kept(path, train, learner=learner)

    def full_data(seed: int, size: int) -> metaici.Model:
        return metaici.fit(shots[seed][:size], operator=REN(), learner=MAML(over_time="sum"), seed=seed)

    rows = [
        ["paper: full data", "100", *[""] * (len(STEPS) - 1), "75.2 ± 8.5"],
        *final("full data", (100,), full_data, seeds),
        *published("Meta-ICI"),
    ]
    for name, learner in LEARNERS.items():
        try:
            rows += by_steps(name, learner, [p.weights for p in trained(name, (100, 200), REN(), learner)], shots)
        except metaici.FitError:
            rows.append([name, "", "meta-training diverges"])
    rows += published("scratch")
    rows += by_steps("scratch", MAML(), [Weights.first(REN(), [shot[:1]], s) for s, shot in enumerate(shots)], shots)

    contexts = list(trained("context", (16, 8), REN(4, 4), metaici.Context()))
    defaults = [prior("Lienard", seed, args.priors) for seed in range(seeds)]
    for name, model in {
        "REN(4, 4) with Context": lambda seed, size: contexts[seed].adapt(shots[seed][:size]),
        "default method": lambda seed, size: defaults[seed].adapt(shots[seed][:size]),
        "true equations": lambda seed, size: true_equations("Lienard", shots[seed][:size], c=(0.5, 2.0)),
    }.items():
        rows += final(name, SIZES, model, seeds)
    write_table(args.out / "table1.md", ["Method", "Episodes", *(f"Step {k}" for k in STEPS)], rows)


if __name__ == "__main__":
    main()
