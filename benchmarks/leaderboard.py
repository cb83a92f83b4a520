"""Score baselines on both splits, keep the results in leaderboard.csv, and write docs/reference/benchmark.md.

Each method learns once from a family's sources, and is then scored on "test" and on "beyond". The file is written after
every family. Without a METHOD, only the tables are written.
"""

import argparse
import re
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import closedloop_envs
from closedloop_envs.registry import get_family
from metaici import baselines
from metaici.benchmarking.protocol import SPLITS, VERSION, Trial, lengths_of
from metaici.benchmarking.running import family_names
from metaici.benchmarking.scoring import geometric_mean, score

RESULTS = Path(__file__).with_suffix(".csv")
PAGE = Path(__file__).resolve().parents[1] / "docs" / "reference" / "benchmark.md"
KEYS = ["protocol", "method", "split", "family"]
# The columns of the tables, in order. Any other method in the file follows under its own name.
TITLES = {
    "true_equations": "True equations",
    "default": "Default",
    "unadapted": "Default, not adapted",
    "arx": "ARX",
    "network": "Network",
    "meta_ici": "Meta-ICI",
    "fast_meta_ici": "Fast Meta-ICI",
}
SHORTENED = {"network": {"updates": 1000}, "meta_ici": {"epochs": 300}, "fast_meta_ici": {"updates": 200}}


def methods_of(trial: Trial) -> dict:
    """Return the baselines for one family. The default's prior, which is slow to learn, also serves `unadapted`."""
    priors = []

    def default(sources):
        priors.append(baselines.default(sources))
        return priors[0]

    return {
        "true_equations": baselines.true_equations(trial.family),
        "arx": baselines.arx,
        "default": default,
        "unadapted": lambda sources: baselines.unadapted(sources, *priors),
        **{name: partial(getattr(baselines, name), **settings) for name, settings in SHORTENED.items()},
    }


def run(methods: list[str], families: list[str], results: Path, suffix: str, keep: bool) -> None:
    """Score the methods on each family in turn, with times in CPU seconds."""
    for family in families:
        done = set(read(results).query("family == @family").method) if keep else set()
        if not (wanted := [name for name in methods if name + suffix not in done]):
            continue
        trial = Trial.of(family, seed=0)
        sources, splits, known = trial.sources(), {split: trial.targets(split) for split in SPLITS}, methods_of(trial)
        for name in wanted:
            rows = []
            for split, scores in score(known[name], sources, splits, time.process_time).items():
                print(f"{family}, {name}, {split}: {scores}", flush=True)
                rows.append(dict(zip(KEYS, (VERSION, name + suffix, split, family), strict=True)) | scores._asdict())
            store(pd.DataFrame(rows).drop(columns="failures"), results)


def read(results: Path) -> pd.DataFrame:
    """Return the stored rows of the present protocol."""
    return pd.read_csv(results).query("protocol == @VERSION") if results.exists() else pd.DataFrame(columns=KEYS)


def store(rows: pd.DataFrame, results: Path) -> None:
    """Add rows to the file, in place of any for the same method, split and family."""
    merged = pd.concat([read(results), rows]).drop_duplicates(KEYS, keep="last").sort_values(KEYS)
    merged.to_csv(results, index=False, float_format="%.3g", lineterminator="\n")


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(cells) + " |" for cells in (header, ["---"] * len(header), *rows))


def percent(share: float) -> str:
    return "n/a" if np.isnan(share) else f"{float(f'{100 * share:.2g}'):g}"


def error_table(results: pd.DataFrame, split: str) -> str:
    """Give error / loop_error in percent, for each family and method. A cell is empty if it was not run."""
    rows = results[results.split == split]
    methods = [name for name in dict.fromkeys([*TITLES, *rows.method]) if name in set(rows.method)]
    cells = {
        (row.family, row.method): "n/a" if np.isnan(row.error) else f"{percent(row.error)} / {percent(row.loop_error)}"
        for row in rows.itertuples()
    }
    families = closedloop_envs.families()
    lines = [[family, *(cells.get((family, method), "") for method in methods)] for family in families]
    # A mean over some of the families could not be compared with the others.
    whole = [rows[rows.method == method].set_index("family").reindex(families) for method in methods]
    means = [[geometric_mean(own[column]) for column in ("error", "loop_error")] for own in whole]
    lines.append(
        ["**Geometric mean**", *("" if np.isnan(pair[0]) else " / ".join(map(percent, pair)) for pair in means)]
    )
    return markdown(["Family", *(TITLES.get(method, method) for method in methods)], lines)


def time_table(results: pd.DataFrame) -> str:
    """Give the median and the largest CPU time over the families that each method was run on."""
    rows, lines = results[(results.split == "test") & results.error.notna()], []
    for method in dict.fromkeys([*TITLES, *rows.method]):
        if len(own := rows[rows.method == method]) and not method.startswith("unadapted"):
            times = [f"{own[c].median():.2f} ({own[c].max():.2f})" for c in ("meta_fit_seconds", "adapt_seconds")]
            lines.append([TITLES.get(method, method), str(len(own)), *times])
    return markdown(["Method", "Families", "Learning from the sources, s", "One `adapt`, s"], lines)


def length_table() -> str:
    lines = []
    for name in closedloop_envs.families():
        own = lengths_of(get_family(name))
        lines.append([name, f"{own.episodes} x {own.episode}", *map(str, (own.shot, own.history, own.horizon))])
    return markdown(["Family", "Each source", "Shot", "History", "Horizon"], lines)


def with_tables(page: str, results: pd.DataFrame) -> str:
    """Return the page with a new table after each of its marks, such as <!-- table: test -->."""
    tables = {"lengths": length_table(), "seconds": time_table(results)}
    tables |= {split: error_table(results, split) for split in SPLITS}
    return re.sub(r"(<!-- table: (\w+) -->\n\n)(?:\|.*\n)*", lambda mark: f"{mark[1]}{tables[mark[2]]}\n", page)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    names = [name for name in TITLES if hasattr(baselines, name)]
    parser.add_argument("methods", nargs="*", metavar="METHOD", help=f"any of {', '.join(names)}")
    parser.add_argument("--families", nargs="+", metavar="NAME", help="default: all")
    parser.add_argument(
        "--keep", action="store_true", help="skip what the file already holds, as after an interruption"
    )
    parser.add_argument("--suffix", default="", help="added to each method's name in the file, such as _trial")
    parser.add_argument("--results", type=Path, default=RESULTS, help="write to this file, and leave the page alone")
    parser.add_argument("--merge", type=Path, metavar="FILE", help="first take over the rows of another results file")
    args = parser.parse_args()
    if unknown := sorted(set(args.methods) - set(names)):
        parser.error(f"METHOD must be one of {', '.join(names)}; got {', '.join(unknown)}.")
    if args.merge:
        store(pd.read_csv(args.merge).query("protocol == @VERSION"), args.results)
    run(args.methods, family_names(args.families), args.results, args.suffix, args.keep)
    if args.results == RESULTS:
        PAGE.write_text(with_tables(PAGE.read_text("utf-8"), read(RESULTS)), "utf-8")
