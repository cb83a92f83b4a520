"""Checking that a log's u is what its controller would have done, and saying why when it is not."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from closedloop_envs.controllers import PID, is_builtin
from metaici._util.differences import variation
from metaici._util.errors import FitWarning
from metaici.data.checks import as_episodes
from metaici.data.episode import Episode, same_controller, saturated
from metaici.recovery.trials import BETTER, Record, Trial, busiest_stretches, wanders
from metaici.recovery.wording import changes, describe, requirements, slower_than_log, suspicion

# Residuals are the rms of u minus the law's u, as a share of the standard deviation of u.
CLOSE = 0.002  # Below this, a law is right.
MILD = 0.02  # Below this, only a shifted u counts against it.
DOUBTFUL = 0.1  # Above this, it is wrong if another does clearly better, and doubtful otherwise.
WRONG = 0.25  # Above this, it is wrong.


class LawError(ValueError):
    """The logged u is not what the stated controller would have done."""


@dataclass(frozen=True, repr=False)
class LawCheck:
    """How well the logged u follows the controller, on the episode where it does so worst.

    residual: rms(u - the law's u) / std(u), on the worst input. NaN if there is nothing to check.
    agrees: False if the law is clearly not the one that ran.
    explanation: what would account for the difference, if it is worth a word.
    episode: the index of that episode.
    saturated: how many rows of all the episodes have u at a limit.
    """

    residual: float
    agrees: bool = True
    explanation: str = ""
    episode: int = 0
    saturated: int = 0

    @property
    def is_rough(self) -> bool:
        """Whether the law is so far off that nothing may be concluded from its gains."""
        return self.residual > DOUBTFUL

    def __repr__(self) -> str:
        if np.isnan(self.residual):
            return "The law was not checked: that takes a controller, a logged u, and a setpoint or r."
        verb = "does not replay" if not self.agrees else "only roughly follows" if self.is_rough else "replays"
        size = f"{100 * self.residual:.{2 if self.residual < 0.01 else 1}f}%"
        limited = f"u is at a limit in {self.saturated} rows." if self.saturated and self.agrees else ""
        head = f"The controller {verb} the logged u: it is off by {size} of u's spread."
        return " ".join(filter(None, [head, self.explanation, limited]))


def require_law(task: list[Episode], name: str = "episodes") -> None:
    """Refuse episodes whose u clearly disagrees with their controller, and warn if it agrees only roughly."""
    found = _check(task)
    if not found.agrees:
        raise LawError(
            f"{name}[{found.episode}]: {found} Correct the controller, recover it with fit_controller, or leave it "
            "out to fit the data as open loop."
        )
    if found.explanation:
        warnings.warn(f"{name}[{found.episode}]: {found}", FitWarning, stacklevel=3)


def check_law(episodes: Episode | Iterable[Episode]) -> LawCheck:
    """Replay each episode's controller on its logged y and setpoint, and compare the result with its logged u.

    Where they differ, other gains, the other sign, another sample time, limits, a bias and a shifted u are tried.
    """
    task = as_episodes(episodes)
    rows = sum(int(saturated(e.controller, e.u, e.ny).sum()) for e in task)
    return replace(_check(task), saturated=rows)


def _check(task: list[Episode]) -> LawCheck:
    index = [i for i, e in enumerate(task) if e.controller is not None and e.referenced and not e.u_assumed]
    if not index:
        return LawCheck(np.nan)
    u, lawful = np.concatenate([task[i].u for i in index]), np.concatenate([task[i].replayed.u for i in index])
    sizes = np.array([len(task[i]) for i in index])
    first = np.cumsum(sizes) - sizes
    seen = ~np.isnan(np.concatenate([task[i].y[: len(task[i])] for i in index])).any(axis=1)
    with np.errstate(all="ignore"):
        centred = u - u.mean(axis=0)
        mean, power, miss = (
            np.add.reduceat(a, first) / sizes[:, None] for a in (centred, centred**2, (u - lawful) ** 2)
        )
        # A quiet episode is judged against the others' spread, or its rounding would look like a wrong law.
        scale = np.maximum(np.sqrt(np.abs(power - mean**2)), variation(u) / 2)
        miss *= (sizes / np.maximum(np.add.reduceat(seen, first), 1))[:, None]
        residuals = np.nan_to_num(np.sqrt(miss) / scale, nan=np.inf, posinf=np.inf).max(axis=1)
    verdicts = [LawCheck(float(residuals.max()), episode=index[residuals.argmax()])]

    suspects = [j for j in np.argsort(-residuals)[:200] if residuals[j] > CLOSE]
    while suspects and verdicts[-1].agrees:
        worst = task[index[suspects[0]]]
        alike = [j for j in suspects if same_controller(task[index[j]].controller, worst.controller)]
        # Short episodes say little alone, so the next worst under the same controller join them.
        joined = alike[: np.searchsorted(np.cumsum(sizes[alike]), 200) + 1]
        own = scale[joined].max(axis=0)[: worst.nu - worst.disturbances]
        agrees, explanation = _diagnose([task[index[j]] for j in joined], own)
        verdicts.append(LawCheck(float(residuals[alike[0]]), agrees, explanation, index[alike[0]]))
        suspects = [j for j in suspects if j not in alike]
    return min(verdicts, key=lambda verdict: (verdict.agrees, not verdict.explanation))


def _diagnose(episodes: list[Episode], scale: np.ndarray) -> tuple[bool, str]:
    """Return whether the episodes' one controller may stand, and what would explain its residual."""
    from metaici.recovery.fitting import best_pid  # Exact logs never pay for importing its solvers.

    errors, dt = [(e.u - e.replayed.u)[:, : len(scale)] / scale for e in episodes], episodes[0].dt
    given = Trial(
        busiest_stretches(episodes, [(error**2).sum(axis=1) for error in errors]), scale, episodes[0].own_controller
    )
    # Rows are lost to a shift, so on few of them anything would fit.
    enough = sum(max(len(record.u) - 2, 0) for record in given.records) >= 20
    best = min((given.but(shift=shift) for shift in (1, 2, -1)), key=lambda trial: trial.residual) if enough else given
    shifted = best.residual * BETTER < given.residual
    if given.residual < MILD and not shifted:
        return True, ""
    if enough and given.residual > MILD:
        # The rivals grow more flexible, so each must earn its place, and more so once a simpler one will do.
        for rival in filter(None, (_rescale(given), best_pid(given.records, scale, dt))):
            if (10 if best.residual < MILD else 1.5) * rival.residual + 1e-5 < best.residual:
                best = rival
    remark = ""
    if best.period > 1 and is_builtin(given.controller):
        # The gains are judged on the rows in which the controller ran.
        remark = slower_than_log(best.period, dt) * (given.residual > DOUBTFUL)
        given = given.but(period=best.period)
    # A rival that beats its own rounding shows that the controller saw the digits that the log has.
    excess = given.residual if best.residual < 0.3 * best.rounding else given.excess
    if type(given.controller) is PID and given.controller.ki.any() and wanders(given.errors[:, 0]):
        excess = min(excess, given.but(slow=True).residual)
    if best.residual * BETTER < excess:
        causes = [*changes(given.controller, best), *requirements(best, MILD)]
        if not causes and excess > DOUBTFUL:
            causes = [f"the law is {describe(best.controller)}" + f" times {best.gain:.3g}" * (best.gain != 1)]
        if causes:
            return False, f"That falls to {best.residual:.2%} if {', and '.join(causes)}."
    if excess < DOUBTFUL:
        return True, remark
    first = given.but(records=[Record.of(episodes[0])], period=1)
    cause = suspicion(first.records[0].u, first.local_errors, dt)
    return excess < WRONG, f"No other gain, sign, sample time or shift of u explains that. {cause}"


def _rescale(given: Trial) -> Trial:
    """Return the law times the factor that best matches the steps of u, between rows on which u is free."""
    controller = given.controller
    unlimited = controller.without_limits() if is_builtin(controller) else controller
    u, r = (np.concatenate([getattr(record, name) for record in given.records]) for name in "ur")
    lawful = u - given.but(controller=unlimited).errors * given.scale
    free = (u > u.min(axis=0)) & (u < u.max(axis=0))
    free &= ~np.isnan(np.concatenate([record.y for record in given.records])).any(axis=1, keepdims=True)
    logged, computed = (np.diff((a - r) / given.scale, axis=0)[free[1:] & free[:-1]] for a in (u, lawful))
    moving = np.abs(computed) > 0
    if not moving.any() or not np.isfinite(computed).all():
        return given
    ratios = logged[moving] / computed[moving]
    return given.but(gain=float(np.quantile(ratios, 0.5, weights=np.abs(computed[moving]), method="inverted_cdf")))
