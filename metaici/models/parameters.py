"""A model's named parameters with their intervals, and which of them the data cannot tell apart."""

from typing import TYPE_CHECKING

import numpy as np

from metaici.learners.bayes.population import Gaussian
from metaici.models.base import LearnedPlant
from metaici.operators.weights import Weights

if TYPE_CHECKING:
    import pandas as pd

# 90% of a Gaussian lies within this many standard deviations of its mean.
Z_90 = 1.645
# A mix of parameters is undetermined if it keeps this share of the standard deviation that it had before any data.
UNDETERMINED = 0.5
# A parameter belongs to such a mix if it makes up this share of it.
INVOLVED = 0.1


def parameter_table(model: LearnedPlant) -> "pd.DataFrame":
    """Return a DataFrame of a model's named parameters, with their values and 90% intervals."""
    import pandas as pd

    weights = model.weights
    if not weights.operator.has_named_parameters:
        raise ValueError(
            f"The weights of a {type(weights.operator).__name__} have no physical meaning. Use process_model() for a "
            "gain, lags and a dead time with intervals, or fit your own equations with operator=Equations(...)."
        )
    deviation = np.linalg.norm(weights.learned["posterior"], axis=1) if "posterior" in weights.learned else np.nan
    value, *ends = (
        _values(weights, weights.theta + side * Z_90 * deviation if side else weights.theta) for side in (0, -1, 1)
    )
    table = pd.DataFrame({"value": value, "low": np.minimum(*ends), "high": np.maximum(*ends)}, index=_names(weights))
    in_order = weights.operator.values(weights.params)
    return table.loc[[label for name in in_order for label in _labels(name, weights.params[name].shape)]]


def identifiability_notes(weights: Weights) -> list[str]:
    """Return a sentence for each group of named parameters that the data determine only together, or not at all."""
    if not weights.operator.has_named_parameters or "posterior" not in weights.learned:
        return []
    relative = np.linalg.solve(Gaussian.belief_of(weights).root, weights.learned["posterior"])
    directions, sizes, _ = np.linalg.svd(relative, full_matrices=False)
    undetermined = directions[:, sizes > UNDETERMINED]
    # This projection onto the undetermined mixes links two parameters if they take part in the same one.
    linked = np.abs(undetermined @ undetermined.T) > INVOLVED / 2
    groups = dict.fromkeys(
        tuple(np.flatnonzero(row)) for row in np.linalg.matrix_power(linked, len(linked)) if row.any()
    )
    sentences = []
    for group in groups:
        *others, last = (_names(weights)[i] for i in group)
        sentences.append(
            f"The data cannot tell the parameters {', '.join(others)} and {last} apart: only a combination of them is "
            "determined. Fix one of them at a known value, or record data in which they act differently."
            if others
            else f"The data say next to nothing about the parameter {last}. Fix it at a known value, or record data "
            "in which it acts."
        )
    return sentences


def _values(weights: Weights, theta: np.ndarray) -> np.ndarray:
    return weights.flatten(weights.operator.values(weights.unflatten(theta)))


def _names(weights: Weights) -> list[str]:
    """Name each entry of theta."""
    return [label for name, value in sorted(weights.params.items()) for label in _labels(name, value.shape)]


def _labels(name: str, shape: tuple[int, ...]) -> list[str]:
    return [f"{name}{list(index) if index else ''}" for index in np.ndindex(shape)]
