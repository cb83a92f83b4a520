"""What a model can be trusted for, by fixed rules from the evidence."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from metaici.data.checks import as_episodes
from metaici.data.episode import Episode
from metaici.diagnosis.findings import Finding
from metaici.diagnosis.scoring import score_loop
from metaici.estimation.valve import BEHIND, Valve, valve_of_loop
from metaici.models.evaluation import Evaluation
from metaici.models.linearization import linear_plant
from metaici.models.model import Model
from metaici.report.dynamics import Dynamics
from metaici.report.holdout import Holdout
from metaici.report.residuals import ResidualTest, residual_test
from metaici.systems.certificate import Certificate
from metaici.tuning.proposal import Proposal, Request
from metaici.tuning.search import gains_of
from metaici.tuning.sensitivity import LinearLoop

ANSWERS = NO, WITH_CARE, YES = "No", "With care", "Yes"
RETUNING = "Retuning the controller"
# The FITs of y from which a prediction is "with care" and "yes".
FITS = (50, 80)
DRAWS = 20
# An error breaks the margin if it takes Ms to this many times the one asked for.
BROKEN = 1.25
# Unasked, only a controller with at most this many gains is tuned.
MOST_GAINS = 8


class Use(NamedTuple):
    name: str
    answer: str
    reason: str


@dataclass(frozen=True, eq=False)
class Evidence:
    """A model and some data, `unseen` if it was not fitted on them. `request` and `present` go to the `Proposal`."""

    model: Model
    episodes: list[Episode]
    unseen: bool
    trial: Holdout | None = None
    request: Request | None = None
    present: Any = None
    warmup: int | None = None

    @classmethod
    def of(cls, model: Model, episodes: Episode | Iterable[Episode], unseen: bool = False) -> "Evidence":
        """With the episodes checked against the model."""
        model.signature.require((records := as_episodes(episodes))[0], "episodes[0]", "the model")
        return cls(model, records, unseen)

    @cached_property
    def valve(self) -> Valve | None:
        return valve_of_loop(self.episodes) if self.episodes else None

    @property
    def _behind_valve(self) -> bool:
        return any(note.endswith(BEHIND) for note in self.model.notes)

    @cached_property
    def scores(self) -> Evaluation:
        """The model of a plant behind a faulty valve is scored on the stem's position."""
        valve = self.valve if self._behind_valve else None
        return self.model.evaluate([valve.bypass(e) if valve else e for e in self.episodes], warmup=self.warmup)

    @cached_property
    def certificate(self) -> Certificate:
        return self.model.certificate()

    @cached_property
    def dynamics(self) -> Dynamics | None:
        """None if the model cannot be linearised at the data's mean."""
        with suppress(ValueError):
            return Dynamics(linear_plant(self.model), self.model.dt, self.model.dt * float(self.model.profile.longest))
        return None

    @cached_property
    def test(self) -> ResidualTest | None:
        return residual_test(self.scores.runs, self.dynamics.plant) if self.dynamics and self.episodes else None

    @cached_property
    def proposal(self) -> Proposal | None:
        """None if none was requested, and this model or its controller is not one for a quick retuning."""
        if self.request is not None:
            return Proposal.of(self.model, self.request, self.present)
        own: Any = getattr(self.model.controller, "controller", self.model.controller)
        gains = gains_of(own).values() if hasattr(own, "flat_settings") else ()
        if (
            self.model.has_posterior
            and self.model.operator.kind == "plant"
            and sum(map(np.count_nonzero, gains)) <= MOST_GAINS
        ):
            with suppress(ValueError):
                return Proposal.of(self.model, Request())
        return None

    @cached_property
    def findings(self) -> list[Finding]:
        if not self.episodes or self.model.nu == self.model.disturbances:
            return []
        # A test in manual is a good way to get a model, and so is no fault here.
        return [each for each in score_loop(self.episodes, self.proposal).findings if each.kind != "manual"]

    @cached_property
    def draws(self) -> list[Model]:
        """Models from the posterior, if there is one."""
        return self.model.sample(DRAWS) if self.model.has_posterior else []

    @cached_property
    def doubts(self) -> list[str]:
        """Reasons why no answer may be a plain yes."""
        found = [*self.model.notes, *filter(None, [self.scores.law if self.episodes else ""])]
        if self.valve and not self._behind_valve:
            found.append("The valve seems to be at fault, and the model does not allow for that.")
        if self.trial is not None and self.trial.failure:
            found.append(
                f"A trial fit on part of the data failed, so nothing unseen was predicted. {self.trial.failure}"
            )
        # A linear model has too few parameters to flatter its own data, and its posterior says what they leave open.
        elif not self.unseen and self.trial is None and not self.model.operator.linear:
            found.append("The model has been scored only on the data that it was fitted to.")
        return found

    @cached_property
    def uses(self) -> list[Use]:
        """Retuning first. Predicting needs episodes, and in closed loop their controller."""
        found = [Use(RETUNING, *self._retuning)]
        if self.episodes:
            found += [self._predicting()] if self.scores.fit_u is not None else []
            found.append(self._open_loop())
        return [
            use._replace(answer=WITH_CARE, reason=f"{use.reason} See the doubts.")
            if use.answer == YES and self.doubts
            else use
            for use in found
        ]

    @cached_property
    def _retuning(self) -> tuple[str, str]:
        proposal, test = self.proposal, self.test
        if self._refuted:
            return NO, self._refuted
        if proposal is not None and proposal.proposed is None:
            return NO, proposal.advice
        if proposal is not None and proposal.kept and not proposal.keeps_margin:
            return NO, proposal.advice
        if test is not None and not test.passes:
            band, _ = np.unravel_index((test.share * test.clear * test.matters[:, None]).argmax(), test.share.shape)
            period = 2 * np.pi / test.edges[band].prod() ** 0.5 * self.model.dt
            miss = f"The residual test finds the model {test.share[band].max():.0%} off at periods near {period:.3g} s."
            if proposal is None:
                return NO if test.share[band].max() > 0.5 else WITH_CARE, miss
            if self._implied_peak > BROKEN * proposal.request.max_sensitivity:
                return NO, f"{miss} Such an error would break the margin of the proposed gains."
            return WITH_CARE, f"{miss} With that error the proposed gains would have Ms {self._implied_peak:.2f}."
        if proposal is None or not self.model.has_posterior:
            if self.episodes and not np.fmin.reduce(self.scores.fit_with_load) > FITS[0]:
                return NO, "The model does not predict y even over the time in which a loop acts."
            lack = "No gains were tried on this model" if self.model.has_posterior else "This model has no posterior"
            return WITH_CARE, f"{lack}, so no margin has been checked against its uncertainty."
        peak = proposal.performance["proposed"].ms_posterior
        kept = f"The proposed gains keep Ms {peak:.2f} on 95% of the models that the data allow."
        if test is None:
            return WITH_CARE, f"{kept} But the model's errors could not be tested against a log."
        if self._implied_peak > BROKEN * proposal.request.max_sensitivity:
            return (
                NO,
                "The data show fast dynamics that the model lacks, and that would break the proposed gains' margin.",
            )
        return YES, f"{kept} The residual test finds no error in the model."

    @cached_property
    def _implied_peak(self) -> float:
        """Ms of the proposed gains, on the model with the errors that the residual test found."""
        assert self.proposal and self.test and self.dynamics
        uncertainty = self.proposal.tuner.uncertainty
        own = uncertainty.plants[0].take(slice(1))
        error = self.test.correction(self.dynamics.plant, own.angles)[..., : own.gains.shape[-1]]
        # Each share of the error is tried, since a loop that it takes through -1 may end far from there.
        gains = own.gains + np.linspace(0.2, 1, 5)[:, None, None, None] * error
        loop = LinearLoop(
            own._replace(gains=gains, blurred=own.blurred.repeat(5, 0)), self.proposal.proposed, uncertainty.u_scale
        )
        return 1 / max(float(loop.distance.min()), 1e-9)

    @cached_property
    def _refuted(self) -> str:
        """Why the model cannot be right, if it is unstable where the log plainly is not."""
        if not self.episodes or self.dynamics is None:
            return ""
        if self.dynamics.unstable:
            growth = self.dynamics.modes[0].time_constant
            free = max(_longest_without_feedback(episode) for episode in self.episodes) * self.model.dt
            # A nonlinear plant, such as a pendulum, may be unstable at one point and yet stay bounded.
            if free > 7 * growth + self.model.dt * self.dynamics.plant.dead_times.max() and self.model.operator.linear:
                return f"The model is unstable, yet y stayed in range for {free:.3g} s without feedback."
        if any(self.model.profile.escaped(run.y[None])[0] for run in self.scores.runs if run.episode.controller):
            return "Under the log's own controller the model runs away, and the log does not."
        present = self.proposal and self.proposal.performance.get("present")
        if present and np.isinf(present.ms) and self.episodes[-1].controller is not None:
            kinds = {finding.kind for finding in self.findings}
            if "oscillation" not in kinds:
                return "Under the log's own controller the model is unstable, and the log shows no oscillation."
        return ""

    def _fit(self, name: str, signal: str) -> tuple[str, str]:
        """The answer that the worst channel earns, on the scored data or the held-back ones, and why."""
        fits = {"on unseen data" if self.unseen else "on its own data": getattr(self.scores, name)}
        if self.trial is not None and not self.trial.failure:
            fits["on held-back data"] = getattr(self.trial, name)
        worst = {place: -np.inf if fit is None else np.fmin.reduce(fit) for place, fit in fits.items()}
        said = [f"{'diverges' if fit < -1000 else f'has a FIT of {fit:.0f}%'} {place}" for place, fit in worst.items()]
        least, noise = np.min(list(worst.values())), self.model.weights.noise_model
        loads = " The model puts some of that down to a load." * bool(
            least < FITS[1] and noise and noise.channels.loads
        )
        return ANSWERS[int(least >= FITS[0]) + int(least >= FITS[1])], f"{signal} {', and '.join(said)}.{loads}"

    def _predicting(self) -> Use:
        return Use("Predicting this loop", *self._fit("fit_y", "In closed loop, the model's y"))

    def _open_loop(self) -> Use:
        answer, reason = self._fit("fit_open_loop", "In open loop, the model's y")
        if self._refuted:
            answer = NO
        elif answer != YES and self.dynamics and self.dynamics.unstable and self.scores.fit_u is not None:
            doubling = np.log(2) * self.dynamics.modes[0].time_constant
            reason = (
                f"The model is unstable, and an error doubles every {doubling:.3g} s. For an unstable plant even a "
                "perfect model drifts from a log, so use it over short horizons or under feedback."
            )
            answer = min(self._predicting().answer, WITH_CARE, key=ANSWERS.index)
        return Use("Simulating the plant alone", answer, reason)


def _longest_without_feedback(episode: Episode) -> int:
    """In rows: all those in manual, and else the longest stretch over which u stays as it is."""
    if episode.manual:
        return len(episode)
    moves = np.flatnonzero(np.diff(episode.u[:, : episode.nu - episode.disturbances], axis=0).any(axis=1))
    # A log without noise may rest at an unstable point, so y must move.
    edges = np.concatenate([[0], moves + 1, [len(episode)]])
    start, stop = edges[np.diff(edges).argmax() :][:2]
    return int(stop - start) * bool(np.ptp(episode.y_filled[start:stop], axis=0).any())
