"""Install a wheel and a git URL of the last commit outside the checkout, and run the README and each tutorial.

Each page runs as it is written, in an empty folder, on the present environment's copies of the dependencies.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TUTORIALS = sorted(ROOT.glob("docs/tutorials/*.md"))


def blocks(page: Path) -> list[tuple[str, str]]:
    """The language and text of a page's Python blocks and, in a tutorial, of its `metaici` commands."""
    found = re.findall(r"```(\w+)\n(.*?)```", page.read_text("utf-8"), flags=re.DOTALL)
    return [(kind, text) for kind, text in found if kind == "python" or (page in TUTORIALS and text[:8] == "metaici ")]


def run(page: Path, site: Path, pictures: bool) -> None:
    parts = [text if kind == "python" else f"assert not os.system({text!r})" for kind, text in blocks(page)]
    program = "\n".join(["import os", *parts, f"assert metaici.__file__.startswith({str(site)!r})"])
    variables = {"PYTHONPATH": str(site), "PATH": f"{site / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-u", "-c", program], check=True, cwd=folder, env=os.environ | variables)
        for picture in Path(folder).glob("*.png") if pictures else ():
            shutil.copy(picture, page.parent)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", action="store_true", help="replace the tutorials' pictures with the new ones")
    args, pip, url = parser.parse_args(), [sys.executable, "-m", "pip", "--quiet"], f"git+{ROOT.as_uri()}"
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, url], check=True)
        for name, source in {"wheel": next(Path(folder).glob("*.whl")), "git": url}.items():
            subprocess.run([*pip, "install", "--no-deps", "--target", Path(folder) / name, source], check=True)
            for page in (ROOT / "README.md", *TUTORIALS):
                start = time.perf_counter()
                run(page, Path(folder) / name, args.pictures)
                print(f"{name}: {page.name} ran in {time.perf_counter() - start:.0f} s", flush=True)
