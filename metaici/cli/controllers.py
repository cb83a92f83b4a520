"""The controller that the user states for each log, by flags or in a small file."""

import json
import tomllib
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from closedloop_envs.checks import choice
from closedloop_envs.controllers import PID, Cascade, Gain, LinearController, ScheduledPID
from closedloop_envs.system import Controller
from metaici.cli.controller_flags import FLAGS
from metaici.data.episode import Episode
from metaici.recovery.firmware import Firmware

KINDS: dict[str, Any] = {kind.__name__.lower(): kind for kind in (PID, Gain, LinearController, Cascade, ScheduledPID)}
LOOPS = ("outer", "inner")


def stated(options: Namespace, logs: list[Path]) -> list[Callable[[float], Controller] | None]:
    """Return, for each log, a function from its sample time to its controller, or None if none is stated."""
    flags = {name: values for name in FLAGS if (values := getattr(options, name))}
    if flags and options.open_loop:
        raise ValueError("--open-loop uses no controller. Leave out either it or the controller's flags.")
    for name, values in flags.items():
        if len(values) not in (1, len(logs)):
            flag = name.replace("_", "-")
            raise ValueError(f"Give --{flag} once, or once for each of the {len(logs)} logs; got {len(values)}.")
    found: list[Callable[[float], Controller] | None] = []
    for i, log in enumerate(logs):
        own = {name: values[i % len(values)] for name, values in flags.items()}
        settings = (_from_file(own.pop("controller"), log) if "controller" in own else {}) | own
        found.append(partial(_build, settings) if flags else None)
    return found


def firmware_of(paths: list[Path], episodes: list[Episode], form: str | None) -> Firmware | None:
    """Return the printer firmware that wrote a log, with any settings of the heater that the log states; or None."""
    if not episodes[0].nu:
        return None
    firmware = Firmware.of(episodes[0].names, form, max(episode.u[:, 0].max() for episode in episodes))
    return firmware and firmware.as_logged("\n".join(path.read_text("utf-8", errors="replace") for path in paths))


def _from_file(file: Path, log: Path) -> dict[str, Any]:
    """Return the file's own settings, overridden by those of each table whose name matches the log."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        content = json.loads(text) if text.lstrip().startswith("{") else tomllib.loads(text)
    except ValueError as error:
        raise ValueError(f"{file} is neither TOML nor JSON in UTF-8 ({error}).") from error
    settings = _keywords(content)
    for pattern, table in content.items():
        if isinstance(table, dict) and pattern.strip().lower() not in LOOPS:
            flat = not any(isinstance(value, dict) and key not in LOOPS for key, value in table.items())
            if flat and (pattern == log.name or log.absolute().match(pattern)):  # A name may hold brackets.
                settings = _merge(settings, _keywords(table))
            elif pattern == log.name.partition(".")[0] or not any(mark in pattern for mark in ".*"):
                raise ValueError(
                    f'{file}: a table is named after a log, in quotes, as in ["{log.name}"]; got {pattern!r}.'
                )
    if not settings:
        raise ValueError(f'{file} gives no controller for {log}. Add a table ["{log.name}"], or settings for all logs.')
    return settings


def _keywords(table: dict[str, Any]) -> dict[str, Any]:
    """Return a table's own settings, spelled as a constructor takes them."""
    found = {}
    for key, value in table.items():
        name = key.strip().lower().replace("-", "_")
        if not isinstance(value, dict):
            found[name] = value.strip().lower() if isinstance(value, str) else value
        elif name in LOOPS:
            found[name] = _keywords(value)
    return found


def _merge(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    loops = {name: _merge(settings[name], changes[name]) for name in LOOPS if name in settings and name in changes}
    return settings | changes | loops


def _nest(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a cascade's settings sorted into its loops: those that act on u go to the inner one."""
    nested: dict[str, Any] = {"outer": {}, "inner": {}}
    for name, value in settings.items():
        loop, _, own = name.partition("_")
        if name in ("inner_output", *LOOPS):
            nested = _merge(nested, {name: value})
        elif loop in LOOPS:
            nested[loop][own] = value
        else:
            of_u = name in ("limits", "rate_limit") or name.startswith("feedforward")
            for loop in LOOPS if name in ("dt", "anti_windup") else [LOOPS[of_u]]:
                nested[loop][name] = value
    return nested


def _build(settings: dict[str, Any], dt: float) -> Any:
    cascade = any(name.partition("_")[0] in LOOPS for name in settings)
    kind = KINDS.get(
        str(settings.get("type", "cascade" if cascade else "scheduledpid" if "points" in settings else "pid"))
    )
    if kind is None:
        raise ValueError(
            f"The controller's type must be PID, ScheduledPID, Gain, LinearController or Cascade; "
            f"got {settings['type']!r}."
        )
    keywords = {key: value for key, value in settings.items() if key != "type"}
    try:
        if kind is Cascade:
            nested = _nest(keywords)
            return Cascade(**nested | {name: _build(nested[name], dt) for name in LOOPS})
        keywords = keywords if kind is Gain else {"dt": dt} | keywords
        if kind is PID and "kc" in keywords:
            form = choice("form", keywords.pop("form", "standard"), "standard", "series")
            return (PID.from_series if form == "series" else PID.from_standard)(**keywords)
        return kind(**keywords)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The controller's settings {settings} do not make a {kind.__name__}: {error}") from error
