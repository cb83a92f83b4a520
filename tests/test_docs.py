"""The Python blocks of each page run in order, in an empty folder."""

import re
import sys
from functools import partial
from types import ModuleType

import gymnasium as gym
import pytest
from plants import ROOT

import closedloop_envs

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [page for page in MANUAL if "```python" in page.read_text("utf-8")]


def few(sample, env_id, n, **keywords):
    return sample(env_id, min(n, 8), **keywords)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(closedloop_envs, "sample_tasks", partial(few, closedloop_envs.sample_tasks))
    monkeypatch.setitem(sys.modules, "page", ModuleType("page"))  # So that a page's own classes pickle.
    known, names = set(gym.registry), vars(sys.modules["page"])
    try:
        for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), flags=re.DOTALL):
            exec(block, names)
    finally:
        for env_id in set(gym.registry) - known:
            del gym.registry[env_id]


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
