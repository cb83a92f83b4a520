"""The search for a structure: try each move in turn, and keep what lowers the score. It knows none of the moves."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import numpy as np


class Scored(Protocol):
    """What the search needs to know of a fit."""

    @property
    def cost(self) -> float:
        """-2 log likelihood of the data, up to a constant."""

    @property
    def score(self) -> float:
        """The cost with the price of the model's complexity. Of two fits to the same data, the lower is better."""

    @property
    def price(self) -> float:
        """What one more parameter must take off the cost."""

    @property
    def work(self) -> float:
        """A measure of the time that the fit took. It counts operations and not seconds, so that results repeat."""


F = TypeVar("F", bound=Scored)

Move = Callable[[F], Iterable[F]]
"""From a fit to fits of other structures near it, the most promising first. Each is only made when it is asked for."""

# Every step lowers the score, so the search ends anyway. These bound its steps and, at an effort of 1, the work of its
# trials. That is about five minutes of one core, and only a stiff plant with many outputs uses it up.
MOST_STEPS, MOST_WORK = 30, 4e8
# Any move but the first that has failed is only tried again once the cost has moved by this many parameters' price.
WORTH_A_RETRY = 2


@dataclass
class History:
    """The work that a search has left, the steps that it has taken, and the cost at which each move last failed."""

    work: float = MOST_WORK
    steps: int = 0
    failures: dict[str, float] = field(default_factory=dict)


def improve(
    fit: F,
    moves: Sequence[Move[F]],
    history: History | None = None,
    on_step: Callable[[F], None] = lambda fit: None,
) -> F:
    """Return the fit on which no move can improve. After each success the moves are tried again from the first.

    history: that of a search to be resumed. It is kept up to date.
    on_step: is called with the best fit so far, before each step.
    """
    history = history or History()

    def trials() -> Iterator[F]:
        for move in moves:
            change = abs(fit.cost - history.failures.get(move.__name__, np.inf))
            if move is moves[0] or change > WORTH_A_RETRY * fit.price:
                # A trial whose sensitivities overflow is one more that has failed.
                with contextlib.suppress(np.linalg.LinAlgError):
                    for trial in move(fit) if history.work > 0 else ():
                        history.work -= trial.work
                        yield trial
                history.failures[move.__name__] = fit.cost

    while history.steps < MOST_STEPS:
        on_step(fit)
        better = next((trial for trial in trials() if trial.score < fit.score - fit.price / 10), None)
        if better is None:
            break
        fit, history.steps = better, history.steps + 1
    return fit
