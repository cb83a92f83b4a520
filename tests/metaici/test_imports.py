"""The default path starts like a small tool: it loads none of the large libraries that it does not use."""

import os
import subprocess
import sys

import pandas as pd
from plants import ROOT, oven_episode

PROGRAM = """
import sys
import metaici
from metaici.cli import main

def loaded(*names):
    print("loaded:", *[name for name in names if name in sys.modules])

loaded("numpy", "numba", "gymnasium")
log = metaici.read_log("log.csv", time="t", y="y", u="u", setpoint="w")
metaici.fit(log, progress=False).export_c("model.c")
loaded("torch", "matplotlib", "control")
assert main("fit log.csv --time t --y y --u u --setpoint w --out model".split()) == 0
loaded("torch", "numba")
"""


def test_fitting_a_log_loads_no_torch(tmp_path):
    episode = oven_episode()
    columns = {"y": episode.y[:-1, 0], "u": episode.u[:, 0], "w": episode.setpoint[:, 0]}
    pd.DataFrame(columns).rename_axis("t").to_csv(tmp_path / "log.csv")
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    lines = [line.split()[1:] for line in done.stdout.splitlines() if line.startswith(b"loaded:")]
    assert lines == [[], [], [b"numba"]]
