"""The paper's methods as users meet them: in files of the first release, and in the example."""

import re
import runpy

import gymnasium as gym
import numpy as np
import pytest
from plants import ROOT, family
from short_runs import TASKS

import metaici
from metaici.protocols import lienard_fit

pytestmark = pytest.mark.filterwarnings("ignore::metaici.FitWarning")


@pytest.mark.parametrize(
    ("name", "expected"), [("ren-maml", [-0.16713537, 0.22919830]), ("koopman-hybrid", [0.66605038, -0.36142414])]
)
def test_files_of_the_first_release_give_the_same_output(name, expected):
    folder = ROOT / "tests" / "metaici" / "files"
    prior, model = (metaici.load(folder / f"v1-{name}-{kind}.safetensors") for kind in ("prior", "model"))
    for found in (model, prior.adapt(TASKS[0])):
        assert found.simulate(np.ones(5), y0=[0.5, 0.0])[-1] == pytest.approx(expected, abs=1e-5)


def test_the_example_learns_both_plants(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["paper_methods", "--short"])
    runpy.run_path(str(ROOT / "examples" / "paper_methods.py"), run_name="__main__")
    fit, nrmse = map(float, re.findall(r"open-loop (?:FIT|NRMSE) (\S+)", capsys.readouterr().out))
    assert fit > 20
    assert nrmse < 0.8


def test_a_ren_that_is_adapted_from_one_episode_stays_accurate():
    prior = metaici.meta_fit(family("Lienard", 10, 6), operator=metaici.REN(3, 3), learner=metaici.Context())
    targets = [metaici.collect(gym.make("Lienard-ClosedLoop-v0"), seed=seed) for seed in range(700, 704)]
    assert min(lienard_fit(prior.adapt(target)) for target in targets) > 95
