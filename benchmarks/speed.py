"""Start-up, peers, scale and ranks. Times are wall seconds, and are to be compared within one run.

python -m benchmarks.speed [SECTION ...] --data FOLDER    (FOLDER holds emps/; needs the `benchmark` extra)
"""

import json
import os
import platform
import resource
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import closedloop_envs
import metaici
from benchmarks import datasets, env_speed, peers
from benchmarks.common import options, sources, spread, target, timed
from metaici._util.threads import cores
from metaici.learners.context.family import Family

PEERS = ("jax_sysid", "deepsi")
WARM_UP = """
import time, gymnasium, closedloop_envs, metaici
data = metaici.collect(gymnasium.make("Lienard-ClosedLoop-v0"), 2)
start = time.perf_counter()
metaici.fit(data, order=2, progress=False)
print(time.perf_counter() - start)
"""


def python(*arguments: Any, **variables: str) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, check=True, stdout=subprocess.PIPE, text=True).stdout


def startup(args: Any) -> None:
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (float(python("-c", WARM_UP, NUMBA_CACHE_DIR=cache)) for _ in range(2))
    print(f"A first small fit takes {cold:.1f} s with an empty cache, and {warm:.1f} s in later processes.")
    print(f"metaici --help: {timed(python, '-m', 'metaici', '--help')[1]:.2f} s")
    print("closedloop_envs loads torch:", python("-c", "import closedloop_envs, sys; print('torch' in sys.modules)"))


def versus(args: Any) -> None:
    """Mean open-loop FIT after the warm-up: Lienard on 100 noise-free inputs of the training kind, EMPS on its test."""
    opened = gym.make("Lienard-ClosedLoop-v0", noise=0.0, controller=metaici.Gain(0.0))
    cases = {"Lienard, 10 episodes": (partial(target, "Lienard", 10), metaici.collect(opened, 100, seed=12345))}
    if args.data:
        record, test = datasets.emps(args.data / "emps")
        cases["EMPS"] = lambda seed: [record], [test]
    for label, (train, tests) in cases.items():
        own = [peers.ours(train(seed), seed) for seed in range(args.seeds)]
        fits, times = np.transpose([(run.fit(tests), run.seconds) for run in own])
        print(f"{label}, ours: FIT {spread(fits)} in {spread(times, 2)} s")
        for method in (getattr(peers, name) for name in args.peers):
            rows = []
            for seed, mine in enumerate(own[:1] if method is peers.deepsi else own):  # deepSI takes minutes.
                run = method(train(seed), seed)
                fit = run.fit(tests)
                level = next((draft.seconds for draft in (*mine.drafts, mine) if draft.fit(tests) >= fit), np.inf)
                rows.append((fit, run.seconds, run.compiling, run.seconds / mine.seconds, run.seconds / level))
            fit, seconds, compiling, whole, sooner = map(spread, np.transpose(rows))
            print(
                f"{label}, {method.__name__}: FIT {fit} in {seconds} s, after {compiling} s of compiling. "
                f"That is {whole} times our whole fit, and {sooner} times our first draft that is as good.",
                flush=True,
            )
        if label.startswith("Lienard"):
            meta(args)


def meta(args: Any) -> None:
    for name in ("Lienard", "Pendulum"):
        runs = [timed(metaici.meta_fit, sources(name, seed), seed=seed, progress=False) for seed in range(args.seeds)]
        adapts = [1000 * timed(runs[0][0].adapt, target(name, 1, seed))[1] for seed in range(30)]
        print(
            f"{name}: meta_fit {spread([s for _, s in runs])} s; adapt, one episode, median {np.median(adapts):.0f} ms"
        )


def worker(tasks: int, episodes: int, path: str) -> None:
    """One `meta_fit` of pendulums. Prints its time without collecting, its peak memory and its traffic."""
    env_id, collecting, traffic = "Pendulum-ClosedLoop-v0", [], []

    def load(i: int, member: dict[str, float]) -> list[metaici.Episode]:
        data, seconds = timed(metaici.collect, gym.make(env_id, **member), episodes, seed=i)
        collecting.append(seconds)
        return data

    def counted(self: Family, *arguments: Any) -> Family:
        traffic.append((self.ranks.sent, self.ranks.tasks))
        return step(self, *arguments)

    step, Family.step = Family.step, counted
    lazy = [partial(load, i, member) for i, member in enumerate(closedloop_envs.sample_tasks(env_id, tasks, seed=0))]
    found, seconds = timed(metaici.meta_fit, lazy, progress=False)
    if os.environ.get("RANK", "0") == "0":
        found.save(path)
        sent = np.diff([sent for sent, size in traffic if size == tasks])
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(
            json.dumps(
                {"seconds": seconds - sum(collecting), "GiB": peak, "steps": len(sent), "bytes": np.median(sent)}
            )
        )


def launched(tasks: int, episodes: int, ranks: int = 1, **variables: str) -> tuple[dict[str, float], metaici.Prior]:
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"] * (ranks > 1)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "prior"
        call = ["-m", "benchmarks.speed", "--worker", tasks, episodes, path]
        return json.loads(python(*torchrun, *call, GLOO_SOCKET_IFNAME="lo", **variables)), metaici.load(path)


def scaling(args: Any) -> None:
    for tasks, episodes in ((64, 16), (640, 16), (64, 180), (64, 1800)):
        run, _ = launched(tasks, episodes)
        print(f"{tasks} tasks x {episodes} episodes: {run['seconds']:.1f} s, {run['GiB']:.2f} GiB", flush=True)


def ranks(args: Any) -> None:
    """64 tasks x 180 episodes, with one thread in each process."""
    runs, priors = zip(*(launched(64, 180, size, OMP_NUM_THREADS="1") for size in (1, 2)), strict=True)
    (test,) = target("Pendulum", 1, 0)
    one, two = (found.adapt(test).simulate(test.u, y0=test.y[0]) for found in priors)
    print(
        f"One process {runs[0]['seconds']:.1f} s, two {runs[1]['seconds']:.1f} s; "
        f"{runs[1]['steps']} steps of {runs[1]['bytes'] / 1000:.0f} kB from each rank; "
        f"adapted outputs differ by {np.abs(one - two).max():.1e}"
    )


def envs(args: Any) -> None:
    for label, values in env_speed.ratios(env_speed.adapted(args.priors), args.seeds).items():
        print(f"{label}: {spread(values, 2)} times Pendulum-v1's steps per second")


if __name__ == "__main__":
    sections = {section.__name__: section for section in (startup, versus, scaling, ranks, envs, meta)}
    parser = options(__doc__)
    parser.add_argument("sections", nargs="*", default=list(sections)[:-1], help=", ".join(sections))
    parser.add_argument("--data", type=Path)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--worker", nargs=3, help="for this script's own use")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", metaici.FitWarning)
    first = metaici.meta_fit(sources("Lienard", 0, (3, 2)), order=2, progress=False)  # Loads kernels, joins ranks.
    first.adapt(target("Lienard", 1, 0), progress=False)
    if arguments.worker:
        worker(int(arguments.worker[0]), int(arguments.worker[1]), arguments.worker[2])
    else:
        print(f"{platform.machine()}, {cores()} cores, Python {platform.python_version()}")
        for section in arguments.sections:
            sections[section](arguments)
