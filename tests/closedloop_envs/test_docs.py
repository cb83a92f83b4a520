import re
from pathlib import Path

import gymnasium as gym
import pytest


@pytest.mark.parametrize("page", ["environments.md", "controllers.md"])
def test_each_code_block_runs_on_its_own(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    blocks = re.findall(r"```python\n(.*?)```", text, flags=re.DOTALL)
    assert blocks
    try:
        for block in blocks:
            exec(block, {})
    finally:
        for id in [id for id in gym.registry if id.startswith("Heater-")]:
            del gym.registry[id]
