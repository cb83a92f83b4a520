"""Choosing the ridge weights on held-out rollouts, and telling whether the data allow the class at all."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from metaici.reduced.dynamics import Dynamics
from metaici.reduced.recipe import Recipe, Ridge
from metaici.reduced.regression import RidgeRegression
from metaici.reduced.runs import Run, batches, windows

LONGEST_ROLLOUT = 500
# Errors are shares of the states' spread. Rollouts are cut shorter while all are above this, as in chaos.
LOST = 0.3
# A model that follows its own data this well contradicts nothing.
CLOSE = 0.02
# Up to this order, a Q that the data contradict is learned without being asked for.
SMALL_ORDER = 10
# As a `Ridge`, for POD modes. A few measured states are better determined, and start a decade lower.
USUAL_RIDGE = -4.0


def split_runs(runs: list[Run], chosen: list[int] | None) -> tuple[list[Run], list[Run]]:
    """Return the training runs and the held-out ones: a quarter of the runs, or of each run if there
    are under three.
    """
    n = len(runs)
    if chosen is None and n >= 3:
        count = round(n / 4)
        chosen = [int((k + 0.5) * n / count) for k in range(count)]
    if chosen is not None:
        return [run for i, run in enumerate(runs) if i not in chosen], [runs[i] for i in chosen]
    if min(len(run.u) for run in runs) < 16:
        return runs, runs

    def eighths(*spans: tuple[int, int]) -> list[Run]:
        return [run.cut(a * len(run.u) // 8, b * len(run.u) // 8) for run in runs for a, b in spans]

    return eighths((0, 2), (3, 5), (6, 8)), eighths((2, 3), (5, 6))


def rollout_errors(dynamics: Dynamics, runs: list[Run], horizon: int, units: np.ndarray) -> np.ndarray:
    """Return the rms error in `units` of rollouts over `horizon` steps, one for each window. Divergence gives inf."""
    with np.errstate(all="ignore"):
        errors = [
            np.sqrt(np.mean(((dynamics.rollout(x[:, 0], u, mu) - x) / units) ** 2, axis=(1, 2)))
            for x, u, mu in batches(windows(runs, horizon, 24 if horizon > 4 else 512))
        ]
    return np.nan_to_num(np.concatenate(errors), nan=np.inf, posinf=np.inf)


def beats(errors: np.ndarray, others: np.ndarray) -> bool:
    """Return whether `errors` are lower than `others` beyond chance: by two standard errors and 2%, or by half."""
    gains = np.log((others + 1e-12) / (errors + 1e-12))
    doubt = 2 * gains.std() / np.sqrt(max(len(gains) - 1, 1))
    return bool(gains.mean() > max(doubt, 0.02) or errors.mean() < others.mean() / 2)


class Choice(NamedTuple):
    """A ridge setting, with its error on held-out windows of `horizon` steps."""

    setting: Ridge
    error: float
    horizon: int


@dataclass(frozen=True, eq=False)
class Search:
    """A fit of a recipe to all its runs, at the ridge weights that do best on held-out runs or at the `fixed` ones.

    horizon: the steps of the scored rollouts, if they are not to be chosen.
    usual: the setting from which the search starts, if not the default.
    solved: a search of the same recipe, whose choice and fit are reused.
    """

    recipe: Recipe
    hold_out: list[int] | None = None
    fixed: tuple[float, float] | None = None
    horizon: int | None = None
    usual: float | None = None
    solved: "Search | None" = None

    @cached_property
    def regression(self) -> RidgeRegression:
        """The weak-form regression problem of all the runs."""
        return self.solved.regression if self.solved else self.recipe.regression(self.recipe.runs)

    @property
    def setting(self) -> Ridge:
        """The ridge weights of the final fit: the fixed ones, or else the chosen ones."""
        return self.fixed or self.choice.setting

    @cached_property
    def dynamics(self) -> Dynamics:
        """The model fitted to all the runs at the final ridge weights."""
        if self.solved:
            return self.solved.dynamics
        return self.recipe.fit(self.regression, self.setting).with_substeps(self.recipe.runs, 2e-3)

    @cached_property
    def training_error(self) -> float:
        """The mean rollout error on the training runs, as a share of the states' spread."""
        horizon = self.horizon or LONGEST_ROLLOUT
        return float(rollout_errors(self.dynamics, self.recipe.runs, horizon, self.recipe.units).mean())

    @cached_property
    def choice(self) -> Choice:
        """The chosen ridge setting: among those that no other beats on held-out runs, the nearest to the usual one.

        It tries three decades, walks on while the last is the best, and then tries a half decade.
        """
        if self.solved:
            return self.solved.choice
        recipe, (training, held) = self.recipe, split_runs(self.recipe.runs, self.hold_out)
        regression, longest = recipe.regression(training), max(len(run.u) for run in held)
        # A few windows would be a lottery, so one or two held-out pieces are cut into many shorter ones.
        horizon = self.horizon or min(LONGEST_ROLLOUT, longest if len(recipe.runs) > 2 else max(longest // 3, 1))
        fitted = cache(lambda setting: recipe.fit(regression, setting).with_substeps(training, 2e-2))
        scored = cache(lambda setting, steps: rollout_errors(fitted(setting), held, steps, recipe.units))

        usual = self.usual or USUAL_RIDGE - recipe.mixed_units
        tried: list[Any] = [self.fixed] if self.fixed else [usual - 1, usual, usual + 1]
        while not self.horizon and horizon >= 40 and LOST < min(scored(s, horizon).mean() for s in tried) < np.inf:
            horizon //= 4

        def wins(setting: float, other: float) -> bool:
            return beats(scored(setting, horizon), scored(other, horizon))

        def best() -> Any:
            if not (finite := [s for s in tried if np.isfinite(scored(s, horizon)).all()])[1:]:
                return finite[0] if finite else max(tried)
            unbeaten = [s for s in finite if not any(wins(other, s) for other in finite)]
            return min(unbeaten or finite, key=lambda s: (abs(s - usual), scored(s, horizon).mean()))

        def lowest() -> Any:
            """Return the setting with the least error.

            Ties go to the strongest, so the search moves up from divergence.
            """
            return min(tried, key=lambda s: (scored(s, horizon).mean(), -s))

        while not self.fixed and lowest() == max(tried) < -1:
            tried.append(max(tried) + 1)
        while not self.fixed and best() == min(tried) > -9:
            tried.append(min(tried) - 1)
        if not self.fixed and best() != usual:
            tried.append(best() + (0.5 if best() < usual else -0.5))
        return Choice(best(), float(scored(best(), horizon).mean()), horizon)

    def with_learned_metric(self) -> "Search":
        """Return the same search with a Lyapunov matrix Q that is learned from the data."""
        return replace(
            self, recipe=self.recipe.with_learned_metric(self.regression, self.fixed or USUAL_RIDGE), solved=None
        )

    def rival(self, stability: str, constant: bool) -> "Search":
        """Return the same search in another stability class, with or without a constant term."""
        library = self.recipe.library
        library = replace(library, products=library.products | {"c": library.products["A"] * constant})
        return replace(self, recipe=replace(self.recipe, library=library, stability=stability, frame=None), solved=None)


def check_class(search: Search, may_learn: bool, advise: bool = True) -> tuple[Search, str | None]:
    """Return the search to keep and, if the data contradict its stability class, a note that names one that fits.

    They contradict it if a free model follows the training runs twice as well, and held-out runs better too.
    """
    recipe = search.recipe
    if recipe.stability == "none" or search.training_error < CLOSE:
        return search, None
    asked = replace(search, horizon=search.choice.horizon, solved=search)
    plain, shifted = asked.rival("none", constant=False), asked.rival("none", constant=True)
    free = min(plain, shifted, key=lambda other: other.choice.error)

    def fits(other: Search) -> bool:
        close = other.training_error <= 2 * free.training_error + CLOSE / 4
        return close or other.choice.error <= 1.1 * free.choice.error

    def best_metric(other: Search) -> Search:
        if fits(other) or not (may_learn and other.recipe.conserves_energy and recipe.library.order <= SMALL_ORDER):
            return other
        return learned if fits(learned := other.with_learned_metric()) else other

    if fits(kept := best_metric(asked)) or not advise:
        return kept, None
    rivals = {
        name: best_metric(asked.rival(name, name == "attractor"))
        for name in {"attractor", "local"} - {recipe.stability}
    }
    fitting = sorted((name for name in rivals if fits(rivals[name])), key=lambda name: rivals[name].training_error)
    names = " or ".join(f'stability="{name}"' for name in fitting or ["none"])
    note = (
        f'The data contradict stability="{recipe.stability}": rollouts miss the training runs by '
        f"{asked.training_error:.1%} of the states' spread, against {free.training_error:.1%} with no constraint, and "
        f"held-out runs by {asked.choice.error:.1%} against {free.choice.error:.1%}. They fit {names}"
    )
    note += "." if fitting or fits(plain) else ", with constant=True."
    if may_learn and recipe.conserves_energy and recipe.library.order > SMALL_ORDER:
        note += ' If the energy is not the plain sum of squares, try metric="learn".'
    return asked, note
