"""One step of a model as an ONNX graph."""

import importlib.util
import os
from typing import Any

import numpy as np
import torch

from metaici._util.writing import require_replaceable, write_file
from metaici.models.base import LearnedPlant
from metaici.models.module import PlantModule


class _ExplicitSolve(torch.overrides.TorchFunctionMode):
    """Replaces linear solves, which ONNX lacks, by Gauss-Jordan on A'A X = A'B, which needs no pivoting."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.linalg.solve or kwargs or args[1].ndim != args[0].ndim:
            return function(*args, **(kwargs or {}))
        n = args[0].shape[-1]
        rows = args[0].mT @ torch.cat(args, dim=-1)
        for i, unit in enumerate(torch.eye(n, dtype=rows.dtype)):
            pivot = rows[..., i : i + 1, :]
            rows = rows - (rows[..., i : i + 1] - unit[:, None]) @ (pivot / pivot[..., i : i + 1])
        return rows[..., n:]


class _DoubleConstants(torch.overrides.TorchFunctionMode):
    """The exporter would round a Python float in an operation to float32, so each becomes a float64 tensor."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operations = ("add", "sub", "mul", "div", "truediv", "pow", "where", "clamp", "clip", "lt", "le", "gt", "ge")
        if getattr(function, "__name__", "").strip("_").removeprefix("r") in operations:
            args = [torch.tensor(a, dtype=torch.float64) if isinstance(a, float) else a for a in args]
        return function(*args, **(kwargs or {}))


class _Step(torch.nn.Module):
    def __init__(self, model: LearnedPlant) -> None:
        super().__init__()
        self.plant = PlantModule(model).requires_grad_(False).plant()

    def forward(self, x: torch.Tensor, u: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        with _ExplicitSolve(), _DoubleConstants():
            x = self.plant.step(x, u)
            return x, self.plant.output(x).clone()


def export_onnx(model: LearnedPlant, path: str | os.PathLike[str]) -> None:
    """Write one step of a model as an ONNX file.

    Inputs `x` (batch, n) and `u` (batch, nu); outputs `next_x` and `next_y`. All float64, in the user's units.
    """
    if importlib.util.find_spec("onnxscript") is None:
        raise ImportError("This needs the ONNX exporter: pip install 'metaici[onnx]'.")
    require_replaceable(path, "ONNX graph")
    example = tuple(torch.tensor(np.array(rows[:3])) for rows in (model.profile.states, model.profile.inputs))
    step = _Step(model).eval()
    step(*example)  # What a system prepares on first use then enters the graph as a constant.
    program = torch.onnx.export(
        step,
        example,
        input_names=["x", "u"],
        output_names=["next_x", "next_y"],
        dynamic_shapes=({0: "batch"}, {0: torch.export.Dim.DYNAMIC}),
        dynamo=True,
        optimize=False,  # Its rewrites treat constants near 0 or 1 as exact. A runtime optimises the graph anyway.
        verbose=False,
    )
    assert program is not None
    proto = program.model_proto
    graph = proto.graph
    # The exporter's notes hold the paths of this machine's source files.
    parts: list[Any] = [proto, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for part in parts:
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    write_file(path, "ONNX graph", proto.SerializeToString())
