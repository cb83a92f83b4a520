"""What to call a model's channels."""

from metaici.model import Model


def labels(model: Model) -> tuple[list[str], list[str]]:
    """The names of the outputs, and of the inputs with the disturbances last."""
    outputs, extra = model.names.get("y", []), model.names.get("disturbance", [])
    inputs = model.names.get("u") or [f"u[{i}]" for i in range(model.nu - len(extra))]
    return outputs or [f"y[{i}]" for i in range(model.ny)], [*inputs, *extra]
