"""Finding the outputs that are angles: a cosine and its sine, an angle that wraps, or one that keeps turning."""

from itertools import combinations

import numpy as np

from metaici._util.differences import variation
from metaici.data.checks import stack
from metaici.data.episode import Episode
from metaici.data.wrapping import find_period

# On a circle, the sum of squares varies by less than this share of what each square does.
ROUND = 0.2
# A period is real if it explains this many times as much as those beside it do.
SHARP = 3.0


def find_circles(episodes: list[Episode]) -> tuple[tuple[int, ...], ...]:
    """Return the groups of outputs whose squares sum to 1: any pair, or four neighbours that form a quaternion."""
    squares = stack(episodes, "y_filled") ** 2
    bounded = [i for i, column in enumerate(squares.T) if column.max() < 1.5 and np.ptp(column)]
    fours = [tuple(range(i, i + 4)) for i in bounded if set(range(i, i + 4)) <= set(bounded)]
    found: list[tuple[int, ...]] = []
    for group in [*fours, *combinations(bounded, 2)]:
        miss = np.sqrt(np.mean((squares[:, group].sum(axis=1) - 1) ** 2))
        if miss < ROUND * np.sort(squares[:, group].std(axis=0))[-2] and not set(group) & set().union(*found):
            found.append(group)
    # Two pairs side by side sum to 2, and so are no quaternion.
    return tuple(sorted(found))


def find_wraps(episodes: list[Episode]) -> dict[int, float]:
    """Return {output: period} for each output that clearly wraps from one end of its range to the other."""
    long = [episode.y_filled for episode in episodes if episode.steps >= 10]
    found = {}
    for i in range(episodes[0].ny if long else 0):
        period, sure = find_period(np.concatenate([y[:, i] for y in long])) or (0.0, False)
        if sure and jumps(episodes, i, period):
            # A rate that a contact reverses jumps too, but it does not go on in the direction that it had.
            steps = np.concatenate([np.diff(y[:, i]) for y in long])
            at = np.flatnonzero(np.abs(steps[1:-1]) > period / 2) + 1
            turned = steps[at] - period * np.sign(steps[at])
            if len(at) and np.mean(np.abs(turned - (steps[at - 1] + steps[at + 1]) / 2) < period / 20) > 0.8:
                found[i] = float(period)
    return found


def jumps(episodes: list[Episode], output: int, period: float) -> bool:
    """Return whether an output ever moves by more than half its period in one step."""
    return any(np.any(np.abs(np.diff(episode.y_filled[:, output])) > period / 2) for episode in episodes)


def find_turns(episodes: list[Episode]) -> dict[int, float]:
    """Return {output: period} for each unwrapped angle on which the motion depends with period 2 pi or 360.

    Its cosine and sine, alone and times the other signals, must explain what a linear model of y[k+1] - y[k] leaves.
    """
    now = np.concatenate([np.hstack([e.y_filled[:-1], e.u[: e.steps]]) for e in episodes])
    change = np.concatenate([np.diff(e.y_filled, axis=0) for e in episodes])
    every = -(-len(now) // 4000)
    now, change = now[::every], change[::every]
    linear = np.column_stack([(now - now.mean(axis=0)) / variation(now), np.ones(len(now))])

    def unexplained(phase: np.ndarray | None) -> np.ndarray:
        waves = [] if phase is None else [wave(phase)[:, None] * linear for wave in (np.cos, np.sin)]
        terms = np.hstack([linear, *waves])
        gram = terms.T @ terms + 1e-6 * np.eye(terms.shape[1])
        return np.log((change - terms @ np.linalg.solve(gram, terms.T @ change)).var(axis=0) + 1e-12 * change.var())

    found, plain = {}, unexplained(None)
    for i, angle in enumerate(now.T[: episodes[0].ny] if len(now) > 20 * linear.shape[1] else ()):
        for period in (2 * np.pi, 360.0):
            if np.ptp(angle) > 2 * period and np.abs(change[:, i]).max() < period / 4:
                own, *beside = (plain - unexplained(2 * np.pi * angle / (period * f)) for f in (1, 0.7, 1.4))
                if np.any((own > 0.2) & (own > SHARP * np.max(beside, axis=0))):
                    found[i] = period
    return found
