"""Converting a log's cells to numbers and to manual or automatic modes. A cell that holds neither becomes NaN."""

import re
from collections.abc import Iterable
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from metaici.logs.names import listing
from metaici.logs.table import Table

# A number under each decimal mark, with or without thousands marks.
_SPELLINGS = {
    mark: rf"[-+]?(?:(?:[1-9]\d{{0,2}}(?:[{other} ']\d{{3}})+|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    for mark, other in (".,", ",.")
}
_DECORATED = re.compile(r"([A-Za-z_]+ ?[:=] ?)?[-+]?[.,]?\d[\d.,' ]*?(?:[eE][-+]?\d+)?( ?[^\d.,\s+\-]{1,6})?")

MANUAL_WORDS = ("manual", "man", "m", "hand", "iman", "rout")
AUTO_WORDS = ("auto", "automatic", "aut", "a", "cas", "cascade", "rcas")
TRUTHS = {"true": 1.0, "on": 1.0, "yes": 1.0, "1": 1.0, "false": 0.0, "off": 0.0, "no": 0.0, "0": 0.0}


def as_text(column: pd.Series) -> pd.Series:
    """Return every cell as stripped text, with "" for a missing one."""
    return column.astype(object).where(column.notna(), "").astype(str).str.strip()


def numbers(table: Table, wanted: Iterable[int], decimal: str | None = None) -> dict[int, np.ndarray]:
    """Return the wanted columns as float arrays. They are read together, as one may reveal another's decimal mark."""
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ','; got {decimal!r}.")
    wanted = list(wanted)
    # Plain numbers throughout, the usual case, need none of the care below.
    if decimal != "," and all(table.cells[i].dtype == "str" for i in wanted):
        with suppress(ValueError):
            return _finite({i: table.cells[i].replace("", "nan").astype(float).to_numpy() for i in wanted})
    found, texts = {}, {}
    for i in wanted:
        column = table.cells[i]
        if column.dtype.kind in "cmM":
            raise ValueError(f"{table.names[i]!r} holds {column.dtype} values, where real numbers are expected.")
        if column.dtype.kind in "biuf":
            found[i] = column.to_numpy(dtype=float, na_value=np.nan, copy=True)
            continue
        found[i] = np.full(len(column), np.nan)
        if column.dtype == object:  # A spreadsheet's own numbers have no spelling.
            typed = column.map(lambda cell: isinstance(cell, Real)).to_numpy(dtype=bool)
            found[i][typed] = column[typed].astype(float)
            column = column.mask(typed, "")
        texts[i] = _strip_decoration(as_text(column) if column.dtype != "str" else column.fillna("").str.strip())

    fits = {
        i: {mark: text.str.fullmatch(pattern).to_numpy(dtype=bool) for mark, pattern in _SPELLINGS.items()}
        for i, text in texts.items()
    }
    votes = {i: int(fit[","].sum()) - int(fit["."].sum()) for i, fit in fits.items()}
    for i, text in texts.items():
        vote = votes[i] or sum(votes.values())
        mark = decimal or (
            "," if vote > 0 else "." if vote < 0 else _ambiguous_decimal_mark(table, i, text[fits[i][","]])
        )
        valid = fits[i][mark]
        digits = text[valid].str.replace(f"[{'.,'.replace(mark, '')} ']", "", regex=True).str.replace(",", ".")
        found[i][valid] = digits.astype(float)
        _require_legible(table, i, ~valid & text.str.contains(r"\d").to_numpy(dtype=bool), np.isfinite(found[i]))
    return _finite(found)


def _finite(columns: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
    return {i: np.where(np.isfinite(values), values, np.nan) for i, values in columns.items()}


def _strip_decoration(text: pd.Series) -> pd.Series:
    """Return the cells without typographic signs, and without a label or unit that they share, as in "temp:25.3 C"."""
    if text.str.contains(r"[^ -~]").any():
        text = text.str.normalize("NFKC").str.replace("[\u2212\u2013]", "-", regex=True).str.replace("\u2019", "'")
    if text.str.contains(r"\d[-)]$").any():  # Negative numbers as spreadsheets and ledgers show them.
        text = text.str.replace(r"^\((\d[\d.,]*)\)$|^(\d[\d.,]*)-$", r"-\1\2", regex=True)
    if text.iloc[len(text) // 2 :].head(1).str.casefold().isin(list(TRUTHS)).any():  # A relay's ON and OFF.
        text = text.str.casefold().replace({word: f"{value:.0f}" for word, value in TRUTHS.items()})
    sample = (_DECORATED.fullmatch(cell) for cell in text.iloc[:: len(text) // 50 + 1])
    shared = pd.Series([match.groups("") for match in sample if match] or [("", "")]).mode()[0]
    return text.str.removeprefix(shared[0]).str.removesuffix(shared[1]) if any(shared) else text


def _ambiguous_decimal_mark(table: Table, i: int, valid: pd.Series) -> str:
    """Return the decimal mark of a column whose numbers can be read under either mark, or raise if that matters."""
    doubtful = valid[valid.str.contains(",")]
    if len(doubtful) and table.decimal is None:
        raise ValueError(
            f"{doubtful.iloc[0]!r} in {table.names[i]!r}, {table.row_word} {doubtful.index[0]}, may have a decimal "
            "comma or a thousands comma. Give decimal=',' or decimal='.'."
        )
    return "," if len(doubtful) else "."


def _require_legible(table: Table, i: int, garbled: np.ndarray, valid: np.ndarray) -> None:
    """Refuse a column with many garbled cells. A few are lost samples, but many mean an unknown notation."""
    among = garbled & (np.cumsum(valid) > 0) if valid.any() else garbled
    if among.sum() > max(0.05 * valid.sum(), 10 * valid.any()):
        row = int(among.argmax() if valid.any() else np.flatnonzero(among)[-1])
        raise ValueError(
            f"{among.sum()} cells of {table.names[i]!r} are not plain numbers, such as {table.quote(i, row)}. "
            "Write them with one decimal mark and one unit."
        )


def modes(table: Table, i: int, role: str, value: Any = None) -> np.ndarray:
    """Return 1 in the rows where the loop is in manual, and else 0.

    `role` is "manual" or "auto". A cell that equals `value`, or by default a true one, means that mode.
    """
    text = as_text(table.cells[i]).str.normalize("NFKC").str.casefold().str.replace(r"[.,]0*$", "", regex=True)
    if value is not None:
        marked = (text == re.sub(r"\.0+$", "", str(value).strip().casefold())).astype(float).where(text != "")
        if not (marked == 1).any():
            raise ValueError(
                f"{table.names[i]!r} is never {value!r}. Its values are {listing(list(text.unique()))}. If the loop "
                "never was in that mode, give the value of the other one."
            )
    else:
        words = dict.fromkeys(MANUAL_WORDS, float(role == "manual")) | dict.fromkeys(AUTO_WORDS, float(role == "auto"))
        marked = max((text.map(meanings).astype(float) for meanings in (words, TRUTHS)), key=lambda m: m.count())
        if (marked.isna() & (text != "")).sum() > 5:  # A few are titles and units.
            raise ValueError(
                f"{table.names[i]!r} holds {listing(list(text.unique()))}, and it is not clear which mean manual. "
                f"Give the column with the value, as in {role}=({table.names[i]!r}, VALUE)."
            )
    return np.array(marked if role == "manual" else 1 - marked, dtype=float)
