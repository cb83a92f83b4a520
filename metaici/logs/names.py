"""Which columns a name stands for, and which others have to be read with them."""

import difflib
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

Column = str | int

# A table with one row for each tag has no more columns than this.
NARROW = 24
# The names by which time columns are looked for when none was named.
TIME_WORDS = ("t", "time")
_EPISODE_COLUMNS = ("episodeindex", "episodeid", "episode")
_PATH_MARKS = r"[./\\:]"


class Wanted(NamedTuple):
    """The columns that were asked for. With no signals, all are."""

    signals: Sequence[Column] = ()
    time: Sequence[Column] = ()

    @property
    def names(self) -> set[str]:
        """The wanted columns that were given by name, and not by position."""
        return {column for column in (*self.signals, *self.time) if isinstance(column, str)}


class MissingColumn(ValueError):
    """Raised when a log lacks a column that was asked for."""


def plain(name: str) -> str:
    """Return a name in lower case, without spaces, underscores or a leading comment mark, for comparing names."""
    return re.sub(r"^[#%]+|[\s_\ufeff]|(?<!^)-", "", unicodedata.normalize("NFKC", name).strip().casefold())


def letters(name: str) -> str:
    """Return a name as `plain` does, and also without the separators of a path, such as dots and slashes."""
    return re.sub(_PATH_MARKS, "", plain(name))


def _without_unit(name: str) -> str:
    return re.sub(r"\s*(\([^()]*\)|\[[^\[\]]*\])\s*$", "", name)


@lru_cache(maxsize=4096)
def _aliases(name: str) -> list[set[str]]:
    """Return the names that match a column, strictest first: its own, that without a unit, and the ends of its path."""
    whole = [plain(name), _without_unit(plain(name)), re.sub(r"[(\[].*[)\]]$", "", plain(name))]
    paths = [re.split(_PATH_MARKS, form) for form in (*whole, re.sub(r"\.?valuey?$", "", whole[-1]))]
    return [{form} for form in whole] + [{"".join(path[i:]) for i in range(len(path))} for path in paths]


def matches(names: Sequence[str], wanted: Column) -> list[int]:
    """Return the positions of the columns that a name or position matches, under the strictest rule that finds any."""
    if not isinstance(wanted, str):
        return [wanted % len(names)] if -len(names) <= wanted < len(names) else []
    if not (key := plain(wanted)):
        return []
    if exact := [i for i, name in enumerate(names) if name.strip() == wanted.strip()]:
        return exact
    keys, aliases = {key, letters(wanted)}, [_aliases(name) for name in names]
    found = ([i for i, forms in enumerate(rule) if keys & forms] for rule in zip(*aliases, strict=True))
    return next(filter(None, found), [])


def positions(names: Sequence[str], column: Column) -> list[int]:
    """Return the positions of a column, or raise if it is missing or ambiguous. "name" gives name[0], name[1], ..."""
    found = matches(names, column)
    if not found:
        if not isinstance(column, str):
            raise MissingColumn(f"There is no column {column}: it has {len(names)}, counted from 0.")
        near = difflib.get_close_matches(column, names, n=1, cutoff=0.5)
        hint = f" Did you mean {near[0]!r}?" if near else ""
        raise MissingColumn(f"There is no column {column!r}. Its columns are {listing(names)}.{hint}")
    stem = names[found[0]].partition("[0]")[0]
    if len(found) > 1 and not all(names[i].startswith(f"{stem}[{j}]") for j, i in enumerate(found)):
        raise ValueError(
            f"{column!r} could be any of the columns {listing([names[i] for i in found])}, at positions {found}. "
            "Give the exact name or the position."
        )
    return found


def vector_of(column: Column) -> Column:
    """Return "name" for the vector element "name[2]", and any other column unchanged."""
    return re.sub(r"\[\d+\]\s*$", "", column) if isinstance(column, str) else column


def terms(column: Column) -> list[tuple[float, Column | float]]:
    """Split a sum such as "P + I + D" or "30.0 - error", and return the sign and the column or constant
    of each term.
    """
    if not isinstance(column, str):
        return [(1.0, column)]
    text = re.sub(r"^\s*-", "0 - ", column.replace("\u2212", "-"))
    parts = ["+", *re.split(r"(\+|(?<=\s)-(?=\s))", text)]
    return [
        (float(f"{sign}1"), float(term) if re.fullmatch(r"\s*-?\d+\.?\d*\s*", term) else term.strip())
        for sign, term in zip(parts[::2], parts[1::2], strict=True)
    ]


def episode_column(names: Sequence[str]) -> int | None:
    """Return the position of the column that numbers the episodes, such as LeRobot's episode_index, or None."""
    return next((i for key in _EPISODE_COLUMNS for i, name in enumerate(names) if plain(name) == key), None)


def _words(name: str) -> set[str]:
    """Return the words of a name in lower case. A single letter keeps its case: t is a time, and T1 a temperature."""
    found = re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    return {word.casefold() if len(word) > 1 else word for word in found}


def _without_numbers(words: set[str]) -> set[str]:
    return {word for word in words if not word.isdigit()}


def own_time(names: Sequence[str], signal: int, time: Column) -> int | None:
    """Return the position of a signal's own time column, in a table that may have one for each tag.

    It is named after both, as "op time" is for the signal "op" and the time "pv time". Or else it is the nearest of
    several that are named alike and stand between the signals, as in Time, PV, Time, OP.
    """
    named = matches(names, time)[:1]
    if not named and not isinstance(time, str):
        return None
    words, clock = [_words(name) for name in names], _words(names[named[0]] if named else str(time))
    others = {i: own for i, own in enumerate(words) if i != signal and _without_numbers(own)}
    shared = {
        i: len(own & words[signal])
        for i, own in others.items()
        if _without_numbers(own & words[signal]) and set() < _without_numbers(own - words[signal]) <= clock
    }
    if shared:
        return max(shared, key=lambda i: (shared[i], -abs(i - signal + 0.5)))
    alike = [i for i, own in others.items() if _without_numbers(own) == _without_numbers(clock)]
    if len(alike) < 2 or any(i + 1 in alike for i in alike):
        return named[0] if named else None
    after = alike[0] > 0 and alike[-1] == len(names) - 1
    return min(alike, key=lambda i: ((i > signal) != after, abs(i - signal)))


def columns_to_read(names: Sequence[str], wanted: Wanted) -> list[int]:
    """Return the positions of the wanted columns, their times and episodes, or of all if a name may be a tag."""
    found = [matches(names, c) or matches(names, vector_of(c)) for c in wanted.signals]
    if not wanted.signals or (not all(found) and len(names) <= NARROW):
        return list(range(len(names)))
    signals = {i for at in found for i in at}
    # In a list of files, a column may be asked for as "file.column".
    signals |= {i for i, name in enumerate(names) for c in wanted.names if c.endswith(f".{name}")}
    times = {own_time(names, i, time) for i in signals for time in wanted.time or TIME_WORDS}
    times |= {i for time in wanted.time for i in matches(names, time)[:1]}
    times |= {i - 1 for i in signals if i and wanted.time}
    if (episodes := episode_column(names)) is not None:
        times |= {episodes, *matches(names, "timestamp")}
    return sorted(signals | {i for i in times if i is not None})


def listing(names: Sequence[str]) -> str:
    """Return the first 30 names, quoted and joined by commas, for an error message."""
    return ", ".join(repr(name[:60]) for name in names[:30]) + " and more" * (len(names) > 30)
