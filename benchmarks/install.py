"""Install a wheel and a git URL of the last commit, each outside the checkout, and run the README's snippet.

Each goes into an empty folder, and uses the present environment's copies of the dependencies.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

if __name__ == "__main__":
    snippet = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), flags=re.DOTALL)[0]
    pip, url = [sys.executable, "-m", "pip", "--quiet"], f"git+{ROOT.as_uri()}"
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, url], check=True)
        for name, source in {"wheel": next(Path(folder).glob("*.whl")), "git": url}.items():
            site = Path(folder) / name
            subprocess.run([*pip, "install", "--no-deps", "--target", site, source], check=True)
            check = f"assert all(m.__file__.startswith({str(site)!r}) for m in (metaici, closedloop_envs))"
            environment = os.environ | {"PYTHONPATH": str(site)}
            subprocess.run([sys.executable, "-c", snippet + check], check=True, cwd=folder, env=environment)
            print(f"{name}: installed, and the snippet ran")
