"""Learn a pendulum's open-loop dynamics from 10 seconds of closed-loop data, with a prior from 64 others."""

import argparse
import time

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np

import closedloop_envs
import metaici
from metaici.protocols import Rollouts, pendulum_rollouts

ID = "Pendulum-ClosedLoop-v0"
PAPER_NRMSE = 0.336


def plot(rollouts: Rollouts, dt: float, path: str) -> None:
    figure, axes = plt.subplots(2, 2, figsize=(9, 5), sharex=True, layout="constrained")
    titles = [["Free swing from 1.8 rad", "Free swing from 2.8 rad"], ["Step of u = 1.8", "Step of u = 2.4"]]
    for kind, cases in enumerate([(2, 4), (2, 3)]):
        for panel, case, title in zip(axes[kind], cases, titles[kind], strict=True):
            panel.plot(dt * np.arange(200), rollouts.true[kind, case, :, 0], color="0.65", lw=3, label="true plant")
            panel.plot(dt * np.arange(200), rollouts.predicted[kind, case, :, 0], "C0--", label="learned model")
            panel.set_title(title)
    figure.supxlabel("time, s")
    figure.supylabel("angle without the controller, rad")
    axes[0, 0].legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="use 8 sources")
    members = closedloop_envs.sample_tasks(ID, 8 if parser.parse_args().short else 64, seed=0)
    sources = [metaici.collect(gym.make(ID, **member), episodes=16, seed=i) for i, member in enumerate(members)]

    start = time.perf_counter()
    prior = metaici.meta_fit(sources, seed=0)
    print(f"meta_fit on {len(sources)} pendulums: {time.perf_counter() - start:.1f} s")

    episodes = metaici.collect(gym.make(ID, zeta=0.1, omega=2.0), episodes=100, seed=99)
    transitions = metaici.sample_transitions(episodes, 200, seed=0)
    start = time.perf_counter()
    model = prior.adapt(transitions)
    print(f"adapt on 200 scattered transitions of a new one: {time.perf_counter() - start:.2f} s")

    rollouts = pendulum_rollouts(model)
    print("\nMean open-loop NRMSE")
    print(f"  metaici        {rollouts.nrmse.mean():.3f}\n  Fast Meta-ICI  {PAPER_NRMSE} (paper)")
    plot(rollouts, model.dt, "quickstart.png")
    print("Saved quickstart.png\n\nStepping the learned env with u = 1:")

    env = metaici.make_env(model, like=gym.make("Pendulum-OpenLoop-v0"))
    env.reset(seed=0)
    for _ in range(3):
        y, reward, *_ = env.step([1.0])
        print(f"  y = {y.round(3)}, reward = {reward:.3f}")


if __name__ == "__main__":
    main()
