"""The search over the dead times of a fit whose structure is otherwise fixed."""

from collections.abc import Callable, Iterator

import numpy as np

from metaici.estimation.comparison import PLAUSIBLE, advantage, best_of
from metaici.estimation.fit import Fit, P


def scan_dead_times(fit: Fit[P], longest: int) -> list[tuple[Fit[P], float]]:
    """Return the fit and the plausible ones under other dead times, each with how many dead times it stands for.

    Each input's dead time is moved either way in growing strides, up to `longest`, until the data refute it. All the
    plants of the fit get the same dead times.
    """
    found = [(fit, 1.0)]
    for change in np.vstack([sign * np.eye(fit.dead_times.shape[1], dtype=int) for sign in (-1, 1)]):
        last = best = best_of(each for each, _ in found)
        stride = 1.0
        while longest and not last.diverged:
            samples = np.clip(last.dead_times[0] + int(stride) * change, 0, max(longest, last.dead_times.max()))
            if any(np.array_equal(samples, each.dead_times[0]) for each, _ in found):
                break
            last = last.recut(dead_times=samples).with_best_starts(last.weighting, 1).minimise(2, fit.tolerance)
            last = last.minimise(6, fit.tolerance) if advantage(last, best) > -4 * PLAUSIBLE else last
            if (lead := advantage(last, best)) < -PLAUSIBLE:
                break
            found.append((last, int(stride)))
            best, stride = last if lead > 0 else best, 1.6 * stride
    return found


def dead_time_move(longest: int) -> Callable[[Fit], Iterator[Fit]]:
    """Return the move that offers a fit under its best dead times, up to `longest`."""

    def other_dead_times(fit: Fit) -> Iterator[Fit]:
        if (best := best_of(each for each, _ in scan_dead_times(fit, longest))) is not fit:
            yield best

    return other_dead_times
