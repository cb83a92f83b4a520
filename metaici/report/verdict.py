"""What a model can be trusted for, by fixed rules from the evidence."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from metaici.models.evaluation import Evaluation, free_runs
from metaici.models.model import Model
from metaici.report.dynamics import Dynamics
from metaici.report.holdout import Holdout
from metaici.report.residuals import ResidualTest, residual_tests
from metaici.systems.certificate import Certificate

ANSWERS = NO, WITH_CARE, YES = "No", "With care", "Yes"
# The FITs from which the answer is "with care" and "yes". u carries the sensor's noise, amplified.
Y_FITS, U_FITS = (50, 80), (40, 70)
DRAWS = 40


class Use(NamedTuple):
    name: str
    answer: str
    reason: str


@dataclass(frozen=True, eq=False)
class Evidence:
    """`scores` are the model's on some data, `unseen` if it was not fitted on them."""

    model: Model
    scores: Evaluation
    unseen: bool
    trial: Holdout | None = None

    @cached_property
    def certificate(self) -> Certificate:
        return self.model.certificate()

    @cached_property
    def tests(self) -> list[ResidualTest | None]:
        return residual_tests(self.scores.runs)

    @cached_property
    def dynamics(self) -> Dynamics | None:
        """None if the model has no operating point at the data's mean."""
        return _linearised(self.model)

    @cached_property
    def sampled(self) -> list[Model]:
        """Models from the posterior, if there is one."""
        with suppress(ValueError):
            return self.model.sample(DRAWS)
        return []

    @cached_property
    def draws(self) -> list[Model]:
        """`sampled`, or none if a fifth of them miss the data entirely: their bands would only hide the plots."""
        run = max(self.scores.runs, key=lambda run: run.episode.steps)
        episode = run.episode[: run.warmup + 2000]
        reach, logged = np.ptp(self.model.profile.y_range, axis=0), episode.y[run.warmup :]
        runs = (free_runs(draw, [episode], run.warmup)[0] for draw in self.sampled)
        lost = sum(not np.all(np.abs(other.y - logged) < reach) for other in runs)
        return self.sampled if 5 * lost < len(self.sampled) else []

    @cached_property
    def drawn_dynamics(self) -> list[Dynamics]:
        return [found for draw in self.draws if (found := _linearised(draw))]

    @cached_property
    def doubts(self) -> list[str]:
        """Reasons why no answer may be a plain yes."""
        found = [*self.model.notes, *filter(None, [self.scores.law])]
        if self.trial is not None and self.trial.failure:
            found.append(
                f"A trial fit on part of the data failed, so nothing unseen was predicted. {self.trial.failure}"
            )
        elif not self.unseen and self.trial is None:
            found.append("The model has been scored only on the data that it was fitted to.")
        return found

    @cached_property
    def uses(self) -> list[Use]:
        """Three uses, each with a plain answer."""
        looped = self.scores.fit_u is not None
        found = [self._predicting(), self._tuning()] if looped else []
        found.append(self._open_loop())
        if not looped:
            answer = min(found[0].answer, WITH_CARE, key=ANSWERS.index)
            found.append(
                Use("Tuning a controller", answer, "The model has not been tested with a controller in the loop.")
            )
        return [
            use._replace(answer=WITH_CARE, reason=f"{use.reason} See the doubts.")
            if use.answer == YES and self.doubts
            else use
            for use in found
        ]

    def _fit(self, name: str, signal: str, marks: tuple[int, int]) -> tuple[str, str]:
        """The answer that the worst channel earns, on the scored data or the held-back ones, and why."""
        fits = {"on unseen data" if self.unseen else "on its own data": getattr(self.scores, name)}
        if self.trial is not None and not self.trial.failure and (name != "fit_u" or self.trial.fit_u is not None):
            fits["on held-back data"] = getattr(self.trial, name)
        worst = {place: -np.inf if fit is None else np.fmin.reduce(fit) for place, fit in fits.items()}
        said = [f"{'diverges' if fit < -1000 else f'has a FIT of {fit:.0f}%'} {place}" for place, fit in worst.items()]
        least = np.min(list(worst.values()))
        return ANSWERS[int(least >= marks[0]) + int(least >= marks[1])], f"{signal} {', and '.join(said)}."

    def _predicting(self) -> Use:
        answer, reason = self._fit("fit_y", "In closed loop, y", Y_FITS)
        if answer != YES and all(test and test.passes and test.white for test in self.tests):
            reason += " What is left looks like noise."
        return Use("Predicting this loop", answer, reason)

    def _tuning(self) -> Use:
        # Feedback holds y near its setpoint whatever the plant is, so only u shows whether the plant is right.
        answer, reason = self._fit("fit_u", "In closed loop, u", U_FITS)
        cap = self._predicting().answer
        if ANSWERS.index(cap) < ANSWERS.index(answer):
            answer, reason = cap, f"{reason} But y is predicted less well."
        if answer == YES and "local" not in self.certificate.proved:
            answer, reason = WITH_CARE, f"{reason} But the model's loop is not proved stable."
        if answer == YES:
            reason += " Retune in moderate steps, as the data show little beyond this loop's own speed."
        return Use("Retuning the controller", answer, reason)

    def _open_loop(self) -> Use:
        name = "Simulating the plant alone"
        answer, reason = self._fit("fit_open_loop", "In open loop, y", Y_FITS)
        if answer != YES and self.dynamics and self.dynamics.unstable and self.scores.fit_u is not None:
            doubling = np.log(2) * self.dynamics.modes[0].time_constant
            reason = (
                f"The model is unstable, and an error doubles every {doubling:.3g} s. For an unstable plant even a "
                "perfect model drifts from a log, so use it over short horizons or under feedback."
            )
            answer = min(self._tuning().answer, WITH_CARE, key=ANSWERS.index)
        return Use(name, answer, reason)


def _linearised(model: Model) -> Dynamics | None:
    with suppress(ValueError):
        return Dynamics.of(model)
    return None
