"""The Python blocks of each page run in order, in an empty folder, and give the values that the page claims."""

import re
import shlex
import sys
from functools import partial
from pathlib import Path
from types import ModuleType

import gymnasium as gym
import numpy as np
import pytest
from plants import ROOT

import closedloop_envs
from benchmarks.install import blocks
from metaici import benchmark, cli  # noqa: F401 (It must load before a test shortens `sample_tasks`.)

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [page for page in MANUAL if "```python" in page.read_text("utf-8")]


def few(sample, env_id, n, **keywords):
    return sample(env_id, min(n, 8), **keywords)


def swings_as_the_true_pendulum(page, printed):
    x, true = np.array([1.8, 0.0]), page.target.unwrapped.plant
    for _ in range(40):
        x = true.step(x, np.zeros(1))
    assert page.y[40] == pytest.approx(x, abs=0.15)


def finds_the_gain(page, printed):
    assert "falls to 0.00% if kp is 0.7 (not 0.9)" in printed
    assert page.pi.kp == pytest.approx(0.7, rel=1e-3)


def finds_the_parameters(page, printed):
    found = [float(re.search(rf"^{name} +([\d.]+)", printed, re.MULTILINE)[1]) for name in ("stiffness", "damping")]
    assert found == pytest.approx([4, 0.4], rel=0.05)


def prints_the_input(page, printed):
    assert printed.startswith("[35.25]")


def predicts_a_new_episode(page, printed):
    assert page.model.evaluate(page.test).fit_open_loop > 85


def exports_the_pendulum(page, printed):
    assert page.u.grad.item() == pytest.approx(0.05, rel=0.1)
    assert "void pendulum_init(" in Path("pendulum.c").read_text()


def retunes_the_oven(page, printed):
    found = page.model.process_model()
    assert [found.gain, *found.time_constants, found.dead_time] == pytest.approx([1.5, 90, 20, 10], rel=0.25)
    before, after = (page.oven(pid, page.targets, page.door)["Temperature"] for pid in (page.present, page.tuned))
    assert sum(abs(after - page.targets)) < sum(abs(before - page.targets)) / 3
    assert "Retuning the controller: Yes" in printed


def gains_from_the_prior(page, printed):
    adapted, alone = (np.abs(m.simulate(page.u, y0=page.y0) - page.true).mean() for m in (page.model, page.alone))
    assert adapted < min(0.15, alone)


def stands_in_for_the_real_env(page, printed):
    real, learned = (page.run(env, 1)[1][:20] for env in page.envs.values())
    assert learned == pytest.approx(real, abs=0.1)


def reports_the_change(page, printed):
    (time,) = re.findall(r"changed at about ([\d.]+) s", printed)
    assert 5 <= float(time) < 6
    assert abs(np.log(page.estimator.model.poles([0, 0])[0])) / 0.05 == pytest.approx(2.4, rel=0.02)


def holds_the_pendulum_after_a_change(page, printed):
    assert 60 <= int(re.findall(r"A change at step (\d+)", printed)[0]) < 80
    assert page.y[0] == pytest.approx(0.5, abs=0.05)


def schedules_the_gains(page, printed):
    schedule = page.advice.schedule.controller
    assert schedule.at(30).kp / schedule.at(90).kp == pytest.approx(3, rel=0.25)
    assert page.run.y[-1] == pytest.approx(35, abs=0.1)


CLAIMS = {
    "loop-structures.md": schedules_the_gains,
    "online.md": reports_the_change,
    "policy.md": stands_in_for_the_real_env,
    "retune.md": retunes_the_oven,
    "fleet.md": gains_from_the_prior,
    "README.md": swings_as_the_true_pendulum,
    "logs.md": finds_the_gain,
    "learning.md": finds_the_parameters,
    "equations.md": finds_the_parameters,
    "controllers.md": prints_the_input,
    "models.md": predicts_a_new_episode,
    "export.md": exports_the_pendulum,
    "mpc.md": holds_the_pendulum_after_a_change,
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_the_code_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(closedloop_envs, "sample_tasks", partial(few, closedloop_envs.sample_tasks))
    if "PPO" in page.read_text("utf-8"):
        from stable_baselines3 import PPO

        monkeypatch.setattr(PPO, "learn", lambda policy, steps, learn=PPO.learn: learn(policy, min(steps, 2000)))
    monkeypatch.setitem(sys.modules, "page", ModuleType("page"))  # So that a page's own classes pickle.
    known, names = set(gym.registry), vars(sys.modules["page"])
    try:
        for kind, text in blocks(page):
            assert not (exec(text, names) if kind == "python" else cli.main(shlex.split(text)[1:]))
        if claim := CLAIMS.get(page.name):
            claim(sys.modules["page"], capsys.readouterr().out)
    finally:
        for env_id in set(gym.registry) - known:
            del gym.registry[env_id]


@pytest.mark.parametrize("page", [ROOT / "CHANGELOG.md", *MANUAL], ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
