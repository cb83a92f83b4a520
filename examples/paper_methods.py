"""The paper's two methods, each adapted to a plant that it has not seen. --short trains them only briefly."""

import argparse

import gymnasium as gym

import closedloop_envs
import metaici
from metaici.protocols import lienard_fit, pendulum_rollouts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--short", action="store_true")
short = parser.parse_args().short


def sources(env_id: str, plants: int, episodes: int) -> list[list[metaici.Episode]]:
    members = closedloop_envs.sample_tasks(env_id, plants, seed=0)
    return [metaici.collect(gym.make(env_id, **member), episodes, seed=i) for i, member in enumerate(members)]


# Meta-ICI: only the position is measured, and the target gives three episodes.
ID = "Lienard-ClosedLoop-v0"
learner = metaici.MAML(epochs=60 if short else 100)
prior = metaici.meta_fit(sources(ID, 8 if short else 100, 20), operator=metaici.REN(), learner=learner)
model = prior.adapt(metaici.collect(gym.make(ID), 3, seed=1000))
print(f"Meta-ICI: open-loop FIT {lienard_fit(model):.1f}\n{model.certificate()}\n")

# Fast Meta-ICI: the whole state is measured, and the target gives 200 scattered transitions.
ID = "Pendulum-ClosedLoop-v0"
sizes = {"updates": 40, "task_batch": 4, "query": 16} if short else {"updates": 2000}
learner = metaici.HybridMAML(**sizes)
prior = metaici.meta_fit(sources(ID, 8 if short else 64, 40), operator=metaici.SchurKoopman(), learner=learner)
model = prior.adapt(metaici.sample_transitions(metaici.collect(gym.make(ID), 200, seed=1000), 200))
print(f"Fast Meta-ICI: open-loop NRMSE {pendulum_rollouts(model).nrmse.mean():.3f}\n{model.certificate()}")
