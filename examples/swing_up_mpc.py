"""Swing up the true pendulum by MPC, on a model adapted from one closed-loop episode of 2.5 seconds."""

import argparse

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np

import closedloop_envs
import metaici

SOURCE, TASK = "Pendulum-ClosedLoop-v0", "Pendulum-OpenLoop-v0"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="use 16 sources")
    members = closedloop_envs.sample_tasks(SOURCE, 16 if parser.parse_args().short else 64, seed=0)
    prior = metaici.meta_fit([metaici.collect(gym.make(SOURCE, **m), 16, seed=i) for i, m in enumerate(members)])
    model = prior.adapt(metaici.collect(gym.make(SOURCE), 1, seed=99))

    env = gym.make(TASK)
    mpc = metaici.MPC.for_env(model, env)
    (y, _), cost, log = env.reset(seed=0), 0.0, []
    for k in range(200):
        u, _ = mpc.predict(y)
        if k == 10:
            forecast = mpc.plan[0][:, 0]
        log.append((y[0], u[0]))
        y, reward, *_ = env.step(u)
        cost -= reward
    print(f"Cost {cost:.0f}, final angle {y[0]:.2f} (target 2.5). Saved swing_up_mpc.png")

    (angle, torque), time = np.transpose(log), model.dt * np.arange(200)
    figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(8, 5), layout="constrained")
    top.axhline(2.5, color="C1", lw=1, label="target")
    top.plot(time, angle, color="0.65", lw=3, label="true plant")
    top.plot(time[10 : 10 + len(forecast)], forecast, "C0--", label="the plan at 0.5 s")
    top.set(ylabel="angle, rad", title="The torque cannot lift the pendulum, so MPC swings it back first")
    top.legend(loc="lower right")
    bottom.step(time, torque, where="post")
    bottom.set(xlabel="time, s", ylabel="u, within ±3")
    figure.savefig("swing_up_mpc.png", dpi=120)


if __name__ == "__main__":
    main()
