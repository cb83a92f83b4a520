"""The checks that every operator must pass, for users to run on their own."""

import pickle
from collections.abc import Iterable

import numpy as np

from closedloop_envs.arrays import Array
from closedloop_envs.system import System
from metaici.data.checks import as_task
from metaici.data.episode import Episode
from metaici.operators.contract import Operator, tensors
from metaici.operators.weights import Weights
from metaici.systems.certificate import Claim


def check_operator(operator: Operator, episodes: Episode | Iterable[Episode], *, seed: int = 0) -> None:
    """Test your own operator against the `Operator` contract, and raise ValueError naming the first rule it breaks.

    episodes: data of the kind that the operator is meant for.

    It checks seeding, shapes, batching, purity, first and second derivatives, `torch.vmap`, and that the
    compiled system is the same as the built one.
    """
    import torch

    def require(holds: object, rule: str) -> None:
        if not holds:
            raise ValueError(f"{type(operator).__name__} breaks the operator contract: {rule}.")

    require(isinstance(operator, Operator), "it must be an instance of a subclass of metaici.Operator")
    require(operator.kind in ("plant", "loop"), 'kind must be "plant" or "loop"')
    task = as_task(episodes)
    first, again = (Weights.first(operator, [task], seed) for _ in range(2))
    require(first.params and np.isfinite(first.theta).all(), "setup must give finite parameters")
    require(np.array_equal(first.theta, again.theta), "setup must give the same parameters for the same seed")
    require(set(operator.adaptable) <= set(first.params), "adaptable must name parameters")
    belief = operator.belief(first.params, first.constants)
    require(belief.keys() == first.params.keys(), "belief must cover every parameter")
    require(all(np.all(np.asarray(std) > 0) for _, std in belief.values()), "belief's deviations must be positive")

    # Away from the start, where a weight of zero would hide a fault.
    rng = np.random.default_rng(seed)
    weights = first.at(first.theta + 0.02 * rng.normal(size=first.theta.shape))
    rows = rng.integers(len(task[0]), size=(2, 3))
    y0 = torch.tensor(task[0].y_filled[rows])
    v = torch.tensor((task[0].u if operator.kind == "plant" else task[0].r)[rows])
    constants, theta = tensors(weights.constants), torch.tensor(weights.theta)

    def outputs(system: System, y0: Array, v: Array) -> Array:
        x = system.init(y0)
        for _ in range(operator.dead_times(v.shape[-1]).max() + 3):
            x = system.step(x, v)
        return system.output(x)

    def built(theta: torch.Tensor) -> System:
        return operator.build(weights.unflatten(theta), constants)

    def same(a: torch.Tensor, b: torch.Tensor) -> bool:
        return a.shape == b.shape and torch.allclose(a, b, rtol=1e-7, atol=1e-9 * float(y0.abs().max()))

    system, kept = built(theta), [t.clone() for t in (theta, y0, v)]
    require(isinstance(system, System), "build must return an object with init, output and step")
    x = system.init(y0)
    before = x.clone()
    require(x.shape[:-1] == y0.shape[:-1], "init must map (..., ny) to (..., n)")
    require(system.step(x, v).shape == x.shape, "step must keep the shape of the state")
    require(torch.equal(x, before), "step must not change its argument")
    y = outputs(system, y0, v)
    require(y.shape == y0.shape and y.isfinite().all(), "output must map (..., n) to finite (..., ny)")
    require(all(map(torch.equal, kept, (theta, y0, v))), "build and the system must not change their arguments")
    require(torch.equal(y, outputs(system, y0, v)), "a system must keep no state and draw no random numbers")
    require(same(y[1, 2], outputs(system, y0[1, 2], v[1, 2])), "the rows of a batch must be independent")
    try:
        twin = pickle.loads(pickle.dumps(weights.system))
    except (pickle.PicklingError, AttributeError, TypeError):
        twin = None
    require(twin is not None, "it must pickle, for subprocess workers: define its class at module level")
    require(same(y, torch.tensor(outputs(twin, y0.numpy(), v.numpy()))), "compile must give the system of build")
    require(
        torch.as_tensor(operator.penalty(weights.unflatten(theta), constants, y0)).ndim == 0, "penalty must be a scalar"
    )
    claims = operator.certificate(weights.params, weights.constants)
    require(all(isinstance(claim, Claim) for claim in claims), "certificate must return a list of Claim")

    directions, scale = torch.tensor(rng.normal(size=(3, len(theta))) / np.sqrt(len(theta))), y0.std() + 1e-12

    def along(shift: torch.Tensor) -> torch.Tensor:
        return ((outputs(built(theta + shift @ directions), y0, v) - y0) / scale).square().mean()

    shift = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    require(along(shift).requires_grad, "the output must be differentiable in the parameters")
    require(torch.autograd.gradcheck(along, shift, raise_exception=False), "gradients must match finite differences")
    require(
        torch.autograd.gradgradcheck(
            along, shift, grad_outputs=torch.ones((), dtype=torch.float64, requires_grad=True), raise_exception=False
        ),
        "second derivatives must be exact, for MAML",
    )
    try:
        mapped = torch.vmap(lambda t: built(t).output(built(t).step(x, v)))(torch.stack([theta, theta]))[1]
    except RuntimeError as error:
        require(False, f"build, step and output must work under torch.vmap ({error})")
    require(same(mapped, system.output(system.step(x, v))), "torch.vmap must give the same result")
