"""Keeping a long run's state on disk, so that the same call resumes it."""

import hashlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from metaici._util import archive
from metaici._util.process_group import ProcessGroup
from metaici.data.episode import Episode

State = tuple[dict[str, Any], dict[str, np.ndarray]]

# Seconds between saves.
INTERVAL = 20.0


@dataclass
class Checkpoint:
    """The file in which a long run keeps its progress. Only process 0 touches it, and with no path nothing is kept.

    A state is a JSON description and named arrays. `run` identifies the data and the settings.
    """

    path: Path | None = None
    run: str = ""
    ranks: ProcessGroup = field(default_factory=ProcessGroup)
    saved: float = field(default_factory=time.monotonic)
    name: str = ""
    sections: dict[str, State] = field(default_factory=dict)

    @classmethod
    def of(
        cls, path: str | os.PathLike[str] | None, settings: str, tasks: list[list[Episode]], ranks: ProcessGroup
    ) -> "Checkpoint":
        """Return the checkpoint of a run with these settings. `tasks` are the source plants that this process holds."""
        if path is None:
            return cls()
        if not all(ranks.gather([ranks.rank > 0 or Path(path).resolve().parent.is_dir()])):
            raise FileNotFoundError(f"Cannot keep the checkpoint {os.fspath(path)}: its folder does not exist.")
        digests = ranks.gather([_digest(task) for task in tasks])
        return cls(Path(path), hashlib.sha256(" ".join([settings, *digests]).encode()).hexdigest(), ranks)

    def section(self, operator: object) -> "Checkpoint":
        """Return the part of the file that belongs to this kind of operator. The default tries several in one run."""
        return replace(self, name=type(operator).__name__)

    def load(self) -> State | None:
        """Return the state that was last saved in this section, or None. A checkpoint of another run is refused."""
        if self.path is None:
            return None
        found = self.ranks.gather([archive.read(self.path)] if self.ranks.rank == 0 and self.path.exists() else [])
        if not found:
            return None
        kind, description, arrays = found[0]
        if kind != "checkpoint" or description["run"] != self.run or "sections" not in description:
            raise ValueError(
                f"{self.path} is not a checkpoint of this run: the data, the seed or a setting differs. "
                "Name another file, or delete that one to start again."
            )
        self.sections |= {name: (state, archive.group(arrays, name)) for name, state in description["sections"].items()}
        return self.sections.get(self.name)

    def save(self, state: Callable[[], State], now: bool = False) -> None:
        """Save `state()` if `INTERVAL` seconds have passed or `now` is set.

        Every process calls `state`, so it may gather.
        """
        if self.path is not None and self.ranks.sum(now or time.monotonic() - self.saved >= INTERVAL):
            self.sections[self.name] = state()
            if self.ranks.rank == 0:
                descriptions, arrays = ({name: each[i] for name, each in self.sections.items()} for i in (0, 1))
                archive.write(
                    self.path, "checkpoint", {"run": self.run, "sections": descriptions}, archive.prefixed(**arrays)
                )  # type: ignore[arg-type]
            self.saved = time.monotonic()


def _digest(task: list[Episode]) -> str:
    digest = hashlib.sha256()
    for episode in task:
        for array in (episode.y, episode.u, episode.r, episode.setpoint, episode.closed):
            digest.update(array.tobytes())
        digest.update(stable_name(episode.controller).encode())
    return digest.hexdigest()


def stable_name(part: object) -> str:
    """Return the object's repr, or its class name if the repr would hold an address that changes between runs."""
    return type(part).__qualname__ if type(part).__repr__ is object.__repr__ else repr(part)
