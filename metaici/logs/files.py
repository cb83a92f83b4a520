"""The files of one run, and which of them holds which signal."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import product
from pathlib import Path
from typing import Any, TypeAlias

from metaici.logs.formats.opening import Source, open_table
from metaici.logs.formats.tags import value_columns
from metaici.logs.names import Column, MissingColumn, Wanted, listing, matches, positions
from metaici.logs.places import Places
from metaici.logs.table import require_size

Sources: TypeAlias = Source | Sequence[Source]


def name_of(source: Sources) -> str:
    """Return the name by which error messages refer to a log."""
    if isinstance(source, list | tuple) and source:
        return ", ".join(map(name_of, source[:3])) + f" and {len(source) - 3} more" * (len(source) > 3)
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"The {type(source).__name__}"


@contextmanager
def about(source: Sources) -> Iterator[str]:
    """Open a context that yields the log's name, and puts that name before the message of any ValueError."""
    try:
        yield name_of(source)
    except ValueError as error:
        kind = MissingColumn if isinstance(error, MissingColumn) else ValueError
        raise kind(f"{name_of(source)}: {error}") from error


class Files:
    """The tables of one run's files. `columns` records where each stream that was asked for lies in each table."""

    def __init__(self, source: Sources, wanted: Wanted, options: dict[str, Any]) -> None:
        sources = list(source) if isinstance(source, list | tuple) else [source]
        if not sources:
            raise ValueError("It holds no file.")
        paths = [Path(one) if isinstance(one, str | os.PathLike) else None for one in sources]
        require_size(sum(path.stat().st_size for path in paths if path), "bytes")
        self.wanted, self.tables, several = wanted, [], len(sources) > 1
        self.columns: list[dict[int, int]] = []
        self.stems = [path.stem if path and several else "" for path in paths]
        for one in sources:
            with about(one) if several else nullcontext():
                self.tables.append(open_table(one, wanted, **options))  # type: ignore[arg-type]
        names = [path.name if path else f"table {k}" for k, path in enumerate(paths)]
        self.places = Places([table.row_word for table in self.tables], names if several else [])

    def _find_in(self, k: int, column: Column) -> list[int]:
        """Return the positions of a column in table k.

        It may be called "file.column", or "file" if it is the only value.
        """
        table, stem = self.tables[k], self.stems[k]
        if table.has(column):
            return table.find(column)
        if not stem or not isinstance(column, str):
            return []
        if matches([stem], column):
            time = {i for name in self.wanted.time for i in matches(table.names, name)} | {table.time}
            found, settled = value_columns(table, time)
            return table.elements.get(found[0], found[:1]) if settled else []
        found = matches([f"{stem}.{name}" for name in table.names], column)
        return table.find(table.names[found[0]].removesuffix("[0]" * (len(found) > 1))) if found else []

    def has(self, column: Column) -> bool:
        """Return whether any of the files has this column."""
        return any(self._find_in(k, column) for k in range(len(self.tables)))

    def find(self, column: Column) -> list[tuple[int, str]]:
        """Register the streams that a column stands for, and return the index and the name of each."""
        found = {k: at for k in range(len(self.tables)) if (at := self._find_in(k, column))}
        if not found:
            positions(list(dict.fromkeys(name for t in self.tables for name in t.searched(column))), column)
        if len({len(at) for at in found.values()}) != 1:
            raise ValueError(f"{column!r} must have the same number of channels in every file.")
        streams, (k, first) = [], next(iter(found.items()))
        for j, i in enumerate(first):
            if (own := {k: at[j] for k, at in found.items()}) not in self.columns:
                self.columns.append(own)
            name = self.tables[k].names[i] if self.tables[k].has(column) else f"{column}{f'[{j}]' * (len(first) > 1)}"
            streams.append((self.columns.index(own), name))
        return streams

    def require_consistent(self) -> None:
        """Refuse files that share some of their signals but not all.

        They must follow on in time, or hold different signals.
        """
        for a, b in product(self.columns, repeat=2):
            if (both := set(a) & set(b)) and (lacking := set(a) - set(b)):
                k, files = min(both), self.places.files
                name = self.tables[k].names[b[k]]
                raise ValueError(
                    f"{files[min(lacking)]} has no column {name!r}, yet shares another with {files[k]}. If they hold "
                    f"different signals, name each with its file, as in '{self.stems[k]}.{name}'."
                )
        if unused := set(range(len(self.tables))) - {k for at in self.columns for k in at}:
            table = self.tables[min(unused)]
            raise ValueError(
                f"{self.places.files[min(unused)]} holds none of the signals, only {listing(table.names)}."
            )
