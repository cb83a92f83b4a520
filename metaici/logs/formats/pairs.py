"""Lines of `key=value` or `key: value`, as Klipper and serial sketches write them: one column for each key.

The words and the `section:` before a key are part of its name, as in "heater_bed.temp". A clock time at the start of
a line, or the number in Klipper's "Stats 12.5:", is the log's own time. A number at the start of a line is the column
"stamp", as it may count anything.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache

import numpy as np
import pandas as pd

from metaici.logs.names import Wanted, letters, matches, vector_of
from metaici.logs.places import Places, count_rows
from metaici.logs.table import Table

_WORD = r"(?:[^\W\d]|@)[\w.@-]*+(?:\[\d+\])?"
_STAMP = re.compile(
    r"(?:.{0,60}?\b)?(Stats) (\d+\.\d+):"
    r"|\[?((?:\d+[-/.]\d+[-/.]\d+[ T])?\d\d?:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?)\]?"
    r"|(?:[EWIDV] \(|\[ *)?(\d+\.?\d*)[\]),:;]?(?=\s*[^\W\d])"
)
# A key and its value, or else a section. Marlin gives a target after a slash, and may start a line with "ok".
_TOKEN = re.compile(
    rf"(?<![\w.@-])(?!ok )({_WORD}(?: {_WORD}){{0,2}}(?: ?[(\[][^\s()\[\]]{{1,10}}[)\]])?)"
    r"(?:(?:=| = ?| ?: *+(?=[-+\u2212]?[.\d\[]|(?i:nan|inf|ovf|on|off|auto|man|manual|true|false)\b(?![=:])))"
    r' *+(?!\w+=)(\[[^\]]*\]|"[^"]*"|[^\s,;|]++(?:,\d++(?![\w.]*[=:]))?(?: \d\d?:\d\d[\d:.,]*| [mu]?s\b(?! ?[=:]))?)'
    r"(?: /(-?[\d.]+))?|(:))"
)
# This many lines, from all over the file, tell what kind of file it is.
_SAMPLE = 2000
# Only this many characters of a line are read.
_LONGEST = 20_000


def _pairs(line: str) -> Iterator[tuple[str, str]]:
    """Yield the keys and values of one line. The line's own time stamp has the key "" or "Stats"."""
    section = ""
    if stamp := _STAMP.match(line):
        yield stamp[1] or "", stamp[2] or stamp[3] or stamp[4]
    for key, value, target, colon in _TOKEN.findall(line, stamp.end() if stamp else 0):
        if colon:
            section = f"{key.rpartition(' ')[2]} "
        else:
            yield section + key, value
            if target:
                yield f"{section}{key} target", target


def _name(key: str) -> str:
    return re.sub(r" (?![(\[])", ".", key) or "stamp"


def _sample_keys(text: str) -> tuple[Counter[str], int, int]:
    """Sample the lines, and return how often each key has a number, and how many lines have keys and have digits."""
    places = range(0, len(text), max(len(text) // _SAMPLE, 10))
    starts = sorted({text.rfind("\n", max(i - _LONGEST, 0), i) + 1 for i in places})
    lines = [line for start in starts if re.search(r"\d", line := text[start : start + _LONGEST].partition("\n")[0])]
    keys = [{key for key, value in _pairs(line) if key and re.search(r"\d", value)} for line in lines]
    return Counter(key for own in keys for key in own), sum(map(bool, keys)), len(lines)


def holds_pairs(text: str, wanted: Wanted, header: str, named: int) -> bool:
    """Return whether a text consists of keys and values, and is not a table.

    header: the line that would be its header as a table, if any. It holds `named` of the wanted names.
    """
    headed = bool(header) and not any(key or ":" in value for key, value in _pairs(header))
    if (headed and named > 1) or any(not isinstance(column, str) for column in (*wanted.signals, *wanted.time)):
        return False
    counts, keyed, lines = _sample_keys(text)
    names = [_name(key) for key, count in counts.items() if count > max(1, keyed / 20)]
    asked = any(matches(names, vector_of(column)) for column in wanted.signals)
    return asked or counts["Stats"] > 1 or (bool(names) and 2 * keyed > lines and not headed)


def read_pairs(text: str, wanted: Wanted) -> Table:
    """Read keys and values as a table, with a row for each line, or for each round of lines if the keys take turns."""
    common = {key for key, count in _sample_keys(text)[0].items() if count > 1}
    stems = {str(vector_of(name)) for name in wanted.names} | wanted.names
    # Each section may have its own time, under the same last word.
    stems |= {str(time).rpartition(".")[2] for time in wanted.time}

    @cache
    def is_wanted(key: str) -> bool:
        if key in ("", "Stats") or not wanted.signals:
            return key in ("", *common, "Stats")
        return any(matches([_name(key)], stem) for stem in stems if letters(stem) in letters(key))

    found: dict[str, tuple[list[int], list[str]]] = defaultdict(lambda: ([], []))
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        for key, value in _pairs(line[:_LONGEST]):
            if is_wanted(key):
                numbers, values = found[key]
                numbers.append(number)
                values.append(value)

    keys = [*found, *sorted(common - set(found))]
    names = [_name(key) for key in keys]
    time = next((keys.index(key) for key in ("Stats", "") if key in found and (key or ":" in found[key][1][-1])), None)
    cells = {
        i: pd.Series(values, numbers, dtype=str).str.strip('"') for i, (numbers, values) in enumerate(found.values())
    }
    used = {
        i for name in (*wanted.signals, *wanted.time) for i in matches(names, name) or matches(names, vector_of(name))
    }
    asked = [cells[i].index.to_numpy() for i in sorted(used & set(cells)) if i != time]
    if not asked:
        return Table(names, cells, "line", time=time)
    skipped = np.setdiff1d(np.flatnonzero([bool(line.strip()) for line in lines]) + 1, np.concatenate(asked))
    notes = []
    if len(skipped):
        where = Places(["line"], []).describe(skipped)
        notes.append((f"Skipped {count_rows(len(skipped))} without the wanted keys: {where}.", False))
    return Table(names, _align(cells, asked, time), "line", time=time, notes=tuple(notes))


def _align(cells: dict[int, pd.Series], asked: list[np.ndarray], time: int | None) -> dict[int, pd.Series]:
    """Put the values of all the keys on the same rows. `asked` holds the line numbers of each wanted key."""
    rows, most, aligned = _rows(asked), max(map(len, asked)), {}
    take_turns = len(rows) < 0.9 * len(np.unique(np.concatenate(asked)))
    for i, column in cells.items():
        # A key that is written only when it changes holds from the next row on. The others belong to their round.
        rare = 2 * len(column) < most and i != time
        at = np.searchsorted(rows, column.index) if rare else np.searchsorted(rows, column.index, side="right") - 1
        fits = (at >= 0) & (at < len(rows)) & (rare | take_turns | np.isin(column.index, rows))
        column = column[fits].set_axis(rows[at[fits]])
        aligned[i] = column[~column.index.duplicated("last" if rare else "first")].reindex(rows, fill_value="")
    return aligned


def _rows(lines: list[np.ndarray]) -> np.ndarray:
    """Return the first line of each row, given the line numbers of each wanted key."""
    most = max(map(len, lines))
    frequent = [own for own in lines if 2 * len(own) >= most]
    union = np.unique(np.concatenate(frequent))
    if len(union) < 1.5 * most:
        return union
    return np.unique(min((own for own in frequent if len(own) > 0.9 * most), key=lambda own: own[0]))
