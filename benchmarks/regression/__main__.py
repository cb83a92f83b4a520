"""The defaults on many plants, against stored figures: python -m benchmarks.regression [SECTION ...]

A figure is compared with the one stored for the same section and seeds. The exit code is 1 if one is worse by more
than its tolerance, or if a section fails. With no section named, all are run, the measured ones only with --data.
"""

import argparse
import json
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import metaici
from benchmarks import measured, nonlinear
from benchmarks.regression import families, process, records
from benchmarks.regression.figures import Figure, Figures, Trial, count, error

STORED = Path(__file__).with_name("stored.json")


def beyond_linear(trial: Trial) -> Figures:
    """One plant of each kind in `benchmarks.nonlinear` for each seed."""
    found = {(kind, seed): nonlinear.trial(kind, seed) for seed in trial.seeds for kind in nonlinear.KINDS}
    for plant, (miss, seconds, operator) in found.items():
        trial.say(*plant, f"{miss:.1%} in {seconds:.1f} s, {operator}")
    percent = [100 * miss for miss, _, _ in found.values()]
    return {"median error, %": error(percent), "over 10% off": count([each > 10 for each in percent], "lower")}


# Each section, with its usual number of seeds.
Sections = dict[str, tuple[Callable[[Trial], Figures], int]]
SIMULATED: Sections = {
    "loops": (process.loops, 30),
    "no_controller": (process.no_controller, 30),
    "pairs": (process.pairs, 5),
    "fleets": (process.fleets, 1),
    "intervals": (process.intervals, 30),
    "nonlinear": (beyond_linear, 1),
    "bias": (families.bias, 3),
    "lienard": (families.lienard, 1),
    "pendulum": (families.pendulum, 1),
    "cartpole": (partial(families.family, "CartPole"), 1),
    "tanks": (partial(families.family, "Tanks"), 1),
    "bands": (families.bands, 1),
    "mpc": (families.regret, 1),
}
MEASURED: Sections = {
    **{run.__name__: (partial(records.protocol, run), 1) for run in (measured.peltier, measured.emps, measured.qube)},
    "go2": (records.go2, 1),
    "servos": (records.servos, 8),
    **{name: (partial(records.open_loop, name), 1) for name in records.OPEN_LOOP},
    "logs": (records.logs, 1),
}
SECTIONS = SIMULATED | MEASURED
SHORT = {"loops": 6, "no_controller": 6, "pairs": 1, "bias": 3, "lienard": 1}


def compare(figures: Figures, stored: Figures) -> bool:
    """Print a row for each figure, and return whether all the stored ones hold."""
    holds = True
    for name in figures | stored:
        new, old = figures.get(name), stored.get(name)
        if old is None:
            verdict = "not stored" if new.better else ""
        elif new is None or not old.lead(new.value) <= old.tolerance:
            verdict, holds = "WORSE", False
        else:
            verdict = "better" if old.lead(new.value) < -old.tolerance else "ok"
        before = f"{old.value:.4g} ± {old.tolerance:g}" if old else ""
        print(f"  {name:<40}{f'{new.value:.4g}' if new else 'missing':>10}{before:>22}  {verdict}".rstrip(), flush=True)
    return holds


def load(path: Path) -> dict[str, Figures]:
    tables = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    return {key: {name: Figure(**fields) for name, fields in table.items()} for key, table in tables.items()}


def store(path: Path, key: str, figures: Figures) -> None:
    """Replace one section's figures. Each gets a line, so that a diff is easy to read."""
    blocks = []
    for title, table in sorted((load(path) | {key: figures}).items()):
        lines = [f"    {json.dumps(name)}: {json.dumps(f._asdict())}" for name, f in table.items() if f.better]
        blocks.append(f"  {json.dumps(title)}: {{\n" + ",\n".join(lines) + "\n  }")
    path.write_text("{\n" + ",\n".join(blocks) + "\n}\n", encoding="utf-8")


def options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="holds the measured sets")
    parser.add_argument("--short", action="store_true", help="a few quick sections, whose figures must be stored")
    parser.add_argument("--store", action="store_true", help="keep the figures of this run")
    parser.add_argument("--stored", type=Path, default=STORED, metavar="FILE", help="where the figures are kept")
    parser.add_argument("--seeds", type=int, help="how many; each section has its own default")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--priors", type=Path, metavar="FOLDER", help="keep the families' priors here, and reuse them")
    parser.add_argument("--verbose", action="store_true", help="print a line for each plant")
    args = parser.parse_intermixed_args(arguments)
    args.sections = args.sections or list(SHORT if args.short else SECTIONS if args.data else SIMULATED)
    if unknown := [name for name in args.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    if MEASURED.keys() & args.sections and not (args.data and args.data.is_dir()):
        parser.error(f"the measured sections need --data with an existing folder; got {args.data}")
    if args.first_seed < 0 or (args.seeds is not None and args.seeds < 1):
        parser.error("--seeds must be at least 1, and --first-seed at least 0")
    return args


def main(arguments: list[str] | None = None) -> int:
    args, failed = options(arguments), []
    stored = load(args.stored)
    print(f"{'':<42}{'now':>10}{'stored':>22}")
    for name in args.sections:
        section, usual = SECTIONS[name]
        number = args.seeds or (SHORT.get(name, usual) if args.short else usual)
        seeds, start = range(args.first_seed, args.first_seed + number), time.process_time()
        print(key := f"{name}, seeds {seeds[0]} to {seeds[-1]}", flush=True)
        try:
            figures = section(Trial(seeds, args.data, args.priors, args.verbose))
        except Exception:  # The other sections still have something to say.
            traceback.print_exc()
            failed.append(name)
            continue
        holds = compare(figures | {"CPU seconds in all": Figure(time.process_time() - start)}, stored.get(key, {}))
        if args.store:
            store(args.stored, key, figures)
        elif not holds or (args.short and key not in stored):
            failed.append(name)
    print(f"FAILED: {', '.join(failed)}" if failed else "Stored." if args.store else "No stored figure got worse.")
    return int(bool(failed))


if __name__ == "__main__":
    for category in (metaici.FitWarning, metaici.LogWarning):
        warnings.simplefilter("ignore", category)
    sys.exit(main())
