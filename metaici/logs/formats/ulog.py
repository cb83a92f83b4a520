"""PX4 flight logs: one column "topic.field" for each field, on the clock of its topic."""

import io
import re
from contextlib import redirect_stdout
from pathlib import Path

import pandas as pd

from metaici.logs.formats.extras import optional
from metaici.logs.names import TIME_WORDS, Wanted, letters, listing, matches
from metaici.logs.table import Table, require_size

# The words by which PX4 names a controller's gains, as in MC_ROLLRATE_P, MPC_Z_VEL_I_ACC and FW_R_TC.
_GAIN = re.compile(r"_(K?[PID]|K|K?FF|TC|GAIN|DAMP|DAMPING|IMAX|INT_LIM)(_|$)")


def read_ulog(path: Path, wanted: Wanted) -> Table:
    """Read a PX4 ULog file as a table. A second instance of a topic is "topic_1", and each topic has its own clock."""
    pyulog = optional("pyulog")
    with redirect_stdout(io.StringIO()):  # pyulog prints what it finds wrong.
        topics = list(pyulog.ULog(str(path), parse_header_only=True).message_formats)
        named = [[topic for topic in topics if letters(c).startswith(letters(topic))] for c in map(str, wanted.signals)]
        log = pyulog.ULog(str(path), [topic for some in named for topic in some] if named and all(named) else None)

    names: list[str] = []
    clocks: dict[int, int] = {}
    columns = []
    for topic in log.data_list:
        fields = [field for field in topic.data if "_padding" not in field]
        asked = (i for time in wanted.time for i in matches(fields, str(time).rpartition(".")[2]))
        clock = len(names) + next(asked, fields.index("timestamp"))
        clocks |= {len(names) + i: clock for i in range(len(fields))}
        names += [f"{topic.name}{f'_{topic.multi_id}' if topic.multi_id else ''}.{field}" for field in fields]
        columns += [topic.data[field] for field in fields]
    if not names:
        raise ValueError("It holds no data of the topics that were named. `metaici inspect` lists those that it has.")
    for time in map(str, wanted.time):
        _require_time(time, names, topics)

    used = {i for column in wanted.signals for i in matches(names, column)} if wanted.signals else set(clocks)
    require_size(max((len(columns[i]) for i in used), default=0), "rows")
    cells = {i: pd.Series(columns[i]) for i in used}
    for i in {clocks[i] for i in used} if wanted.signals else ():
        microseconds = pd.Series(columns[i], dtype=float)
        # A topic that has not been published yet is stamped 0, and a damaged stamp may hold anything.
        cells[i] = pd.to_timedelta(microseconds.where(microseconds.between(1, 2**52)), unit="us")
    notes = [("Part of the file is damaged, and was skipped.", True)] * bool(log.file_corruption)
    changed = sorted({name for _, name, _ in log.changed_parameters})
    if gains := [name for name in changed if _GAIN.search(name)]:
        notes.append((f"These gains were changed in flight: {', '.join(gains)}.", True))
    if others := [name for name in changed if name not in gains]:
        notes.append((f"These other parameters were changed in flight: {', '.join(others)}.", False))
    return Table(names, cells, "message", clocks=clocks, polled=True, notes=tuple(notes))


def _require_time(time: str, names: list[str], topics: list[str]) -> None:
    """Refuse a `time` that is neither a plain word for it nor a field of the topics that were read."""
    topic, _, field = time.rpartition(".")
    known_topic = not topic or matches(topics, topic) or matches(topics, re.sub(r"_\d+$", "", topic))
    if time.casefold() not in TIME_WORDS and not (known_topic and matches(names, field)):
        stamps = [name for name in names if "timestamp" in name]
        raise ValueError(f"There is no time field {time!r}. Leave `time` out, or name one of {listing(stamps)}.")
