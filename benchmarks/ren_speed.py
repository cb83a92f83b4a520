"""One second-order meta-update of the REN at the paper's size: compiled kernels, eager torch and JAX jit.

8 tasks of 5 + 10 episodes of 100 steps, in float32 on one core. Each contender starts from the same lists of
episodes and NumPy weights, and returns the meta-gradient. It needs `pip install jax`.
"""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

import metaici
from benchmarks.common import options, sources, spread
from metaici.learners.contract import Job
from metaici.learners.gradient.losses import SimulationLoss
from metaici.learners.gradient.segments import Segments
from metaici.operators.ren import EPSILON
from metaici.operators.weights import Weights

LEARNER = metaici.MAML()


def with_jax(weights: Weights, split: tuple[Any, Any], unrolled: bool) -> Callable[[], np.ndarray]:
    """The update as one would write it in JAX: a scan over time, mapped over the tasks, under one jit."""
    import jax
    import jax.numpy as jnp

    n, q = weights.params["Y"].shape[0], weights.params["D21"].shape[1]

    def loss(p: Any, y: Any, r: Any) -> Any:
        h = p["X"].T @ p["X"] + EPSILON * jnp.eye(2 * n + q)
        inverse = jnp.linalg.inv((h[:n, :n] + h[-n:, -n:] + p["Y"] - p["Y"].T) / 2)
        gain = -2 / jnp.diag(h)[n:-n, None]
        c1, d11 = gain * h[n:-n, :n], gain * jnp.tril(h[n:-n, n:-n], -1)
        a, b1, b2 = inverse @ h[-n:, :n], inverse @ h[-n:, n:-n], inverse @ p["B2"]

        def neuron(drive: Any, i: Any) -> Any:
            return drive + jnp.tanh(drive[:, i])[:, None] * d11[:, i], None

        def step(x: Any, r: Any) -> Any:
            drive = x @ c1.T
            if unrolled:
                for i in range(q - 1):
                    drive, _ = neuron(drive, i)
            else:
                drive, _ = jax.lax.scan(neuron, drive, jnp.arange(q - 1))
            w = jnp.tanh(drive)
            return x @ a.T + w @ b1.T + r @ b2.T, x @ p["C2"].T + w @ p["D21"].T

        inputs = jnp.pad(r, ((0, 0), (0, 1), (0, 0))).swapaxes(0, 1)
        return jnp.mean((jax.lax.scan(step, y[:, 0] @ p["G"].T, inputs)[1].swapaxes(0, 1) - y) ** 2)

    def task_loss(p: Any, *data: Any) -> Any:
        slope = jax.grad(loss)(p, *data[:2])
        return loss(jax.tree.map(lambda p, g: p - LEARNER.inner_rate * g, p, slope), *data[2:])

    gradient = jax.jit(jax.grad(lambda p, *data: jax.vmap(task_loss, (None, 0, 0, 0, 0))(p, *data).sum()))

    def update() -> np.ndarray:
        support, query = map(Segments.whole, split)
        arguments = jax.tree.map(np.float32, (weights.params, support.y, support.r, query.y, query.r))
        return weights.flatten(jax.device_get(gradient(*arguments)))

    return update


def seconds(update: Callable[[], np.ndarray], least: float = 0.4) -> float:
    """The processor time of one call, over at least `least` seconds."""
    start, calls = time.process_time(), 0
    while time.process_time() - start < least:
        update()
        calls += 1
    return (time.process_time() - start) / calls


if __name__ == "__main__":
    rounds = options(__doc__).parse_args().seeds
    # JAX has no setting for its number of threads.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    tasks = sources("Lienard", 0, (8, 15))
    weights, split = Weights.first(metaici.REN(), tasks, 0), ([t[:5] for t in tasks], [t[5:] for t in tasks])

    def with_torch(loss: SimulationLoss) -> Callable[[], np.ndarray]:
        return lambda: loss.gradient(lambda theta: LEARNER.meta_loss(loss, theta, *split), weights.theta)[1]

    compiled = SimulationLoss.of(weights, tasks, Job())
    contenders = {
        "compiled kernels": with_torch(compiled),
        "eager torch, tasks batched": with_torch(replace(compiled, compiled=False)),
        "JAX jit, neurons unrolled": with_jax(weights, split, unrolled=True),
        "JAX jit, neurons scanned": with_jax(weights, split, unrolled=False),
    }
    gradients, first_calls = [], []
    for update in contenders.values():
        start = time.process_time()
        gradients.append(update())
        first_calls.append(time.process_time() - start)
    times = np.array([[seconds(update) for update in contenders.values()] for _ in range(rounds)]).T
    for name, gradient, first, own in zip(contenders, gradients, first_calls, times, strict=True):
        error = np.linalg.norm(gradient - gradients[1]) / np.linalg.norm(gradients[1])
        print(
            f"{name}: {spread(1000 * own)} ms, {spread(own / times[0])} times the kernels'; "
            f"first call {first:.1f} s; gradient within {error:.0e} of eager torch's"
        )
