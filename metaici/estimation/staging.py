"""The window lengths that a fit goes through.

Short windows make the cost nearly quadratic, even around an unstable plant. Long ones remove the bias that
free first states bring when the noise is coloured. So a fit from scratch starts short and ends on whole episodes.
"""

from dataclasses import replace

import numpy as np

from metaici._util.differences import variation
from metaici._util.errors import ADVICE, FitError
from metaici.data.episode import Episode
from metaici.estimation.levenberg_marquardt import Fit
from metaici.estimation.priors import Single
from metaici.estimation.shooting import MultipleShooting
from metaici.estimation.windows import LONGEST_WINDOW, Table
from metaici.operators.contract import Weights
from metaici.operators.state_space import StateSpace


def stages(weights: Weights, episodes: list[Episode]) -> list[int]:
    """The `window_lengths` for these episodes."""
    return window_lengths(weights, max(episode.steps for episode in episodes))


def window_lengths(weights: Weights, longest: int, growth: float = 4) -> list[int]:
    """Lengths that grow about `growth`-fold. A loop has no free first state, so it takes whole episodes."""
    longest, first = min(longest, LONGEST_WINDOW), 10
    if isinstance(weights.operator, StateSpace):
        states_per_output = -(-len(weights.params["A"]) // len(weights.constants["y_scale"]))
        first = max(4 * states_per_output, min(round(1 / float(weights.constants["h"])), 25))
    first += 2 * weights.operator.dead_time()
    if weights.operator.kind == "loop" or longest <= 1.5 * first:
        return [longest]
    count = max(1, round(np.log(longest / first) / np.log(growth)))
    return [round(length) for length in np.geomspace(first, longest, count + 1)]


def begin(weights: Weights, table: Table, hold_out: bool = True, device: str = "cpu") -> Fit[Single]:
    """A fit from these weights on the shortest windows, their first states already in place."""
    problem = MultipleShooting.of(weights, table, stages(weights, table.episodes)[0], hold_out, device)
    return Fit(weights, Single.at(weights), [problem]).settled()


def followed(
    weights: Weights,
    episodes: list[Episode],
    hold_out: bool = False,
    device: str = "cpu",
    noise: np.ndarray | None = None,
) -> Fit[Single]:
    """These weights on whole episodes, with only the first states fitted.

    noise: the variance of each channel's error on like data. Short windows are skipped if that is met without.
    """
    table, lengths = Table.of(episodes, weights.operator.kind == "loop"), stages(weights, episodes)
    if noise is not None and len(lengths) > 1:
        fit = Fit(weights, Single.at(weights), [MultipleShooting.of(weights, table, lengths[-1], hold_out, device)])
        if (fit := fit.settled(iterations=4)).residuals.excess(noise) < 1.1:
            return fit
    fit = begin(weights, table, hold_out, device)
    for length in lengths[1:]:
        fit = fit.recut(length).settled(fit.residuals.weighting if not fit.diverged else None)
    return fit


def restarted(fit: Fit) -> Fit:
    """Through the stages again, more gently: for a fit on an excerpt that diverges on the rest of its data."""
    longest = max(fit.ranks.gather([max(e.steps for problem in fit.problems for e in problem.table.episodes)]))
    lengths = window_lengths(fit.form, longest, 2)
    problems = fit.each(
        lambda problem, weights: MultipleShooting.of(weights, problem.table, lengths[0], device=problem.device)
    )
    return replace(fit, problems=problems, damping=1e-4).settled().staged(lengths, 15)


def require_convergence(fit: Fit) -> None:
    """Refuse to go on with a fit that has diverged."""
    if fit.diverged:
        raise FitError(f"The model diverged on the data that it was being fitted to. {ADVICE}")


def fragile(fit: Fit) -> bool:
    """Whether a one-task fit diverges, or follows its data only from first states that are exact to 0.1%."""
    if fit.diverged:
        return True
    problem, ny = fit.problems[0], fit.problems[0].table.y.shape[1]
    states = problem.states(fit.weights[0])[:, : problem.order]
    nudged = problem.starting_at(problem.starts + 1e-3 * variation(states[np.isfinite(states).all(axis=1)]))
    return not np.all(replace(fit, problems=[nudged]).residuals.loss[:ny] < 100 * fit.variation[:ny] ** 2)
