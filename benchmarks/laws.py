"""The controller check and `fit_controller` on measured logs: python -m benchmarks.laws DATA

DATA holds the folders peltier_pid and emps. Nothing here is random.
"""

import argparse
import re
from pathlib import Path

import numpy as np

import metaici
from metaici.data.wording import describe


def counts(celsius: float) -> float:
    """What the Peltier chamber's ADC reads from its thermistor."""
    ohms = 11800 * np.exp(3977 * (1 / (celsius + 273.15) - 1 / 294.15))
    return 1023 * ohms / (9853 + ohms)


def peltier_episode(file: Path, step: float = 0.1) -> metaici.Episode:
    """A run under the gains in its file name, linearised at 27 C. The firmware computes with `step` seconds."""
    gains = np.array(re.findall(r"-[pid]([\d.]+)", file.name), dtype=float) * (counts(26.5) - counts(27.5))
    pid = metaici.PID(*gains * [1, step / 0.25, 0.25 / step], dt=0.25, limits=(0, 255), derivative_on="measurement")
    return metaici.read_log(file, setpoint=0, y=1, u=2, controller=pid)[0]


def emps_episode(file: Path) -> metaici.Episode:
    """The test file under its published law, which differences the position over two samples."""
    kp, kd = 243.45 * 160.18, 243.45 / 0.002
    law = metaici.LinearController([[0, 0], [1, 0]], [[0, 1], [0, 0]], [0, kd], [kp, -kp - kd], dt=0.001, on="both")
    return metaici.read_log(file, time="t", y="qm", u="vir", setpoint="qg", r="pulses_N", controller=law)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    for file in sorted((data / "peltier_pid").glob("run*.csv"), key=lambda file: int(re.findall(r"\d+", file.name)[0])):
        episode = peltier_episode(file)
        print(file.name, metaici.check_law(episode), sep="\n  named gains: ")
        if episode.controller.ki or episode.controller.kd:
            print("  with 0.25 s in the law:", metaici.check_law(peltier_episode(file, 0.25)))
        found = metaici.fit_controller(episode)
        print(f"  recovered: {describe(found)}, kp {found.kp / episode.controller.kp:.3f} of the named one")
    episode = emps_episode(data / "emps" / "DATA_EMPS_PULSES.mat")
    print(f"EMPS, test file\n  {metaici.check_law(episode)}\n  recovered: {describe(metaici.fit_controller(episode))}")


if __name__ == "__main__":
    main()
