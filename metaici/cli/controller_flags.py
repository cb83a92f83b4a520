"""The flags that state a controller."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any


def numbers(text: str) -> list[float]:
    """Return the numbers in a text that has commas between them."""
    return [float(word) for word in text.split(",")]


# Each flag's keywords for argparse. One without a type or choices takes a number.
FLAGS: dict[str, dict[str, Any]] = {
    "kp": {"help": "C = kp e + ki integral(e) + kd de/dt, with e = setpoint - y"},
    "ki": {"help": "per second"},
    "kd": {"help": "times seconds"},
    "limits": {"metavar": ("LOW", "HIGH"), "nargs": 2, "help": "of u"},
    "derivative_on": {"choices": ["error", "measurement"]},
    "derivative_filter": {"metavar": "SECONDS"},
    "anti_windup": {"choices": ["clamp", "conditional", "back_calculation"]},
    "setpoint_weight": {"metavar": "B", "help": "kp acts on B setpoint - y"},
    "setpoint_rate": {"metavar": "PER_SECOND", "help": "the setpoint ramps at this rate"},
    "measurement_filter": {"metavar": "SECONDS", "help": "the time constant of a filter on y"},
    "dead_band": {"metavar": "E", "help": "an error within this counts as 0"},
    "dead_band_form": {"choices": ["subtract", "cut"], "help": "whether a larger error is lessened by it, or whole"},
    "rate_limit": {"metavar": "PER_SECOND", "help": "of u"},
    "feedforward": {"metavar": "F[,F...]", "type": numbers, "help": "a gain for each --disturbance, added to u"},
    "feedforward_lead": {"metavar": "SECONDS[,...]", "type": numbers},
    "feedforward_lag": {"metavar": "SECONDS[,...]", "type": numbers},
    "feedforward_delay": {"metavar": "SECONDS[,...]", "type": numbers},
    "inner_kp": {"metavar": "KP", "help": "makes a cascade: --kp and the rest then drive a loop on the last --y"},
    "inner_ki": {"metavar": "KI"},
    "inner_kd": {"metavar": "KD"},
    "outer_limits": {"metavar": ("LOW", "HIGH"), "nargs": 2, "help": "of a cascade's inner setpoint"},
    "controller": {"metavar": "FILE", "type": Path, "help": "its settings in TOML or JSON"},
}


def add_flags(parser: ArgumentParser) -> None:
    """Give a command the group of these flags."""
    group = parser.add_argument_group(
        "controller",
        "Give each flag once for all logs, or once per log. With none, a model's own controller is tried, and then "
        "one is recovered from the log.",
    )
    for name, keywords in FLAGS.items():
        usual: dict[str, Any] = {"action": "append", "type": str if "choices" in keywords else float}
        group.add_argument(f"--{name.replace('_', '-')}", **usual | keywords)
    group.add_argument("--open-loop", action="store_true", help="use no controller")
