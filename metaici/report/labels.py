"""What to call a model's channels."""

from metaici.models.model import Model


def labels(model: Model) -> tuple[list[str], list[str]]:
    """The names of the outputs, and of the inputs with the disturbances last."""
    sizes = {"y": model.ny, "u": model.nu - model.disturbances, "disturbance": model.disturbances}
    y, u, extra = (model.names.get(role) or [f"{role}[{i}]" for i in range(size)] for role, size in sizes.items())
    return y, [*u, *extra]
