"""Turning a historian's long format, with one row for each tag and time, into one column for each tag."""

import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from metaici.logs.cells import as_text
from metaici.logs.clocks.seconds import is_stamped
from metaici.logs.names import NARROW, Wanted, matches, plain, vector_of
from metaici.logs.table import MAX_TAGS, Table, require_size

_TAG = r"tag|name|signal|variable|point|item|field|entity|channel|sensor"
_VALUE = r"value|^val$|wert$|^state$|^reading$"
_QUALITY = r"quality|^validity$|^status$"


def spread_tags(table: Table, wanted: Wanted) -> Table:
    """Return the table with a new column for each tag, if the wanted names that it lacks are tags in one column.

    Where a row holds several values and none is named as the value, the columns are "tag.column".
    """
    lacking = [column for column in wanted.signals if isinstance(column, str) and not table.has(column)]
    if (wanted.signals and not lacking) or len(table.names) > NARROW:
        return table
    time = {i for column in wanted.time for i in matches(table.names, column)} | {table.time} - {None}
    quality = [i for i in table.cells if re.search(_QUALITY, plain(table.names[i]))]
    words = [i for i in table.cells if i not in {*time, *quality} and _holds_words(table.cells[i])]
    labels = {i: _distinct(table.cells[i]) for i in words}
    parts = {part for name in lacking for part in (name, *name.rpartition(".")[::2])}
    for i, (_, tags) in labels.items():
        # So many labels may also be remarks, in a table that lacks a name because it was misspelt.
        if len(tags) > MAX_TAGS and lacking and (re.search(_TAG, plain(table.names[i])) or parts & set(tags)):
            require_size(len(tags), "tags")
    labels = {i: (codes, tags) for i, (codes, tags) in labels.items() if len(tags) <= MAX_TAGS}
    found = {i: sum(bool(matches(tags, part)) for part in parts) for i, (_, tags) in labels.items()}
    named = {i: bool(re.search(_TAG, plain(table.names[i]))) for i in labels}
    at = max(labels, key=lambda i: (found[i], named[i]), default=None)
    if at is None or not (found[at] or named[at]):
        return table
    codes, tags = labels.pop(at)
    values, settled = value_columns(table, {at, *time, *quality})
    for other, prefixes in labels.values():
        # Several loops may each have a "PV". Their rows then share a tag and a time, and differ in another label.
        if time and _repeats(table, time, codes) > 0.3 > _repeats(table, time, both := other * len(tags) + codes):
            codes, pairs = pd.factorize(both)
            tags = [f"{prefixes[pair // len(tags)]}.{tags[pair % len(tags)]}" for pair in pairs]

    columns = (
        [(k, values) for k in range(len(tags))] if settled else [(k, [i]) for k in range(len(tags)) for i in values]
    )
    names = [tags[k] if settled else f"{tags[k]}.{table.names[among[0]]}" for k, among in columns]
    stems = {vector_of(name) for name in lacking}
    used = {j for name in {*lacking, *stems} for j in matches(names, name)} if lacking else range(min(len(names), 200))
    bad = np.any([_is_bad(table.cells[i]) for i in quality], axis=0) if quality else np.zeros(len(codes), dtype=bool)
    cells = dict(table.cells)
    for j in used:
        rows = codes == columns[j][0]
        own = [table.cells[i][rows] for i in columns[j][1]]
        # Some historians have a column for each type of value.
        column = max(own, key=lambda cells: as_text(cells).str.contains(r"\d").sum()) if len(own) > 1 else own[0]
        cells[len(table.names) + j] = column.astype(object).mask(bad[rows], "Bad") if bad[rows].any() else column
    return replace(table, names=[*table.names, *names], cells=cells, ragged=True)


def value_columns(table: Table, taken: Collection[int | None]) -> tuple[list[int], bool]:
    """Return the columns that may hold a tag's value, and whether their names or their number leave no doubt."""
    free = [i for i in table.cells if i not in taken and not re.search(_QUALITY, plain(table.names[i]))]
    named = matches(table.names, "value") or [i for i in free if re.search(_VALUE, plain(table.names[i]))]
    if named := [i for i in named if i in free]:
        return named, True
    numeric = [i for i in free if not _holds_words(table.cells[i]) and not is_stamped(table.cells[i])]
    return numeric, len(numeric) == 1


def _holds_words(column: pd.Series) -> bool:
    if column.dtype.kind != "O":
        return False
    sample = [cell for cell in column.iloc[:: len(column) // 200 + 1].dropna() if not isinstance(cell, str) or cell]
    words = sum(isinstance(cell, str) and bool(re.search(r"[^\W\d_eE]|^[eE]", cell)) for cell in sample)
    return 2 * words > len(sample) and not is_stamped(column)


def _distinct(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return an integer code for each row's label, and the label of each code. Rare misspellings are merged."""
    codes, labels = pd.factorize(column if column.dtype == "str" else as_text(column), use_na_sentinel=False)
    if len(labels) > MAX_TAGS:
        return codes, [str(label) for label in labels]
    # A rare spelling of a tag is a slip, while a common one may be another tag.
    counts, same = np.bincount(codes), np.arange(len(labels))
    usual: dict[str, int] = {}
    for code in np.argsort(-counts, kind="stable"):
        first = usual.setdefault(plain(str(labels[code])).rstrip("."), code)
        same[code] = first if 10 * counts[code] < counts[first] else code
    kept, same = np.unique(same, return_inverse=True)
    return same[codes], [str(label) for label in labels[kept]]


def _repeats(table: Table, time: Collection[int | None], codes: np.ndarray) -> float:
    """Return the share of the rows that repeat the code and the time of an earlier row."""
    times = {i: column for i, column in table.cells.items() if i in time}
    return float(pd.DataFrame(times).assign(code=codes).duplicated().mean())


def _is_bad(quality: pd.Series) -> np.ndarray:
    """Return a mask of the rows of bad quality. Systems differ in their codes, so the commonest code counts as good."""
    codes, labels = pd.factorize(as_text(quality).str.casefold())
    usual = np.arange(len(labels)) == np.bincount(codes).argmax()
    bad = labels.str.contains(r"bad|invalid|fail") | (~usual & labels.str.fullmatch(r"[\d.]+"))
    return np.asarray(bad)[codes]
