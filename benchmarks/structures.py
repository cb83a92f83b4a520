"""Priors of CartPole and Tanks whose structure is given, beside those for which `meta_fit` chooses it."""

import argparse

import metaici
from benchmarks import common

GIVEN = {"CartPole": metaici.StateSpace(4, 0, 0, "rk4", False), "Tanks": metaici.StateSpace(4, 0, 2, "rk4", False)}


def options(description: str | None) -> argparse.ArgumentParser:
    parser = common.options(description)
    parser.add_argument("--given", action="store_true", help="give CartPole and Tanks their true order and dead time")
    return parser


def prior(name: str, seed: int, args: argparse.Namespace) -> metaici.Prior:
    """The prior that the options ask for."""
    if not (args.given and name in GIVEN):
        return common.prior(name, seed, args.priors)
    path = args.priors and args.priors / f"{name}-given-{seed}.safetensors"
    if path and path.exists():
        return metaici.load(path)
    found = metaici.meta_fit(common.sources(name, seed), operator=GIVEN[name], seed=seed, progress=False)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        found.save(path)
    return found
