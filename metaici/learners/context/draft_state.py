"""A draft of `Context` as part of a checkpoint: its weights, the structure that was chosen, and their belief."""

from dataclasses import asdict

from metaici._util import archive
from metaici.estimation.priors import GaussianPrior
from metaici.learners.checkpoint import State
from metaici.operators.contract import Weights
from metaici.operators.state_space import StateSpace


def draft_state(draft: Weights, belief: GaussianPrior) -> State:
    """Only a `StateSpace` is changed by the search, so any other operator is left for the caller to supply."""
    chosen = asdict(draft.operator) if isinstance(draft.operator, StateSpace) else None
    return {"operator": chosen}, archive.prefixed(params=draft.params, constants=draft.constants, belief=asdict(belief))


def restored_draft(state: State, first: Weights) -> tuple[Weights, GaussianPrior]:
    """The inverse of `draft_state`, for the run that began at `first`."""
    description, arrays = state
    operator = StateSpace(**description["operator"]) if description["operator"] else first.operator
    draft = Weights(operator, archive.group(arrays, "params"), first.constants | archive.group(arrays, "constants"))
    return draft, GaussianPrior(**archive.group(arrays, "belief"))
