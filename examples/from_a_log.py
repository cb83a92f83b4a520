"""From a log file, as a plant historian exports it, to a checked controller, a model and a report.

    python examples/from_a_log.py

The oven is simulated, so that the result can be held against the truth. Its log has a title, a row of units,
semicolons, decimal commas, dates, a stretch in manual and a gap. The engineer remembers the wrong gain.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import metaici

GAIN, LAGS, DT = 1.8, (60.0, 15.0), 2.0  # C per percent, s, s
TRUE_PID = metaici.PID(kp=1.5, ki=0.03, dt=DT, limits=(0, 100))


def export(path: Path, rows: int, seed: int) -> None:
    """Run the oven, and save its log."""
    rng = np.random.default_rng(seed)
    targets, rates = np.repeat(rng.uniform(80, 160, rows // 150).round(), 150), 1 - np.exp(-DT / np.array(LAGS))
    heater = air = 110.0
    xc, log = np.array([50.0]), []
    for k, target in enumerate(targets):
        y, manual = round(air + rng.normal(0, 0.1), 2), 330 <= k < 400
        xc, (u,) = TRUE_PID.step(xc, np.array([y]), np.array([target]), np.zeros(1))
        if manual:
            u, xc = 40.0, TRUE_PID.init(np.array([y]), np.array([target]), np.array([40.0]))
        log.append((y, round(u, 2), target, "MAN" if manual else "AUTO"))
        heater, air = heater + rates[0] * (20 + GAIN * u - heater), air + rates[1] * (heater - air)
    stamps = pd.date_range("2025-03-03 23:50", periods=len(log), freq=f"{DT:g}s").strftime("%d.%m.%Y %H:%M:%S")
    table = pd.DataFrame(log, index=stamps).drop(stamps[520:530]).to_csv(sep=";", decimal=",", header=False)
    path.write_text(f"Oven 3\nTime;Temperature;Power;Target;Mode\n;\u00b0C;%;\u00b0C;\n{table}", encoding="cp1252")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="shorter logs and a fixed order")
    short = parser.parse_args().short
    for seed, day in enumerate(("monday.csv", "tuesday.csv")):
        export(Path(day), 750 if short else 1500, seed)
    columns = {"time": "time", "y": "temperature", "u": "power", "setpoint": "target", "manual": "mode"}

    monday = metaici.read_log("monday.csv", **columns, controller=TRUE_PID.replace(kp=2.0))
    print(metaici.check_law(monday))
    pid = metaici.fit_controller(monday)
    print(f"Recovered kp = {pid.kp:.3f} and ki = {pid.ki:.4f}; the truth is {TRUE_PID.kp} and {TRUE_PID.ki}.")

    model = metaici.fit([episode.under(pid) for episode in monday], order=2 if short else None)
    tuesday = metaici.read_log("tuesday.csv", **columns, controller=pid)
    print(model.evaluate(tuesday))
    print(f"The model's gain is {model.linearize().dcgain():.3f} C per percent; the truth is {GAIN}.")
    metaici.write_report(model, tuesday, "oven.html", unseen=True)
    print("Wrote oven.html.")


if __name__ == "__main__":
    main()
