"""Learn a 64-point Burgers flow from one second under feedback, and predict it without its controller."""

import argparse

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np

import closedloop_envs
import metaici

ID = "Burgers-ClosedLoop-v0"


def plot(true: np.ndarray, predicted: np.ndarray, path: str) -> None:
    figure, axes = plt.subplots(1, 3, figsize=(10, 3.4), sharey=True, layout="constrained")
    fields = {
        "True plant, open loop": true,
        "Learned model": predicted,
        "20 times their difference": 20 * (predicted - true),
    }
    reach = np.abs(true).max()
    for panel, (title, field) in zip(axes, fields.items(), strict=True):
        image = panel.imshow(
            field.T, "RdBu_r", vmin=-reach, vmax=reach, origin="lower", extent=(0, 1, 0, 1), aspect="auto"
        )
        panel.set(title=title, xlabel="time, s")
    axes[0].set_ylabel("position")
    figure.colorbar(image, label="velocity")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="use 6 sources of 4 episodes")
    plants, episodes = (6, 4) if parser.parse_args().short else (16, 8)
    members = closedloop_envs.sample_tasks(ID, plants, seed=0)
    sources = [metaici.collect(gym.make(ID, **member), episodes, seed=i) for i, member in enumerate(members)]
    prior = metaici.meta_fit(sources, operator=metaici.Quadratic(), seed=0)
    model = prior.adapt(metaici.collect(gym.make(ID, viscosity=0.03), episodes=1, seed=99))
    print(model.certificate()["finite_gain"])

    (test,) = metaici.collect(gym.make("Burgers-OpenLoop-v0", viscosity=0.03, noise=0), seed=100)
    predicted = model.simulate(test.u, y0=test.y[0])
    print(f"\nOpen-loop field error: {np.linalg.norm(predicted - test.y) / np.linalg.norm(test.y):.2%}")
    plot(test.y, predicted, "burgers.png")
    print("Saved burgers.png")


if __name__ == "__main__":
    main()
