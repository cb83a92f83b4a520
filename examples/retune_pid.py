"""Retune two sluggish PI loops of the quadruple tank, from one episode recorded under those same loops."""

import argparse

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np

import metaici

ID = "closedloop_envs:Tanks-ClosedLoop-v0"
DETUNED = metaici.PID(kp=0.1, ki=0.001, dt=3.0, limits=(0, 10))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="fix the model's structure in place of choosing it")
    operator = metaici.StateSpace(4, 0, 2, "rk4", False) if parser.parse_args().short else None
    model = metaici.fit(metaici.collect(gym.make(ID, controller=DETUNED), 1, seed=0), operator=operator)
    tuned = metaici.tune(model, DETUNED)
    print(f"kp {DETUNED.kp:.3g} -> {tuned.kp:.3g}, ki {DETUNED.ki:.3g} -> {tuned.ki:.3g}")

    figure, axes = plt.subplots(2, sharex=True, figsize=(8, 5), layout="constrained")
    for label, controller, color in (("detuned", DETUNED, "0.6"), ("retuned", tuned, "C0")):
        (run,) = metaici.collect(gym.make(ID, controller=controller), 1, seed=1)
        print(f"Squared tracking error on the true tanks, {label}: {np.sum((run.y[1:] - run.setpoint) ** 2):.0f}")
        for level, panel in zip(run.y.T, axes, strict=True):
            panel.plot(run.dt * np.arange(len(level)), level, color, label=label)
    for i, panel in enumerate(axes):
        panel.step(run.dt * np.arange(run.steps), run.setpoint[:, i], "C1", lw=1, where="post", label="setpoint")
        panel.set_ylabel(f"level {i + 1}, cm")
    axes[1].set_xlabel("time, s")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig("retune_pid.png", dpi=120)
    print("Saved retune_pid.png")


if __name__ == "__main__":
    main()
