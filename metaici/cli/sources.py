"""From the logs on a command line to episodes, each under a controller that has been checked."""

import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from closedloop_envs.controllers import PID
from metaici._util.errors import FitError, FitWarning
from metaici.cli.controllers import firmware_of, stated
from metaici.cli.options import signal
from metaici.cli.output import Output
from metaici.data.episode import Episode
from metaici.logs.clocks.seconds import UnitAssumption
from metaici.logs.names import MissingColumn
from metaici.logs.reading import Log, LogWarning, read_log
from metaici.recovery.firmware import Firmware
from metaici.recovery.fitting import recover, recover_each
from metaici.recovery.laws import LawError, check_law
from metaici.recovery.wording import describe, in_words, short, slower_than_log

COLUMNS = ("y", "u", "setpoint", "r", "disturbance", "time")
READING = ("manual", "auto", "dt", "time_unit", "resample", "period", "u_shift", "decimal", "sheet", "encoding")
# A law that misses u by less than this share of its spread leaves no doubt about which column is u.
EXACT = 0.01
# A law that is known from elsewhere is taken for the log's own if it misses u by less than this.
CLOSE = 0.05
# The test for swapped columns reads this many rows.
SWAP_ROWS = 5000


class Source(NamedTuple):
    """One log, as it was read."""

    path: Path
    episodes: list[Episode]
    law: str  # "given", "firmware", "model", "recovered", "assumed", "unknown" or "none"
    notes: list[str]
    residual: float | None = None
    group: int = 0  # which of the groups of logs it is from
    unit_assumption: UnitAssumption | None = None
    firmware: Firmware | None = None  # of a 3D printer that wrote the log

    @property
    def controller(self) -> Any:
        """The first controller that the episodes ran under, or else the one whose gains the log states; or None."""
        stated = self.firmware.controller(self.episodes[0].dt) if self.firmware and self.law == "firmware" else None
        return next((e.own_controller for e in self.episodes if e.controller is not None), stated)

    def summary(self) -> dict[str, Any]:
        controller = self.controller
        return {
            "path": str(self.path),
            "episodes": len(self.episodes),
            "rows": sum(map(len, self.episodes)),
            "dt": self.episodes[0].dt,
            "time_unit_assumed": self.unit_assumption is not None,
            "columns": self.episodes[0].names,
            "law": self.law,
            "controller": controller and {"type": type(controller).__name__, **controller.settings()},
            "law_residual": self.residual,
            "notes": self.notes,
        }


def logs_in(path: Path) -> list[Path]:
    """Return the logs in a folder, or else the path itself. Hidden files and HTML pages are no logs."""
    if not path.is_dir():
        return [path]
    found = sorted(file for file in path.glob("[!.]*") if file.is_file() and file.suffix.lower() != ".html")
    if not found:
        raise ValueError(f"The folder {path} holds no log.")
    return found


def read_all(
    options: Namespace, paths: list[Path], out: Output, saved: Any = None, groups: list[int] | None = None
) -> list[Source]:
    """Return one source for each log; or one for a whole group of them, where each file holds only some
    of the signals.

    saved: a model or a prior. It supplies the sample time and, if it can, columns and a controller.
    groups: the group of each log, such as its plant. By default they are one group.
    """
    keywords = {name: getattr(options, name) for name in (*COLUMNS, *READING)}
    if keywords["y"] is None:
        remembered = getattr(saved, "names", {})
        if "y" not in remembered:
            raise ValueError("Name the columns with --y, --u, --setpoint and --time. `metaici inspect LOG` lists them.")
        for role in COLUMNS:
            names = [signal(name) if role in ("setpoint", "r") else name for name in remembered.get(role, [])]
            keywords[role] = keywords[role] or (None if role == "time" and options.dt else names or None)
        if "manual" in remembered and options.manual is None and options.auto is None:
            out.warn(f"The model's log had the mode column {remembered['manual'][0]!r}. Name it again if it applies.")
    dt = None if saved is None else saved.signature.dt
    sources, known = [], getattr(saved, "controller", None)
    if known is not None:
        from metaici.control.measured import narrowed

        known = narrowed(known, saved)
    groups, joined = groups or [0] * len(paths), set()
    for path, controller, group in zip(paths, stated(options, paths), groups, strict=True):
        if group in joined:
            continue
        if options.dt is None and options.resample is None:
            keywords["dt"] = dt
        members = [member for member, own in zip(paths, groups, strict=True) if own == group]
        try:
            source = _read([path], keywords, controller, known, options)
        except MissingColumn:
            if path != members[0] or len(members) == 1:
                raise
            source = _read(members, keywords, controller, known, options)
            source.notes.insert(0, f"Read as one run with {', '.join(map(str, members[1:]))}.")
            joined.add(group)
        sources.append(source._replace(group=group))
        dt = dt or source.episodes[0].dt
        about = source.summary()
        out.data.setdefault("logs", []).append(about)
        count = f"{about['episodes']} episode{'s' * (about['episodes'] > 1)}"
        out.say("\n  ".join([f"{path}: {about['rows']} rows in {count}, {about['dt']:g} s apart.", *source.notes]))
    return sources


def _read_quietly(paths: list[Path], **keywords: Any) -> Log:
    with warnings.catch_warnings(action="ignore", category=LogWarning):  # Its notes are printed with the log.
        return read_log(paths, **keywords)


def _read(paths: list[Path], keywords: dict[str, Any], given: Any, known: Any, options: Namespace) -> Source:
    """Read one run, and put it under the first controller that applies."""
    log = _read_quietly(paths, **keywords, controller=given or (known if keywords["u"] is None else None))
    firmware = firmware_of(paths, log, getattr(options, "form", None))
    if firmware and firmware.gains and not given and not options.open_loop and log[0].referenced:
        source = _under_firmware(log, paths[0], firmware)
    else:
        source = _with_controller(log, paths, keywords, known, options)
    if source.law == "unknown" or (source.law == "recovered" and not _is_ordinary(source)):
        _require_unswapped(source, log)
    return source._replace(unit_assumption=log.unit_assumption, firmware=firmware)


def _under_firmware(log: Log, path: Path, firmware: Firmware) -> Source:
    """Return a printer's log with the PID whose gains it states. The episodes get that PID only if it replays them."""
    law = firmware.controller(log[0].dt)
    check = check_law(episodes := [episode.under(law) for episode in log])
    notes = [*log.notes, f"Controller, from {firmware.name.capitalize()}'s settings in the log: {in_words(law)}."]
    if check.residual < CLOSE:
        return Source(path, episodes, "firmware", [*notes, str(check)], check.residual)
    reason = "It runs faster than the log and on more digits, or its gains were changed. The data are fitted directly."
    notes.append(f"Replayed on the log, it is off by {check.residual:.0%} of u's spread. {reason}")
    return Source(path, log, "firmware", notes, check.residual)


def _is_ordinary(source: Source) -> bool:
    """Return whether the recovered law replays the log exactly, and is a P, PI or PID law and so not
    the inverse of a PI.
    """
    law = next(e.own_controller for e in source.episodes if e.controller is not None)
    if not isinstance(law, PID):
        return True
    plain = not (law.kd.any() or np.any(law.measurement_filter))
    return (source.residual or 0) < EXACT and bool(law.kp.any() and (law.ki.any() or plain))


def _require_unswapped(source: Source, log: Log) -> None:
    """Refuse a log whose y is a controller's output: a PI or PID of the setpoint and of the column given as u.

    The inverse of a PI is a filtered derivative. So a law is recovered even then, and the plant comes out as nonsense.
    """
    episode = max(log, key=lambda episode: len(episode) * (not episode.manual))
    if not episode.referenced or episode.manual or (episode.ny, episode.nu - episode.disturbances) != (1, 1):
        return
    rows = min(len(episode), SWAP_ROWS)
    y, u, setpoint = episode.u[:rows, :1], episode.y_filled[:rows], episode.setpoint[:rows]
    try:
        rival = recover([Episode(y, u, setpoint=setpoint, dt=episode.dt)])
    except ValueError:
        return
    as_good = rival.residual < min(EXACT, 3 * (source.residual or 1))
    if as_good and rival.controller.kp.any() and rival.controller.ki.any():
        (y_name,), (u_name,) = episode.names["y"], episode.names["u"][:1]
        raise ValueError(
            f"{source.path}: --y and --u seem to be swapped. With {u_name!r} as its measurement, "
            f"{describe(rival.controller)} replays {y_name!r} to within {rival.residual:.2%}. "
            f"Give --y {u_name!r} --u {y_name!r}; or, if the columns are right, give the controller or --open-loop."
        )


def _with_controller(log: Log, paths: list[Path], keywords: dict[str, Any], known: Any, options: Namespace) -> Source:
    """Return the log under the controller that was given, the model's own, one that is recovered from it, or none."""
    path, notes, auto = paths[0], list(log.notes), [episode for episode in log if not episode.manual]
    if len(auto) < len(log):
        notes.append(f"{sum(len(e) for e in log if e.manual)} rows are in manual, and count as open loop.")
    if options.open_loop or not auto:
        return Source(path, log, "none", [*notes, "No controller: the data are taken as open loop."])
    if auto[0].controller is not None:
        check = check_law(log)
        if not check.agrees:
            raise LawError(f"{path}: {check} Correct the controller, or leave it out to have it recovered.")
        checked = auto[0].referenced and not auto[0].u_assumed
        notes += [f"Controller, as given: {in_words(auto[0].own_controller)}.", str(check)]
        return Source(path, log, "given" if checked else "assumed", notes, check.residual)
    if not auto[0].referenced:
        return Source(path, log, "unknown", [*notes, "No setpoint is named, so the data are fitted directly."])

    if known is not None and known.inputs(log[0].ny) == log[0].nu - log[0].disturbances:
        episodes = [episode.under(known) for episode in log]
        if (check := check_law(episodes)).residual < CLOSE and check.agrees:
            return Source(path, episodes, "model", [*notes, f"Controller: the model's own. {check}"], check.residual)
    try:
        groups = recover_each(log)
        if shift := groups[0][1].shift:
            log = _read_quietly(paths, **keywords | {"u_shift": keywords["u_shift"] + shift})
            notes.append(f"u is logged {shift} row{'s' * (shift > 1)} late, and was moved back.")
            groups = recover_each(log) if len(groups) > 1 else [(log, groups[0][1])]
    except FitError as error:
        return Source(path, log, "unknown", [*notes, f"{error} The data are used directly, as open loop."])
    episodes = []
    for group, found in groups:
        where = f" from row {sum(map(len, episodes))} on" * (len(groups) > 1)
        bias = f", plus a bias of {short(found.bias)}" if short(abs(found.bias)).strip("[0, ]") else ""
        notes.append(f"Controller, recovered from the log{where}: {in_words(found.controller)}{bias}.")
        episodes += [episode.under(found.controller, bias=found.bias) for episode in group]
        if found.period > 1:
            warnings.warn(f"{path}: {slower_than_log(found.period, group[0].dt)}", FitWarning, stacklevel=1)
    notes.append(str(check := check_law(episodes)))
    if not check.agrees:
        return Source(path, log, "unknown", [*notes, "So the data are used directly, as open loop."])
    return Source(path, episodes, "recovered", notes, check.residual)
