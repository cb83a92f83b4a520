"""The command's arguments."""

import argparse
import re
from pathlib import Path
from typing import Any

from metaici import __version__
from metaici.cli.controller_flags import add_flags

EPILOG = """\
examples:
  metaici tune oven.csv --time t --y temp --u pwm --setpoint target
  metaici fit oven.csv --time t --y temp --u pwm --setpoint target --out oven.safetensors

exit codes:
  0 done, 1 a FIT is below --min-fit, 2 bad arguments or input, 3 the given controller does not replay the log,
  4 no usable model came out, 5 no safe gains were found"""

# The Ms of each speed.
SPEEDS = {"slowest": 1.2, "slower": 1.4, "normal": 1.6, "faster": 1.8, "fastest": 2.0}


def column(text: str) -> str | int:
    """Parse a column given on the command line: a name, or a position from 0."""
    return int(text) if re.fullmatch(r"-?[0-9]+", text) else text


def signal(text: str) -> str | int | float:
    """Parse a signal given on the command line: a column, or a constant written with a point or an exponent."""
    constant = re.fullmatch(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=e))(e[-+]?[0-9]+)?", text)
    return float(text) if constant else column(text)


def mode(text: str) -> Any:
    """Parse the mode column given on the command line, as COLUMN or COLUMN=VALUE."""
    name, equals, value = text.partition("=")
    return (column(name), value) if equals else column(name)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="metaici",
        description="Learn a plant's open-loop dynamics from closed-loop logs.",
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=f"metaici {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *saved: str, logs: str = "+", about: str = "") -> argparse.ArgumentParser:
        own = commands.add_parser(
            name, help=summary, description=f"{summary.capitalize()}. {about}", allow_abbrev=False
        )
        for kind in saved:
            own.add_argument("saved", type=Path, metavar=kind.upper(), help=f"a saved {kind}")
        own.add_argument("logs", type=Path, nargs=logs, metavar="LOG", help="text, XLSX, MAT, Parquet, NPZ or ULog")
        own.add_argument("--json", action="store_true", help="print one JSON object in place of text")
        own.add_argument("--quiet", action="store_true", help="show no progress bar")
        _columns(own, recorded=name != "simulate")
        add_flags(own)
        return own

    command(
        "inspect", "show what a log holds, and which controller it ran under", about="Without --y, list its columns."
    )
    tune = command(
        "tune",
        "propose gains that are safe for every plant that the logs allow",
        about="A saved model may stand in place of the logs, or before them.",
    )
    diagnose = command(
        "diagnose",
        "find faults of the actuator, the sensor and the tuning, and rank loops",
        about="Each LOG, or each file in a folder, is a loop of its own. Routine data will do.",
    )
    diagnose.add_argument("--report", type=Path, metavar="FILE", help="also write the scorecard as an HTML page")
    fit = command("fit", "learn one plant from its logs, and write a report")
    meta = command("meta-fit", "learn the prior of a family of plants", about="Give one LOG, or one folder, per plant.")
    adapt = command("adapt", "learn one more plant from a prior and a short log, and write a report", "prior")
    evaluate = command("evaluate", "score a model on logs", "model", about="Columns default to those it was fitted on.")
    simulate = command(
        "simulate",
        "run a model and write the result as CSV",
        "model",
        logs="?",
        about="--u drives the plant in open loop; --setpoint or --r closes the loop. Each names a column of LOG or, "
        "without a LOG, gives constants for --steps.",
    )

    for own in (fit, meta, adapt):
        own.add_argument("--out", type=Path, required=True, metavar="FILE", help="where to save the result")
    for own in (fit, meta, tune):
        own.add_argument("--delay", type=float, nargs="+", metavar="SECONDS", help="the dead time, or each input's")
        own.add_argument("--linear", action="store_true", help="try no nonlinear model")
        own.add_argument("--order", type=int, metavar="N", help="the number of states (default: chosen on the data)")
        own.add_argument("--seed", type=int, default=0, metavar="N")
    for own in (fit, adapt):
        own.add_argument("--report", type=Path, metavar="FILE", help="the HTML report (default: beside --out)")
        unseen = own.add_mutually_exclusive_group()
        unseen.add_argument("--validate", type=Path, nargs="+", metavar="LOG", help="logs on which to judge the model")
        unseen.add_argument("--no-holdout", action="store_true", help="skip the trial fit that judges it otherwise")
    evaluate.add_argument("--report", type=Path, metavar="FILE", help="also write an HTML report")
    evaluate.add_argument("--warmup", type=int, metavar="N", help="samples from which the state is estimated")
    evaluate.add_argument("--min-fit", type=float, metavar="PERCENT", help="exit with 1 if a FIT of y is below this")
    simulate.add_argument("--steps", type=int, metavar="N", help="the length of a run on constants")
    simulate.add_argument(
        "--y0", type=float, nargs="+", metavar="X", help="the first output (default: the data's mean)"
    )
    simulate.add_argument("--out", type=Path, metavar="FILE", help="the CSV file (default: standard output)")
    _tuning(tune)
    summary = "score a method of few-shot identification on the plant families"
    _benchmark(
        commands.add_parser("benchmark", help=summary, description=f"{summary.capitalize()}.", allow_abbrev=False)
    )
    return top


def _benchmark(own: argparse.ArgumentParser) -> None:
    add = own.add_argument
    methods = "default, unadapted, arx, network, meta_ici, fast_meta_ici, or your own as MODULE:FUNCTION"
    add("method", nargs="?", default="default", metavar="METHOD", help=methods)
    add("--families", nargs="+", action="extend", metavar="NAME", help="such as Pendulum Tanks (default: all)")
    add("--split", choices=["test", "beyond"], default="test", help="targets within the sources' ranges, or outside")
    add("--seed", type=int, default=0, metavar="N")
    add("--processes", type=int, metavar="N", help="how many families to score at once (default: one for each core)")
    add("--no-resume", action="store_true", help="take nothing over from an interrupted run")
    add("--json", action="store_true", help="print one JSON object in place of text")
    add("--quiet", action="store_true", help="show no progress bar")


def _tuning(own: argparse.ArgumentParser) -> None:
    own.add_argument("--prior", type=Path, metavar="FILE", help="the prior of this loop's fleet, from meta-fit")
    own.add_argument("--out", type=Path, metavar="FILE", help="also save the model")
    page = own.add_mutually_exclusive_group()
    page.add_argument("--report", type=Path, metavar="FILE", help="the HTML report (default: beside the first LOG)")
    page.add_argument("--no-report", action="store_true", help="write none")
    group = own.add_argument_group("tuning")
    add, speed = group.add_argument, group.add_mutually_exclusive_group().add_argument
    add("--terms", type=str.upper, choices=["P", "PI", "PID"], help="default: those of the present controller, or PI")
    add("--focus", choices=["load", "both", "setpoint"], help="default: load, or both for a cascade")
    speed("--speed", choices=list(SPEEDS), default="normal", help="Ms from 1.2 to 2 (default: normal, which is 1.6)")
    speed("--max-sensitivity", type=float, metavar="MS", help="the robustness margin itself")
    add("--form", type=str.lower, choices=["series", "klipper", "marlin"], help="the PID that will take the gains")
    add("--minutes", action="store_true", help="give times in minutes")
    add("--spans", type=float, nargs=2, metavar=("Y", "U"), help="the spans of y and u, for the proportional band")


def _columns(own: argparse.ArgumentParser, recorded: bool) -> None:
    add = own.add_argument_group(
        "columns", "COL is a name, a position from 0, or a sum such as 'P + I + D'. Several give several channels."
    ).add_argument
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "COL"}
    if recorded:
        add("--y", type=column, **several, help="the plant's output")
    add("--u", type=column if recorded else signal, **several, help="the plant's input")
    add("--setpoint", type=signal, **several, help="a column, or a constant such as 30.0")
    add("--r", type=signal, **several, help="what is added to the controller's output: a column or a constant")
    add(
        "--disturbance", type=column if recorded else signal, **several, help="a measured signal that acts on the plant"
    )
    add("--time", type=column, **several, help="numbers, clock times or dates; or a date column and a time column")
    if recorded:
        add("--manual", type=mode, metavar="COL[=VALUE]", help="a column that is true, or VALUE, in manual")
        add("--auto", type=mode, metavar="COL[=VALUE]", help="a column that is true, or VALUE, in auto")

    add = own.add_argument_group("reading").add_argument
    add("--dt", type=float, metavar="SECONDS", help="the sample time, where there is no time column")
    add("--time-unit", choices=["s", "ms", "us", "ns", "min", "h", "d"], help="where the log does not say")
    add("--resample", type=float, metavar="SECONDS", help="change the sample time")
    if recorded:
        add("--period", type=float, nargs="+", metavar="X", help="where y and the setpoint wrap, such as 360")
        add("--u-shift", type=int, default=0, metavar="ROWS", help="how many rows late u is logged")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark, where it is ambiguous")
    add("--sheet", metavar="NAME", help="the sheet of a workbook")
    add("--encoding", metavar="NAME", help="for text that is not UTF-8, UTF-16 or Windows-1252")
