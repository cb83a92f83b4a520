"""Install a wheel and a git URL of the last commit outside the checkout, and run them as a new user would.

The quick start is timed with nothing compiled yet. Then come `metaici benchmark` on one family, the README and each
tutorial. Each runs as it is written, in an empty folder, on the present environment's copies of the dependencies.
"""

import argparse
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FIRST_STEPS = {
    "the quick start": [sys.executable, str(ROOT / "examples" / "quickstart.py")],
    "metaici benchmark": ["metaici", "benchmark", "--families", "Pendulum"],
}
TUTORIALS = sorted(ROOT.glob("docs/tutorials/*.md"))


def blocks(page: Path) -> list[tuple[str, str]]:
    """The language and text of a page's Python blocks and, in a tutorial, of its `metaici` commands."""
    found = re.findall(r"```(\w+)\n(.*?)```", page.read_text("utf-8"), flags=re.DOTALL)
    return [(kind, text) for kind, text in found if kind == "python" or (page in TUTORIALS and text[:8] == "metaici ")]


def variables(site: Path) -> dict[str, str]:
    """Return the environment of a user who has installed the packages in `site`, with a cache of their own."""
    path = f"{site / 'bin'}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PYTHONPATH": str(site), "PATH": path, "METAICI_CACHE": str(site / "cache")}


def cpu_seconds(command: list[str], site: Path) -> float:
    """Run a command in an empty folder, and return the CPU time that it took."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(command, check=True, cwd=folder, env=variables(site))
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def run(page: Path, site: Path, pictures: bool) -> None:
    parts = [text if kind == "python" else f"assert not os.system({text!r})" for kind, text in blocks(page)]
    program = "\n".join(["import os", *parts, f"assert metaici.__file__.startswith({str(site)!r})"])
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-u", "-c", program], check=True, cwd=folder, env=variables(site))
        for picture in Path(folder).glob("*.png") if pictures else ():
            shutil.copy(picture, page.parent)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", action="store_true", help="replace the tutorials' pictures with the new ones")
    parser.add_argument("--no-pages", action="store_true", help="leave out the README and the tutorials")
    args, pip, url = parser.parse_args(), [sys.executable, "-m", "pip", "--quiet"], f"git+{ROOT.as_uri()}"
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, url], check=True)
        for name, source in {"wheel": next(Path(folder).glob("*.whl")), "git": url}.items():
            subprocess.run([*pip, "install", "--no-deps", "--target", Path(folder) / name, source], check=True)
            for step, command in FIRST_STEPS.items():
                print(f"{name}: {step} took {cpu_seconds(command, Path(folder) / name):.0f} CPU seconds", flush=True)
            for page in () if args.no_pages else (ROOT / "README.md", *TUTORIALS):
                start = time.perf_counter()
                run(page, Path(folder) / name, args.pictures)
                print(f"{name}: {page.name} ran in {time.perf_counter() - start:.0f} s", flush=True)
