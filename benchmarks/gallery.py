"""Draw the pictures of docs/reference/families.md: for each family, a rendered frame beside one closed-loop episode."""

import argparse
from pathlib import Path

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
from PIL import Image

from closedloop_envs import families
from closedloop_envs.rendering import OUTPUT, SETPOINT

FOLDER = Path(__file__).resolve().parents[1] / "docs" / "reference" / "families"


def draw(name: str, seed: int = 3) -> None:
    """Run the default member under its controller and excitation, and save its picture."""
    env = gym.make(f"{name}-ClosedLoop-v0", render_mode="rgb_array").unwrapped
    task, steps = env.task, env.family.closed_loop_steps
    observation, info = env.reset(seed=seed)
    y, setpoint, u, frame, farthest = [], [], [], None, 0.0
    for r in task.excitation(np.random.default_rng(seed), 1, steps)[0]:
        y.append(observation[: task.ny])
        setpoint.append(info["setpoint"])
        # The frame is that in which the plant is farthest from its setpoint.
        if (distance := np.linalg.norm((y[-1] - setpoint[-1]) / np.ptp(task.output_range, axis=0))) > farthest:
            frame, farthest = env.render(), distance
        observation, *_, info = env.step(r)
        u.append(info["u"])

    shown = range(task.ny) if task.ny <= 3 else (task.ny // 4, 3 * task.ny // 4)
    rows = [f"y{i + 1}" for i in shown] + ["u"]
    figure, axes = plt.subplot_mosaic(
        [["frame", row] for row in rows], figsize=(8, 2.6), width_ratios=(3, 4), layout="constrained"
    )
    axes["frame"].imshow(frame)
    axes["frame"].set_axis_off()
    time = task.dt * np.arange(steps)
    for i in shown:
        axes[f"y{i + 1}"].plot(time, np.array(setpoint)[:, i], color=SETPOINT, linewidth=1)
        axes[f"y{i + 1}"].plot(time, np.array(y)[:, i], color=OUTPUT, linewidth=1.2)
    for column, grey in zip(np.transpose(u), ("0.15", "0.6"), strict=False):
        axes["u"].plot(time, column, color=grey, linewidth=0.8)
    for row in rows:
        axes[row].set(ylabel=row, xlim=(0, time[-1]))
        axes[row].tick_params(labelsize=8, labelbottom=row == "u")
        axes[row].spines[["top", "right"]].set_visible(False)
    axes["u"].set_xlabel("time", fontsize=8, labelpad=0)
    figure.align_ylabels([axes[row] for row in rows])

    figure.canvas.draw()
    picture = Image.fromarray(np.asarray(figure.canvas.buffer_rgba())).convert("RGB")
    picture.quantize(32, Image.Quantize.FASTOCTREE).save(FOLDER / f"{name.lower()}.png", optimize=True)
    plt.close(figure)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=families())
    FOLDER.mkdir(exist_ok=True)
    for family in parser.parse_args().families:
        draw(family)
