"""Build the documentation site in build/site: `python docs/build_site.py`.

The pages are copied to build/pages in the repository's layout, so that the same links work in the repository and on
the site. A reference page is written for each package, and Zensical then builds the site as zensical.toml describes.
"""

import importlib
import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).resolve().parents[1]
STAGE = ROOT / "build" / "pages"
PAGES = ("README.md", "CHANGELOG.md", "benchmarks/README.md", "docs/**/*.md", "docs/**/*.png", "examples/*.py")
# Each package, with the classes that its calls return and that it does not export.
PACKAGES = {
    "metaici": (
        "models.evaluation.Evaluation",
        "models.simulation.LoopResponse",
        "models.process.ProcessModel",
        "systems.certificate.Claim",
        "diagnosis.scoring.SharedOscillation",
        "recovery.laws.LawCheck",
        "logs.reading.Log",
    ),
    "metaici.baselines": (),
    "metaici.reduced": (),
    "closedloop_envs": (),
}


def stage_pages() -> None:
    """Fill build/pages with the manual's files and with a reference page for each package."""
    shutil.rmtree(STAGE, ignore_errors=True)
    for path in (path for pattern in PAGES for path in ROOT.glob(pattern)):
        target = STAGE / path.relative_to(ROOT)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
    (STAGE / "api").mkdir()
    for name in PACKAGES:
        (STAGE / "api" / f"{name}.md").write_text(reference(name), "utf-8")


def reference(name: str) -> str:
    """Return a Markdown page that lists every name in the package's `__all__`."""
    package, lines = importlib.import_module(name), []
    public = sorted(package.__all__, key=str.lower)
    sections = {
        "Functions": [each for each in public if inspect.isfunction(getattr(package, each))],
        "Classes": [each for each in public if inspect.isclass(getattr(package, each))],
        "Results": PACKAGES[name],
    }
    for title, members in sections.items():
        lines += [f"## {title}", *(f"::: {name}.{member}" for member in members)] if members else []
    return "\n\n".join([f"# {name}", inspect.getdoc(package) or "", *lines])


class Arguments(griffe.Extension):
    """Turns the plain-text docstrings into Markdown while the reference is built. Indented examples stay code."""

    def on_instance(self, *, obj: Any, **_: Any) -> None:
        if obj.docstring:
            paragraphs = obj.docstring.value.split("\n\n")
            obj.docstring.value = "\n\n".join(text if text[:4] == "    " else markdown(text) for text in paragraphs)


def markdown(text: str) -> str:
    """Return a paragraph as Markdown: lines `name: meaning` become a list, and `*`, `[` and `<` stay as written."""
    text = re.sub(r"`[^`]*`|([*\[])|<", lambda m: f"\\{m[1]}" if m[1] else m[0] if m[0] != "<" else "&lt;", text)
    text, items = re.subn(r"^([a-z_]\w*(?:, \w+)*): ", r"\n- `\1`: ", text, flags=re.MULTILINE)
    # A line that neither starts an item nor is indented under one ends the list.
    return re.sub(r"^((?:- |    ).*\n)(?=\w)", r"\1\n", text, flags=re.MULTILINE) if items else text


if __name__ == "__main__":
    stage_pages()
    sys.exit(subprocess.call([sys.executable, "-m", "zensical", "build", "--clean", "--strict"], cwd=ROOT))
