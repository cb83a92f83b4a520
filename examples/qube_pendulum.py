"""Identify a real, open-loop unstable machine from a minute of its closed-loop data, with no physics.

    python examples/qube_pendulum.py FOLDER

FOLDER holds controller_A.npz: 48 runs of a QUBE-Servo rotary inverted pendulum under PD control, recorded by
Steven Dahdah and the DECAR group (github.com/decargroup/closed_loop_koopman, MIT licence).
docs/reference/accuracy.md lists the arrays in the file.
"""

import argparse
from pathlib import Path

import numpy as np

import metaici

SWING_IN = 500  # The first second holds the start-up transient, which the data's authors skip too.
FIRST_TEST_EPISODE = 28


def read_episodes(folder: Path) -> list[metaici.Episode]:
    """y is (arm angle, pendulum angle) in rad, and u the motor voltage."""
    with np.load(folder / "controller_A.npz") as data:
        dt, (kp_arm, kd_arm, kp_pendulum, kd_pendulum) = float(data["dt"]), data["gains"]
        controller = metaici.PID(
            kp=[-kp_arm, -kp_pendulum],
            kd=[-kd_arm, -kd_pendulum],
            dt=dt,
            derivative_filter=1 / float(data["tau"]),
            limits=(-10, 10),
        )
        runs = zip(data["y_counts"] * data["rad_per_count"], data["u"], data["feedforward"], data["r"], strict=True)
        return [
            metaici.Episode(y, u, r=r, setpoint=setpoint, dt=dt, controller=controller)[SWING_IN:]
            for y, u, r, setpoint in runs
        ]


def fastest_growth(model: metaici.Model) -> float:
    """The largest real part among the poles of the upright plant, in 1/s."""
    return float(np.log(np.abs(model.poles(y=[0, 0])).max()) / model.dt)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--short", action="store_true", help="train on 4 s, and test on one episode")
    parser.add_argument("--plot", type=Path, default=Path("qube_pendulum.png"))
    args = parser.parse_args()

    episodes = read_episodes(args.folder)
    train, test = episodes[:3], episodes[FIRST_TEST_EPISODE:]
    if args.short:
        train, test = [train[0][:2000]], test[:1]
    model = metaici.fit(train)
    print(model, model.evaluate(test), model.certificate(), sep="\n\n")
    print(f"\nThe plant's unstable pole is at {fastest_growth(model):+.1f} 1/s.")
    model.evaluate(test[0][:2500]).plot().savefig(args.plot, dpi=120)
    print(f"Saved {args.plot}")


if __name__ == "__main__":
    main()
