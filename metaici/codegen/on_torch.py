"""Running a function that was written for NumPy on torch tensors, by replaying its traced graph."""

from collections.abc import Callable
from typing import Any

import numpy as np

from closedloop_envs.arrays import Array
from closedloop_envs.tracing import Untraceable
from metaici.codegen.graph import traced_graph

# The other operations have the same name in NumPy and torch.
_TORCH_NAMES = {"power": "pow", "equal": "eq"}


class NumPyOnly(ValueError):
    """Raised when a function cannot be traced, and so can run on NumPy arrays but not on torch tensors."""


def on_torch(function: Callable[..., np.ndarray]) -> Callable[..., Array]:
    """Return a differentiable version of a NumPy function that takes torch tensors.

    It takes (..., width) arrays and then single numbers by keyword, and returns one (..., width) array.
    """

    def replayed(*tensors: Array, **numbers: Array) -> Array:
        import torch

        def call(*arrays: Any) -> Any:
            return function(
                *arrays[:-1], **dict(zip(numbers, (arrays[-1][0, i] for i in range(len(numbers))), strict=True))
            )

        try:
            graph, constants = traced_graph(call, [*(tensor.shape[-1] for tensor in tensors), len(numbers)], 0)
        except Untraceable as error:
            raise NumPyOnly(
                f"{getattr(function, '__name__', function)} cannot run on torch tensors, because it cannot be traced "
                f"({error}). Write it with NumPy's elementary functions, and with np.where in place of `if`."
            ) from error
        values = [column for tensor in tensors for column in tensor.unbind(-1)]
        values += [*numbers.values(), *map(tensors[0].new_tensor, constants.tolist())]
        for operation, arguments in graph.operations:
            operands = [values[i] for i in arguments]
            if operation == "where":
                operands[0] = operands[0] != 0
            values.append(getattr(torch, _TORCH_NAMES.get(operation, operation))(*operands).to(tensors[0].dtype))
        # An output that is a constant still needs a value in every row.
        return torch.stack([values[i].expand(tensors[0].shape[:-1]) for i in graph.outputs], -1)

    return replayed
