"""The window lengths that a fit goes through.

Short windows make the cost nearly quadratic, even around an unstable plant. Long ones remove the bias that
free first states bring when the noise is coloured. So every fit starts short and ends on whole episodes.
"""

import numpy as np

from metaici.data.episode import Episode
from metaici.learning.belief import Single
from metaici.learning.gauss_newton import Fit
from metaici.learning.problem import Problem
from metaici.learning.windows import LONGEST_WINDOW, Table
from metaici.operators.contract import Weights
from metaici.operators.state_space import StateSpace


def stages(weights: Weights, episodes: list[Episode]) -> list[int]:
    """Window lengths that grow about fourfold. A loop has no free first state, so it takes whole episodes."""
    longest, first = min(max(episode.steps for episode in episodes), LONGEST_WINDOW), 10
    if isinstance(weights.operator, StateSpace):
        states_per_output = -(-len(weights.params["A"]) // episodes[0].ny)
        first = max(4 * states_per_output, min(round(1 / float(weights.constants["h"])), 25))
    first += 2 * weights.operator.dead_time()
    if weights.operator.kind == "loop" or longest <= 1.5 * first:
        return [longest]
    count = max(1, round(np.log(longest / first) / np.log(4)))
    return [round(length) for length in np.geomspace(first, longest, count + 1)]


def begin(weights: Weights, table: Table, hold_out: bool = True) -> Fit[Single]:
    """A fit from these weights on the shortest windows, their first states already in place."""
    problem = Problem.of(weights, table, stages(weights, table.episodes)[0], hold_out)
    return Fit(weights, Single.at(weights), [problem]).settled()


def followed(weights: Weights, episodes: list[Episode]) -> Fit[Single]:
    """These weights on whole episodes, with only the first states fitted."""
    fit = begin(weights, Table.of(episodes, weights.operator.kind == "loop"), hold_out=False)
    for length in stages(weights, episodes)[1:]:
        fit = fit.recut(length).settled(fit.residuals.gain if not fit.diverged else None)
    return fit
