"""Table 1 of the Meta-ICI paper: open-loop FIT on the Lienard target, by data size and adaptation step."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

import metaici
from benchmarks.common import prior, sources, target
from benchmarks.paper import cell, kept, options, rebuilt, true_equations, write_table
from metaici import MAML, REN
from metaici.learners.contract import Job
from metaici.operators.weights import Weights
from metaici.protocols import lienard_fit

SIZES, STEPS = (1, 3, 5, 8, 10), (0, 1, 3, 5, 10)
LEARNERS = {
    "as printed": MAML(over_time="sum", clip=None),
    "mean loss": MAML(clip=None),
    "mean loss, clipped": MAML(),
    "pooled": MAML(inner_steps=0),
}
# The paper's means and deviations: at step 0, then for each size at steps 1, 3, 5 and 10.
PUBLISHED = {
    "Meta-ICI": (
        (-73.26, 20.52),
        [(-47.62, 17.47), (-4.69, 11.55), (26.95, 7.56), (58.79, 8.91)],
        [(-40.30, 17.13), (14.12, 9.98), (47.92, 8.29), (64.13, 12.07)],
        [(-31.73, 15.85), (33.47, 7.94), (57.83, 11.03), (64.15, 12.63)],
        [(-34.04, 16.31), (30.46, 8.19), (57.48, 10.61), (64.37, 12.57)],
        [(-32.05, 15.71), (34.73, 7.84), (58.36, 11.08), (64.30, 12.38)],
    ),
    "scratch": (
        (-97.78, 37.54),
        [(-76.36, 35.07), (-52.10, 32.13), (-39.82, 30.43), (-28.38, 28.38)],
        [(-74.95, 34.93), (-49.86, 31.91), (-37.58, 30.16), (-26.69, 28.10)],
        [(-73.51, 34.76), (-47.30, 31.56), (-34.81, 29.69), (-24.41, 27.51)],
        [(-74.17, 34.83), (-47.94, 31.63), (-35.12, 29.73), (-24.25, 27.45)],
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
        yield [name, str(size), *(cell(column, 1) for column in np.transpose(fits))]


def final(name: str, sizes: tuple[int, ...], model: Callable[[int, int], Any], seeds: int) -> Iterator[list[str]]:
    """A method without adaptation steps, in the last column."""
    for size in sizes:
        fits = [lienard_fit(model(seed, size)) for seed in range(seeds)]
        yield [name, str(size), *[""] * (len(STEPS) - 1), cell(fits, 1)]


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--training-seed", type=int, default=0, help="of the sources, and of meta-training")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    seeds, training_seed = args.seeds, args.training_seed
    shots = [target("Lienard", 100, 1000 + seed) for seed in range(seeds)]
    family = cache(lambda size: sources("Lienard", training_seed, size))

    def trained(name: str, size: tuple[int, int], **method: Any) -> metaici.Prior:
        path = args.out / f"lienard {name} {training_seed}.safetensors".replace(",", "").replace(" ", "-")
        return kept(path, lambda run: metaici.meta_fit(family(size), seed=training_seed, checkpoint=run, **method))

    def full_data(seed: int, size: int) -> metaici.Model:
        return metaici.fit(shots[seed][:size], operator=REN(), learner=LEARNERS["as printed"], seed=seed)

    rows = [
        ["paper: full data", "100", *[""] * (len(STEPS) - 1), "75.2 ± 8.5"],
        *final("full data", (100,), full_data, seeds),
    ]
    rows += published("Meta-ICI")
    for name, learner in LEARNERS.items():
        start = trained(name, (100, 200), operator=REN(), learner=learner).weights
        rows += by_steps(name if name == "pooled" else f"Meta-ICI, {name}", learner, [start] * seeds, shots)
    rows += published("scratch")
    rows += by_steps("scratch", MAML(), [Weights.first(REN(), [shot[:1]], s) for s, shot in enumerate(shots)], shots)

    context = trained("context", (16, 8), operator=REN(4, 4), learner=metaici.Context())
    defaults = [prior("Lienard", seed, args.priors) for seed in range(seeds)]
    for name, model in {
        "REN(4, 4) with Context": lambda seed, size: context.adapt(shots[seed][:size]),
        "default method": lambda seed, size: defaults[seed].adapt(shots[seed][:size]),
        "true equations": lambda seed, size: true_equations("Lienard", shots[seed][:size], c=(0.5, 2.0)),
    }.items():
        rows += final(name, SIZES, model, seeds)
    write_table(args.out / "table1.md", ["Method", "Episodes", *(f"Step {k}" for k in STEPS)], rows)


if __name__ == "__main__":
    main()
