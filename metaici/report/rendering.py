"""What all pages share: filling a template safely, and thinning long signals for a plot."""

from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from metaici import __version__
from metaici._util.wording import duration, listed, plain
from metaici._util.writing import write_file


def write_html(template: str, path: Path, **values: Any) -> None:
    """Fill one of this package's templates, and write the page. Every value is escaped, so users' text stays text."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {"plain": plain, "duration": duration, "listed": listed}
    page = environment.get_template(template).render(version=__version__, **values)
    write_file(path, "report", page.encode(errors="replace"))


def envelope(values: np.ndarray, points: int) -> np.ndarray:
    """Return about this many rows through which to draw a signal: the extremes of each stretch, so no peak is lost."""
    size = 2 * len(values) // points + 1
    blocks = np.pad(values, (0, -len(values) % size), mode="edge").reshape(-1, size)
    rows = size * np.arange(len(blocks)) + [blocks.argmin(axis=1), blocks.argmax(axis=1)]
    return np.unique(rows).clip(max=len(values) - 1)
