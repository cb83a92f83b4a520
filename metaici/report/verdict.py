"""What a model can be trusted for, by fixed rules from the evidence."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from metaici._util.wording import duration
from metaici.data.checks import as_episodes
from metaici.data.episode import Episode
from metaici.diagnosis.actuator import valve_finding
from metaici.diagnosis.findings import ACTUATOR_FAULTS, Finding
from metaici.diagnosis.scoring import score_loop
from metaici.diagnosis.signals import FEWEST_ROWS, runs_of
from metaici.models.description import channel_names
from metaici.models.evaluation import Evaluation
from metaici.models.linearization import linear_plant
from metaici.models.model import Model
from metaici.recovery.laws import LawCheck, check_law
from metaici.report.dynamics import Dynamics
from metaici.report.holdout import Holdout
from metaici.report.residuals import ResidualTest, residual_test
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
UNIT_ASSUMED = (
    "The log's time column names no unit, and was taken as seconds. If it counts anything else, every time and the "
    "integral and derivative gains are wrong. Confirm it with time_unit='s'."
)


class Use(NamedTuple):
    """What a model might be used for, whether it can be, and why. The answer is one of ANSWERS."""

    name: str
    answer: str
    reason: str

    def doubted(self, doubts: list[str]) -> "Use":
        """Return this use, with a yes turned into "with care" if there are any doubts."""
        if self.answer != YES or not doubts:
            return self
        return self._replace(answer=WITH_CARE, reason=f"{self.reason} But see the doubts.")


@dataclass(frozen=True, eq=False)
class Evidence:
    """A model, some episodes, and all that is concluded from the two. Each part is computed when it is first read.

    unseen: whether the episodes were kept out of the fit.
    trial: the scores of a second model on rows that were held back from it.
    request, present: what to tune for, and the controller to start from. See `Proposal.of`.
    warmup: the number of rows from which each run's first state is estimated.
    unit_is_assumed: whether the log's time column states no unit.
    """

    model: Model
    episodes: list[Episode]
    unseen: bool
    trial: Holdout | None = None
    request: Request | None = None
    present: Any = None
    warmup: int | None = None
    unit_is_assumed: bool = False

    @classmethod
    def of(cls, model: Model, episodes: Episode | Iterable[Episode], unseen: bool = False) -> "Evidence":
        """Return the evidence of these episodes, after checking that they have the model's channels."""
        model.signature.require((records := as_episodes(episodes))[0], "episodes[0]", "the model")
        return cls(model, records, unseen)

    @cached_property
    def scored(self) -> list[Episode]:
        """The episodes, without the shutdowns and events that the fit of this very log left out."""
        kept = [np.ones(len(episode), dtype=bool) for episode in self.episodes]
        for finding in self.model.findings() if self.is_own_log else ():
            if finding.kind in ("shutdown", "event"):
                kept[finding.episode][finding.start : finding.stop] = False
        found = []
        for episode, mask in zip(self.episodes, kept, strict=True):
            pieces = [episode[rows] for rows in runs_of(mask) if rows.stop - rows.start >= FEWEST_ROWS]
            found += [episode] if mask.all() else pieces
        return found or self.episodes

    @cached_property
    def scores(self) -> Evaluation:
        """The model's runs along the `scored` episodes, and their FITs."""
        return self.model.evaluate(self.scored, warmup=self.warmup)

    @cached_property
    def is_own_log(self) -> bool:
        """Whether these are the episodes that the model was fitted on, as far as their rows and extremes show."""
        if self.unseen or not self.episodes:
            return False
        lengths = dict(enumerate(map(len, self.episodes)))
        has_rows = all(each.stop <= lengths.get(each.episode, -1) for each in self.model.findings())
        return has_rows and has_extremes_of(self.model, self.episodes)

    @cached_property
    def law(self) -> LawCheck:
        """How well the episodes' controller gives their logged u."""
        return check_law(self.episodes) if self.episodes else LawCheck(np.nan)

    @cached_property
    def dynamics(self) -> Dynamics | None:
        """The model linearised at the data's mean, or None if it has no state of rest there."""
        with suppress(ValueError):
            return Dynamics(linear_plant(self.model), self.model.dt, self.model.dt * float(self.model.profile.longest))
        return None

    @cached_property
    def test(self) -> ResidualTest | None:
        """The residual test, or None if it cannot be made."""
        return residual_test(self.scores.runs, self.dynamics.plant) if self.dynamics and self.episodes else None

    @cached_property
    def proposal(self) -> Proposal | None:
        """The advice on gains. Without a request, it is None unless the model's controller is quick to retune."""
        if self.request is not None:
            return Proposal.of(self.model, self.request, self.present)
        own: Any = getattr(self.model.controller, "controller", self.model.controller)
        gains = gains_of(own).values() if hasattr(own, "flat_settings") else ()
        if (
            self.model.has_posterior
            and self.model.nu
            and self.model.operator.kind == "plant"
            and sum(map(np.count_nonzero, gains)) <= MOST_GAINS
        ):
            with suppress(ValueError):
                return Proposal.of(self.model, Request())
        return None

    @cached_property
    def findings(self) -> list[Finding]:
        """The faults that the episodes show, and any faulty actuator that the model has, worst first."""
        found = []
        if self.episodes and self.model.nu > self.model.disturbances:
            found = score_loop(self.episodes, self.proposal, self.model if self.is_own_log else None).findings
        if not any(finding.kind in ACTUATOR_FAULTS for finding in found):
            inputs = channel_names(self.model)[1]
            found += [valve_finding(valve, inputs[channel]) for channel, valve in self.model.valves().items()]
        # A test in manual is a good way to get a model, and so is no fault here.
        return sorted((finding for finding in found if finding.kind != "manual"), key=lambda finding: finding.rank)

    @cached_property
    def draws(self) -> list[Model]:
        """Models from the posterior, if there is one."""
        return self.model.sample(DRAWS) if self.model.has_posterior else []

    @cached_property
    def doubts(self) -> list[str]:
        """The reasons why no answer may be a plain yes."""
        found = list(dict.fromkeys([*self.model.notes, *[UNIT_ASSUMED] * self.unit_is_assumed]))
        if self.law.is_rough or self.law.explanation or not self.law.agrees:
            found.append(str(self.law))
        if self.trial is not None and self.trial.failure:
            found.append(
                f"A trial fit on part of the data failed, so nothing unseen was predicted. {self.trial.failure}"
            )
        # A linear model has too few parameters to flatter its own data, and its posterior says what they leave open.
        elif not self.unseen and self.trial is None and not self.model.operator.linear:
            found.append("The model has been scored only on the data that it was fitted to.")
        return found

    @cached_property
    def retuning_doubts(self) -> list[str]:
        """The further reasons why retuning gets no plain yes. They leave a prediction as good as it is."""
        kinds = {finding.kind for finding in self.findings}
        found = ["The gains are for the actuator once it is serviced."] * bool(kinds & set(ACTUATOR_FAULTS))
        return found + ["The sensor froze in part of the log, which may mislead the model."] * (
            "frozen sensor" in kinds
        )

    @cached_property
    def uses(self) -> list[Use]:
        """The answer for each use, with retuning first. Predicting needs episodes, and in closed loop a controller."""
        found = [Use(RETUNING, *self._retuning).doubted(self.doubts + self.retuning_doubts)]
        if self.episodes:
            found += [self._predicting().doubted(self.doubts)] if self.scores.fit_u is not None else []
            found.append(self._open_loop().doubted(self.doubts))
        return found

    @cached_property
    def _retuning(self) -> tuple[str, str]:
        """The answer for retuning before any doubts, and its reason."""
        proposal, test = self.proposal, self.test
        if refusal := self._refutation or self._doubtful_sign:
            return NO, refusal
        if proposal is not None and (proposal.proposed is None or (proposal.kept and not proposal.keeps_margin)):
            return NO, proposal.advice
        if test is not None and not test.passes:
            band, _ = np.unravel_index((test.share * test.clear * test.matters[:, None]).argmax(), test.share.shape)
            period = duration(2 * np.pi / test.edges[band].prod() ** 0.5 * self.model.dt)
            miss = f"The log shows the model to be {test.share[band].max():.0%} off for swings of about {period}."
            # An error as large as the response itself may take the loop past its stability limit in any direction.
            if proposal is None or test.share[band].max() > 1:
                return NO if test.share[band].max() > 0.5 else WITH_CARE, miss
            if self._implied_peak > BROKEN * proposal.request.max_sensitivity:
                return NO, f"{miss} Such an error would use up the safety margin of new gains."
            return WITH_CARE, f"{miss} The gains keep most of their safety margin even so."
        if proposal is None or not self.model.has_posterior:
            if self.episodes and not np.fmin.reduce(self.scores.fit_with_load) > FITS[0]:
                return NO, "The model does not predict the measurement even over the time in which a loop acts."
            lack = "No gains were tried on this model" if self.model.has_posterior else "This model has no error bars"
            return WITH_CARE, f"{lack}, so no safety margin has been checked against its uncertainty."
        kept = "The gains keep their safety margin on 95% of the models that the data allow."
        if proposal.kept:
            kept = "The present gains keep the safety margin on the model."
        if test is None:
            return WITH_CARE, f"{kept} But the model's errors could not be tested against a log."
        if self._implied_peak > BROKEN * proposal.request.max_sensitivity:
            return NO, "The log shows fast dynamics that the model lacks, and that would use up the safety margin."
        return YES, f"{kept} A test against the log finds no error in the model."

    @cached_property
    def _doubtful_sign(self) -> str:
        """Why it is unclear in which direction u moves y in a single loop, or nothing."""
        if self.proposal is None or (process := self.proposal.process) is None:
            return ""
        (y, *_), (u, *_) = channel_names(self.model)
        low, high = process.intervals.get("gain", (process.gain, process.gain))
        # A plant that may be an integrator has a gain that passes through infinity, and so changes its sign harmlessly.
        if low < 0 < high and np.isfinite([low, high]).all():
            return f"The log does not show whether raising {u} raises or lowers {y}. Record a clear step of either."
        return ""

    @cached_property
    def _implied_peak(self) -> float:
        """The Ms of the proposed gains, on the model with the errors that the residual test found."""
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
    def _refutation(self) -> str:
        """Why the model cannot be right, if it is unstable where the log plainly is not."""
        if not self.episodes or self.dynamics is None:
            return ""
        if self.dynamics.unstable:
            growth = self.dynamics.modes[0].time_constant
            free = max(_longest_without_feedback(episode) for episode in self.episodes) * self.model.dt
            # A nonlinear plant, such as a pendulum, may be unstable at one point and yet stay bounded.
            if free > 7 * growth + self.model.dt * self.dynamics.plant.dead_times.max() and self.model.operator.linear:
                return f"The model is unstable, yet y stayed in range for {duration(free)} without feedback."
        if any(self.model.profile.escaped(run.y[None])[0] for run in self.scores.runs if run.episode.controller):
            return "Under the log's own controller the model runs away, and the log does not."
        present = self.proposal and self.proposal.performance.get("present")
        if present and np.isinf(present.ms) and self.episodes[-1].controller is not None and not self.law.is_rough:
            kinds = {finding.kind for finding in self.findings}
            if "oscillation" not in kinds:
                return "Under the log's own controller the model is unstable, and the log shows no oscillation."
        return ""

    def _fit(self, name: str, signal: str) -> tuple[str, str]:
        """Return the answer that the worst channel earns, on the scored data or the held-back ones, and why."""
        fits = {"on unseen data" if self.unseen else "on its own data": getattr(self.scores, name)}
        if self.trial is not None and not self.trial.failure:
            fits["on held-back data"] = getattr(self.trial, name)
        worst = {place: -np.inf if fit is None else np.fmin.reduce(fit) for place, fit in fits.items()}
        said = [f"{_match(fit)} {place}" for place, fit in worst.items()]
        least, noise = np.min(list(worst.values())), self.model.weights.noise_model
        loads = " The model puts some of the misfit down to disturbances." * bool(
            least < FITS[1] and noise and noise.channels.loads
        )
        return ANSWERS[int(least >= FITS[0]) + int(least >= FITS[1])], f"{signal} {', and '.join(said)}.{loads}"

    def _predicting(self) -> Use:
        """Return whether the model predicts the closed loop."""
        return Use("Predicting this loop", *self._fit("fit_y", "Under the controller, the model"))

    def _open_loop(self) -> Use:
        """Return whether the model predicts the plant without its controller."""
        answer, reason = self._fit("fit_open_loop", "Driven by the logged controller output, the model")
        if self._refutation:
            answer = NO
        elif answer != YES and self.dynamics and self.dynamics.unstable and self.scores.fit_u is not None:
            doubling = np.log(2) * self.dynamics.modes[0].time_constant
            reason = (
                f"The model is unstable, and an error doubles every {duration(doubling)}. For an unstable plant even a "
                "perfect model drifts from a log, so use it over short horizons or under feedback."
            )
            answer = min(self._predicting().answer, WITH_CARE, key=ANSWERS.index)
        return Use("Simulating the plant alone", answer, reason)


def has_extremes_of(model: Model, episodes: list[Episode]) -> bool:
    """Return whether the episodes hold the very extremes of y that the model remembers, and so were its data."""
    return bool(np.isin(model.profile.y_range, np.concatenate([episode.y for episode in episodes])).all())


def _match(fit: float) -> str:
    """Return in words how well a simulation with this FIT matches the measurement."""
    if fit > 0:
        return f"matches the measurement to {fit:.0f}%"
    return "matches the measurement no better than its mean does" if fit > -1000 else "runs away"


def _longest_without_feedback(episode: Episode) -> int:
    """Return the number of rows of an episode in manual, or else of its longest stretch with a constant u."""
    if episode.manual:
        return len(episode)
    moves = np.flatnonzero(np.diff(episode.u[:, : episode.nu - episode.disturbances], axis=0).any(axis=1))
    # A log without noise may rest at an unstable point, so y must move.
    edges = np.concatenate([[0], moves + 1, [len(episode)]])
    start, stop = edges[np.diff(edges).argmax() :][:2]
    return int(stop - start) * bool(np.ptp(episode.y_filled[start:stop], axis=0).any())
