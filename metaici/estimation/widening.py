"""Where forward selection starts: from the plant that the search chose, and from linear ones that are nearly as good.

The best linear structure is often not the best nonlinear one. A misfit can pass for dead time, and hide a state.
"""

from typing import Any

from metaici._util.progress import Progress
from metaici.estimation import starts
from metaici.estimation.forward import WORK, ForwardSelection, most_promising
from metaici.estimation.levenberg_marquardt import Fit
from metaici.estimation.priors import Single
from metaici.estimation.search import FEWEST_FOR_TANH, NEAR, Choice, Search, choose
from metaici.estimation.selection import advantage, best_of, is_white
from metaici.estimation.staging import start_simulation, train
from metaici.estimation.validation import held_out_size

# Held-out errors that differ by less than this, in their logarithm, are alike.
CLEARLY = 0.05


def forward_selection(search: Search, effort: float) -> ForwardSelection | None:
    """None if there is nothing to seek, or no effort to spend."""
    if not effort or search.wanted.features is not None or len(search.table.y) < FEWEST_FOR_TANH:
        return None
    return ForwardSelection(search.wanted, search.longest_dead_time, search.seed, effort * WORK)


def widen(search: Search, chosen: Choice, effort: float, progress: Progress) -> Choice:
    """The best that forward selection finds, after a search on the simulation error."""
    if (forward := forward_selection(search, effort)) is None or (is_white(chosen.fit) and chosen.fit is chosen.linear):
        return chosen
    if is_white(chosen.fit):
        grown = [chosen._replace(fit=fit) for fit in forward.products(_seed(search, chosen.linear).fit)]
    else:
        seeds = _seeds(search, chosen)
        fits = forward.best(chosen.fit, [seed.fit for seed in seeds], progress)
        grown = [seed._replace(fit=fit) for fit, seed in zip(fits, seeds, strict=False)]
    # As at each step, a larger plant must have both the evidence and the held-out errors on its side.
    worthy = [each for each in grown if each.fit.freedom <= chosen.fit.freedom or advantage(each.fit, chosen.fit) > 0]
    worthy = [each for each in worthy if held_out_size(each.fit) < held_out_size(chosen.fit) - CLEARLY]
    return choose([chosen, *worthy], most_promising)


def mechanism(search: Search) -> Fit[Single] | None:
    """A linear plant in the `rates` form. A zero spoils one made from that order, so that of half the order helps."""
    wanted, table, found = search.wanted, search.table, []
    ny, least = table.y.shape[1], wanted.dead_times(table.u.shape[1])
    for fit in search.linears if wanted.rates is None and wanted.order in (None, 2 * ny) else ():
        if search.suits_rates(fit):
            found.append(search.with_layer(fit, search.methods(fit)[0], 0, False, True))
        elif len(fit.form.params["A"]) == ny:
            # Its dead time may stand for the lag of an inertia.
            lag = float(search.form.constants["h"]) * (2 + (fit.problems[0].dead_times - least).min())
            settings: dict[str, Any] = {"method": wanted.method or "rk4", "rates": True, "terms": wanted.terms or ()}
            linear = starts.behind_lag(starts.linear_part(fit.weights[0]), 1 / lag)
            found.append(starts.with_linear_part(search.form, linear, **settings).with_dead_times(least))
    fits = [train(start_simulation(weights.with_noise_model(None), table), 25) for weights in found]
    return best_of(fits) if fits else None


def _seeds(search: Search, chosen: Choice) -> list[Choice]:
    least = search.wanted.dead_times(search.table.u.shape[1])
    undelayed = [fit for fit in search.linears if (fit.problems[0].dead_times == least).all()]
    # A predictor sees fast states that the distortion hides from a linear simulation.
    hinted = [fit for fit in search.linears if search.hints and fit.problems[0].order == search.rival_order]
    linears = dict.fromkeys([*hinted[:1], *([best_of(undelayed)] if undelayed else []), chosen.linear])
    seeds = [Choice(fit, chosen.linear) for fit in [mechanism(search)] if fit] + [_seed(search, fit) for fit in linears]
    near = [s for s in seeds if not s.fit.diverged and s.fit.residuals.size < chosen.linear.residuals.size + NEAR]
    return near + [chosen] * (not chosen.fit.form.operator.linear or not near)


def _seed(search: Search, linear: Fit[Single]) -> Choice:
    """A plant of high order is a black box, which Euler's step serves as well as RK4 at a quarter of the work."""
    high = linear.problems[0].order > 2 * search.table.y.shape[1]
    return Choice(search.plain(linear, None if high else search.methods(linear)[0]), linear)
