"""Two short meta-trainings. As a script it is one of two ranks: short_runs.py RANK FOLDER."""

import sys
from pathlib import Path

from plants import family

import metaici

TASKS = [[episode[:12] for episode in task] for task in family("Pendulum", 5, 6)]
METHODS = {
    "MAML": (metaici.REN(3, 2), metaici.MAML(epochs=3, task_batch=2, support=2, query=2, inner_rate=0.01)),
    "HybridMAML": (
        metaici.SchurKoopman(4, 8),
        metaici.HybridMAML(
            updates=9, task_batch=2, support=8, query=4, horizon=2, held_out=0.4, validate_every=2, adapt_steps=3
        ),
    ),
}


def short_run(name, tasks=TASKS, **keywords):
    operator, learner = METHODS[name]
    return metaici.meta_fit(tasks, **({"operator": operator, "learner": learner, "progress": False} | keywords))


if __name__ == "__main__":
    import pytest
    import torch.distributed
    from plants import oven_episode

    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    # As if the group had only nccl: the exchanges must then go through a gloo group of their own.
    torch.distributed.get_backend_config = lambda: "cuda:nccl"
    log = oven_episode()
    for tasks, seed, what in (([[log], [log]], rank, "settings"), ([[log], [log[rank:]]], 0, "data")):
        with pytest.raises(ValueError, match=f"Ranks 0 and 1 differ in their {what}\\."):
            metaici.meta_fit(tasks, seed=seed)
    for name in METHODS:
        short_run(name, checkpoint=folder / f"{name}.run").save(folder / f"{name}-{rank}.safetensors")
    torch.distributed.destroy_process_group()
