"""How often `diagnose` finds a valve fault in real refinery loops that their authors labelled as sticking or healthy.

    python -m benchmarks.refinery --data FOLDER

FOLDER/refinery_valves/loops.npz holds the logs of github.com/TerenceXue-tech/StictionGPT: an array of y, u and the
setpoint, every 10 s, under each key LABEL_NUMBER_TAG. Many logs are of one valve, so the counts are given by tag too.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np

import metaici

# These are labelled as sticking, but a plot of them shows no stiction.
UNCLEAR_TAGS = {"AIC90201", "FIC10104", "FIC10112", "LIC30501"}


def main() -> None:
    """Print, for each label and each tag, in how many logs a valve fault is found."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER")
    found = defaultdict(lambda: defaultdict(list))
    for key, log in np.load(parser.parse_args().data / "refinery_valves" / "loops.npz").items():
        (label, _, tag), (y, u, setpoint) = key.split("_"), log.T
        kinds = {finding.kind for finding in metaici.diagnose(metaici.Episode(y, u, setpoint=setpoint, dt=10.0))}
        label = "unclear" if label == "sticking" and tag in UNCLEAR_TAGS else label
        found[label][tag].append(bool(kinds & {"stiction", "backlash"}))
    for label, tags in found.items():
        hits, logs = sum(map(sum, tags.values())), sum(map(len, tags.values()))
        print(f"{label}: {hits} of {logs} logs, and {sum(map(any, tags.values()))} of {len(tags)} tags")
        print("  " + ", ".join(f"{tag} {sum(each)}/{len(each)}" for tag, each in sorted(tags.items())))


if __name__ == "__main__":
    main()
