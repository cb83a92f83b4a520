"""The learner of Fast Meta-ICI: it adapts on scattered transitions, and is trained for rollouts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from closedloop_envs.checks import check_fields, count, flag, positive
from metaici.data.episode import Episode
from metaici.learners.contract import Job
from metaici.learners.gradient.adam import Adam, final_weights, generator
from metaici.learners.gradient.markov import has_hidden_state
from metaici.learners.gradient.segments import Pool, Segments
from metaici.operators.weights import Weights

if TYPE_CHECKING:
    from metaici.learners.gradient.losses import SimulationLoss

# Each held-out source is scored on this many rollouts, of this many horizons.
VALIDATION_ROLLOUTS, VALIDATION_HORIZONS = 16, 5


@dataclass(frozen=True)
class HybridMAML:
    """The learner of Fast Meta-ICI, which adapts on single transitions and is meta-trained on rollouts.

        min over theta and rates:  mean over tasks of L_roll(theta - rates * grad L_step(theta)) + penalty(theta)

    Use it as `meta_fit(sources, operator=SchurKoopman(), learner=HybridMAML())`.

    L_step is the mean squared error of single transitions plus the operator's penalty, and L_roll the squared
    error summed over a rollout of `horizon` steps. The defaults are those of Fast Meta-ICI, but for `quasi_newton`.

    inner_rate, inner_steps, first_order: as in `MAML`, on `support` transitions of each source.
    meta_sgd: whether each parameter's rate is learned, from `inner_rate` (Li et al., 2017).
    meta_rate, updates, task_batch, clip: Adam on `query` rollouts of each source in a batch.
    held_out, validate_every, adapt_steps: this share of the sources is not trained on. It chooses the
        checkpoint, and how many steps up to `adapt_steps` a target gets. If that is none, the training sources do.
    quasi_newton: a target gets this many L-BFGS iterations on the error of its transitions in place of those
        steps, with the learned rates as the metric. 0 gives the published steps, which may diverge.
    fit_rate, fit_batch, epochs: Adam on one plant's rollouts in `fit`, which holds out that share of its episodes.
    """

    inner_rate: float = 1e-3
    inner_steps: int = 1
    first_order: bool = False
    meta_sgd: bool = True
    meta_rate: float = 5e-4
    updates: int = 30_000
    task_batch: int = 32
    support: int = 64
    query: int = 64
    horizon: int = 10
    clip: float | None = None
    held_out: float = 0.125
    validate_every: int = 100
    adapt_steps: int = 19
    quasi_newton: int = 80
    fit_rate: float = 1e-3
    fit_batch: int = 256
    epochs: int = 100

    needs: ClassVar[str] = "it adapts on scattered transitions, so it needs a loop operator whose state is y itself"

    def __post_init__(self) -> None:
        check_fields(self, positive, "inner_rate", "meta_rate", "fit_rate", *["clip"] * (self.clip is not None))
        check_fields(self, count, "task_batch", "support", "query", "horizon")
        check_fields(self, count, "validate_every", "fit_batch", "updates", "epochs")
        check_fields(self, count, "inner_steps", "adapt_steps", "quasi_newton", least=0)
        check_fields(self, flag, "first_order", "meta_sgd")
        if not (isinstance(self.held_out, int | float) and 0 <= self.held_out < 1):
            raise ValueError(f"held_out must be a share in [0, 1); got {self.held_out!r}.")

    def fit(self, first: Weights, task: list[Episode], job: Job) -> Weights:
        """Fit one plant by Adam on the rollout loss plus the penalty, and keep the epoch that validates best."""
        loss = _loss(first, [task], job)
        _require_measured_state([task], job)
        trained, held = ([task[i] for i in part] for part in self._split_indices(len(task), job))
        pool, horizon = Pool.of(trained), min(self.horizon, max(episode.steps for episode in task))
        # An epoch sees each step once on average. Few data would leave too few updates to converge.
        epoch = max(10, -(-int(pool.steps.sum()) // (horizon * self.fit_batch)))
        checked = Pool.of(held).draw(self.fit_batch, horizon, generator(job))

        def gradient(theta: np.ndarray, update: int) -> tuple[float, np.ndarray]:
            objective = loss.segments(pool.draw(self.fit_batch, horizon, generator(job, update)), penalised=True)
            return loss.gradient(lambda theta: objective(theta[None])[0], theta)

        def scores(theta: np.ndarray, done: int) -> np.ndarray:
            return self.select(first.at(theta), done, loss.segments(checked)(loss.tensor(theta[None])).cpu().numpy())

        adam = Adam(self.fit_rate, self.epochs * epoch, self.clip, f"Lower fit_rate, which is {self.fit_rate:g}.")
        return first.at(adam.run(first.theta, gradient, job, scores, epoch)[0])

    def meta_fit(self, first: Weights, tasks: list[list[Episode]], job: Job) -> Weights:
        """Learn the initial weights and the adaptation rates by Adam, and choose the number of steps on
        held-out sources.
        """
        loss = _loss(first, tasks, job)
        if min(job.ranks.gather([max(episode.steps for episode in task) for task in tasks])) < 2:
            raise ValueError(
                "HybridMAML trains on rollouts, so every source needs unbroken episodes; one has single transitions "
                "only. Those suit the target: pass them to adapt."
            )
        _require_measured_state(tasks, job)
        halves = dict(zip(job.ranks.share, map(_halves, tasks), strict=True))
        trained, held = self._split_indices(job.ranks.tasks, job)

        def draw(indices: Any, queries: int, horizon: int, *place: int) -> tuple[Segments, Segments]:
            support, query = [], []
            for i in indices:
                rng = generator(job, *place, i)
                side = rng.integers(2)
                support.append(halves[i][side].draw(self.support, 1, rng))
                query.append(halves[i][1 - side].draw(queries, horizon, rng))
            return Segments.join(support), Segments.join(query)

        def gradient(both: np.ndarray, update: int) -> tuple[float, np.ndarray]:
            batch = generator(job, update, job.ranks.tasks).permutation(trained)[: self.task_batch]
            if not (own := [i for i in batch.tolist() if i in halves]):
                return 0.0, np.zeros(len(both))
            support, query = draw(own, self.query, self.horizon, update)
            return loss.gradient(lambda both: self.meta_loss(loss, both, support, query) / len(batch), both)

        def prior(both: np.ndarray) -> Weights:
            theta, rates = np.split(both, 2)
            return replace(first.at(theta), learned={"rates": rates})

        own_held = [i for i in held if i in halves]
        checked = draw(own_held, VALIDATION_ROLLOUTS, VALIDATION_HORIZONS * self.horizon) if own_held else None

        def scores(both: np.ndarray, done: int) -> np.ndarray:
            errors = np.zeros(self.adapt_steps + 1) if checked is None else self._errors(loss, prior(both), *checked)
            return self.select(prior(both), done, job.ranks.sum(errors) / len(held))

        advice = f"Lower inner_rate, which is {self.inner_rate:g}, or meta_rate, which is {self.meta_rate:g}."
        start = np.concatenate([first.theta, np.full(len(first.theta), self.inner_rate)])
        adam = Adam(self.meta_rate, self.updates, self.clip, advice)
        both, steps = adam.run(start, gradient, job, scores, self.validate_every)
        return replace(prior(both), learned={**prior(both).learned, "steps": np.array(steps)})

    def adapt(self, prior: Weights, task: list[Episode], job: Job) -> Weights:
        """Fit a new plant's transitions from the prior's weights, by L-BFGS or by steps with the learned rates."""
        if self.quasi_newton:
            return replace(prior.at(self._adapt_by_lbfgs(prior, task, job)), learned={})
        steps = min(int(prior.learned["steps"]), self.adapt_steps)
        advice = (
            "The learned rates do not suit these data, which may reach further than the sources' did. "
            f"Use an adapt_steps below {steps}, or leave quasi_newton at its default."
        )
        return replace(prior.at(final_weights(self.path(prior, task, steps, job), job, advice)), learned={})

    def path(self, prior: Weights, task: list[Episode], steps: int, job: Job) -> Iterator[tuple[np.ndarray, float]]:
        """Yield the (1, P) weights and their loss after 0 to `steps` gradient steps on all of a plant's transitions."""
        loss = _loss(prior, [task], job)
        support = loss.segments(Pool.of(task).draw(None, 1), penalised=True)
        return loss.descent(support, prior.theta[None], prior.learned["rates"], steps)

    def meta_loss(self, loss: "SimulationLoss", both: Any, support: Segments, query: Segments) -> Any:
        """Return the rollout loss after adaptation, summed over the tasks.

        `both` is a tensor of theta and the rates.
        """
        from metaici.learners.gradient.losses import inner_loop

        (theta, rates), tasks = both.chunk(2), len(query.y)
        step_loss, rates = loss.segments(support, penalised=True), rates if self.meta_sgd else rates.detach()
        thetas = inner_loop(step_loss, theta.expand(tasks, -1), rates, self.inner_steps, self.first_order)
        return loss.segments(query)(thetas).sum() + tasks * loss.penalty(theta, query.y[:, :, 0])

    def select(self, weights: Weights, updates: int, errors: np.ndarray) -> np.ndarray:
        """Return the scores by which a checkpoint is chosen, where the lowest wins. Override it to
        validate otherwise.

        `errors` are those on the held-out data after `updates`: one in `fit`, and in `meta_fit` one for each
        number of adaptation steps, whose rates are in `weights.learned`.
        """
        return errors

    def _adapt_by_lbfgs(self, prior: Weights, task: list[Episode], job: Job) -> np.ndarray:
        """Minimise the one-step error by L-BFGS, with the learned rates as the metric, and return the weights.

        Rates that were learned for one step need not converge in many. The penalty is left out, as it would bias the
        result.
        """
        import scipy.optimize

        loss, root = _loss(prior, [task], job), np.sqrt(np.maximum(prior.learned["rates"], 0))
        error = loss.segments(Pool.of(task).draw(None, 1))

        def objective(shift: np.ndarray) -> tuple[float, np.ndarray]:
            value, slope = loss.gradient(lambda theta: error(theta[None])[0], prior.theta + root * shift)
            return value, root * slope

        limits = {"maxiter": self.quasi_newton, "ftol": 0, "gtol": 0}
        found = scipy.optimize.minimize(objective, 0 * root, jac=True, method="L-BFGS-B", options=limits)
        return prior.theta + root * found.x

    def _errors(self, loss: "SimulationLoss", prior: Weights, support: Segments, query: Segments) -> np.ndarray:
        """Return the root of the rollout loss, summed over the tasks, after each number of adaptation steps."""
        start, rollout = np.tile(prior.theta, (len(query.y), 1)), loss.segments(query)
        path = loss.descent(loss.segments(support, penalised=True), start, prior.learned["rates"], self.adapt_steps)
        return np.array(
            [rollout(loss.tensor(at)).sqrt().sum().item() if value < np.inf else np.inf for at, value in path]
        )

    def _split_indices(self, items: int, job: Job) -> tuple[list[int], list[int]]:
        """Split `items` indices at random, and return those to train on and those to validate on."""
        order, size = generator(job).permutation(items).tolist(), int(self.held_out * items + 1e-9)
        return sorted(order[size:]), sorted(order[: size or self.task_batch])


def _loss(form: Weights, tasks: list[list[Episode]], job: Job) -> "SimulationLoss":
    from metaici.learners.gradient.losses import SimulationLoss

    if any(job.ranks.gather([bool(task[0].replayed.xc.shape[1]) for task in tasks])):
        raise ValueError(
            "HybridMAML starts each transition from y alone, but this controller has memory, which is a hidden "
            "state of the loop. Use REN on unbroken episodes, or StateSpace, the default operator."
        )
    return SimulationLoss.of(form, tasks, job, wide=True)


def _require_measured_state(tasks: list[list[Episode]], job: Job) -> None:
    """Raise ValueError if most of the first five tasks show a state that is not measured."""
    votes = job.ranks.gather([has_hidden_state(task) for i, task in zip(job.ranks.share, tasks, strict=True) if i < 5])
    if 2 * sum(votes) > len(votes):
        raise ValueError(
            "HybridMAML works on scattered transitions, which need a measured state, but this plant has a hidden "
            "one: earlier samples predict y far better than the last does alone. Add the missing signals, such as "
            "a velocity, to y; or use REN on unbroken episodes, or StateSpace, the default operator."
        )


def _halves(task: list[Episode]) -> tuple[Pool, Pool]:
    """Split a source's episodes into two disjoint pools, which take turns as support and query."""
    if len(task) == 1:
        middle = len(task[0]) // 2
        task = [task[0][:middle], task[0][middle:]]
    return Pool.of(task[::2]), Pool.of(task[1::2])
