"""A valve that sticks or has play, found from u and y alone by a Hammerstein fit.

Each candidate valve turns u into a stem position, and is scored by the likelihood of the best linear plant behind it.
"""

from typing import NamedTuple

import numpy as np

from metaici.codegen.jit import dense, jit
from metaici.data.checks import in_fixed_order
from metaici.data.episode import Episode
from metaici.data.excerpts import excerpt
from metaici.estimation import armax

# The search takes about this many rows, and needs the fewer.
ROWS, FEWEST_ROWS = 6000, 200
# A band is at least this many standard deviations of the noise in u. A narrower one would only filter that noise.
DITHER = 4.0
# The finest search tries this many valves times rows.
COMBED = 2_000_000
# A valve must raise the log likelihood by this much, and cut the variance of the one-step errors by this share.
EVIDENCE, SHARE = 8.0, 0.002
# It must raise it by this much before a fit takes the stem for its input.
CERTAIN = 20.0
# Noise on u makes small jumps pass for smooth motion, so a slip must earn its place too.
SLIP_EVIDENCE = 1.0
BEHIND = "Retuning will not cure that. The model is of the plant behind it, from the stem's position to y."


class Valve(NamedTuple):
    """The stem x stays until |u - x| > band, and then jumps by `slip`, to within band - slip of u. In units of u.

    With no slip this is backlash. A valve that `slides` goes on following u until u turns back (Kano's model), and
    any other sticks again at once (He's).
    """

    band: float
    slip: float
    slides: bool

    @property
    def kind(self) -> str:
        """Either "stiction" or "backlash"."""
        return "stiction" if self.slip > 0.15 * self.band else "backlash"

    def stem(self, u: np.ndarray) -> np.ndarray:
        """x for the (rows,) input, from x[0] = u[0]."""
        return _stems(dense(u), np.array([self], dtype=float))[:, 0]

    def bypass(self, episode: Episode) -> Episode:
        """The episode with the stem in place of u. The difference joins r, so the controller still replays."""
        driven = episode.u[:, 0]
        stem = self.stem(driven)
        return episode.with_signals(u=stem, **({"r": episode.r[:, 0] + stem - driven} if episode.referenced else {}))

    def __str__(self) -> str:
        if self.kind == "backlash":
            return f"The valve has backlash: after a turn, u travels {2 * self.band - self.slip:.2g} before it follows."
        return f"The valve sticks: it holds until u is {self.band:.2g} away, and then jumps by {self.slip:.2g}."


@jit
def _stems(u: np.ndarray, valves: np.ndarray) -> np.ndarray:
    stems = np.empty((len(valves), len(u)))
    for i in range(len(valves)):
        band, lag, slides = valves[i, 0], valves[i, 0] - valves[i, 1], valves[i, 2]
        x, heading = u[0], 0.0
        for k in range(len(u)):
            gap = u[k] - x
            if abs(gap) > band or heading * gap > lag:
                x, heading = u[k] - np.sign(gap) * lag, np.sign(gap) * slides
            else:
                heading = 0.0
            stems[i, k] = x
    return stems.T


def behind_valve(episodes: list[Episode], notes: list[str]) -> tuple[list[Episode], list[str]]:
    """The episodes as the plant met them, with a further note if that is not as the log has them."""
    if (valve := valve_of_loop(episodes, CERTAIN)) is None:
        return episodes, notes
    return [valve.bypass(episode) for episode in episodes], [*notes, f"{valve} {BEHIND}"]


def valve_of_loop(episodes: list[Episode], evidence: float = EVIDENCE) -> Valve | None:
    """`find_valve` for a process loop: one that follows a setpoint, under integral action or an unknown law.

    The friction of a servo under P or PD control is no fault, and belongs to its model.
    """
    controllers = [episode.own_controller for episode in episodes if episode.referenced and not episode.u_assumed]
    integrating = any(each is None or np.any(getattr(each, "ki", 0)) for each in controllers)
    return find_valve(in_fixed_order(episodes), evidence) if integrating else None


def find_valve(episodes: list[Episode], evidence: float = EVIDENCE) -> Valve | None:
    """The valve of a loop with one input and one output, if it explains y clearly better than a free one does."""
    if episodes[0].ny != 1 or episodes[0].nu - episodes[0].disturbances != 1:
        return None
    episodes = excerpt([episode for episode in episodes if episode.steps >= 20] or episodes, ROWS)
    inputs = [dense(episode.u[: episode.steps, 0]) for episode in episodes]
    signals = _moves([np.hstack([e.y_filled[: e.steps], e.u[: e.steps, 1:]]) for e in episodes])
    if len(signals) < FEWEST_ROWS or not signals[:, 0].any():
        return None
    free, reach = _moves(inputs)[:, None], max(map(np.ptp, inputs))
    noise = np.median(abs(np.diff(free[:, 0]))) / (0.6745 * 6**0.5)
    search = _Search(inputs, signals, max(0.01 * reach, DITHER * noise), 0.8 * reach, np.random.default_rng(0))
    if not search.narrowest < search.widest:
        return None

    # Each stage is dearer than the last, and most loops leave at the first.
    linear, least = armax.fit(signals, free), max(evidence, SHARE * len(signals) / 2)
    fit, valves = search.rough(linear)
    if linear.cost - fit.cost < least / 6:
        return None
    linear = armax.fit(signals, free, linear, fit)
    if linear.cost - fit.cost < least / 6:
        return None
    # Two more states can hold a periodic load.
    periodic = armax.resume(signals, free, linear._replace(c=np.convolve(linear.c, np.poly([0.95, 0.95]))))
    linear, wide = armax.widen(signals, free, linear), armax.widen(signals, search.moves(valves[:1]), fit)
    if linear.cost - wide.cost < 0:
        return None
    (sticking, valve), (playing, play) = search.fine(fit, valves, wide.events)
    # The free valve gets the same start and the same steps of load, so that luck in the search is no evidence.
    rivals = [linear, periodic, *(armax.resume(signals, free, each) for each in (sticking, playing))]
    if min(rival.cost for rival in rivals) - min(sticking.cost, playing.cost) < least:
        return None
    found = valve if playing.cost - sticking.cost > SLIP_EVIDENCE else play
    # A stem that hardly moves cannot be told from steps of load, nor play that is never taken up from dead time.
    travel = search.moves(found)
    turns = np.count_nonzero(np.diff(np.sign(travel[travel != 0])))
    result = Valve(float(found[0, 0]), float(found[0, 1]), bool(found[0, 2]))
    return result if turns > 1 or (result.kind == "stiction" and np.count_nonzero(travel) > armax.EVENTS) else None


class _Search(NamedTuple):
    """Over valves, as rows of (band, slip, slides). The score is rough, since a jump that is a row late spoils it."""

    inputs: list[np.ndarray]
    signals: np.ndarray
    narrowest: float
    widest: float
    rng: np.random.Generator

    def moves(self, valves: np.ndarray) -> np.ndarray:
        return _moves([_stems(u, dense(valves)) for u in self.inputs])

    def rough(self, linear: armax.Fit) -> tuple[armax.Fit, np.ndarray]:
        """The best fit, and the best valves, from a grid."""
        forms = [(0.0, 0), *((share, slides) for share in (0.3, 0.6, 1.0) for slides in (0, 1))]
        bands = np.geomspace(self.narrowest, self.widest, 18)
        valves = np.array([(band, share * band, slides) for band in bands for share, slides in forms])
        moves, found = self.moves(valves), []
        # Under a stem that seldom moves, the linear fit is too far off to be the only guide.
        for c in (linear.c, np.poly([0.9] * 3)):
            ranks = armax.scan(self.signals, moves, c)[0].argsort()
            found.append((armax.fit(self.signals, moves[:, ranks[:1]], linear), valves[ranks]))
        fit, valves = min(found, key=lambda pair: pair[0].cost)
        valves = self._rank(self._near(valves, 0.1, 8), fit, self.signals)
        return armax.refine(self.signals, self.moves(valves[:1]), fit), valves

    def fine(self, fit: armax.Fit, valves: np.ndarray, events: tuple[int, ...]) -> list[tuple[armax.Fit, np.ndarray]]:
        """The best sticking valve and the best backlash, each with its widest fit. The load steps at `events`."""
        signals = np.hstack([self.signals, np.arange(len(self.signals))[:, None] + 1 == np.array(events)])
        fit = armax.refine(signals, self.moves(valves[:1]), fit)
        # A valve that sticks again at once shows only within about 2% of its true figures, so the ridge is combed.
        for spread in (0.25, 0.1):
            draws = self.rng.normal(size=min(COMBED // len(signals), 1500))
            middle = (valves[0, 0] - valves[0, 1] / 2) * np.exp(spread * draws)
            slip = 2 * middle * self.rng.random(len(middle)) ** 1.5
            comb = np.column_stack([middle + slip / 2, slip, self.rng.random(len(middle)) < 0.15])
            valves = self._rank(np.vstack([valves[:8], comb[comb[:, 0] > self.narrowest]]), fit, signals)
            valves = self._rank(self._near(valves, 0.02, 8, 16), fit, signals)
        for spread in (0.05, 0.02, 0.01, 0.004):
            valves = self._rank(self._near(valves, spread, 12), fit, signals)
            fit = armax.fit(signals, self.moves(valves[:1]), fit) if spread > 0.015 else fit
        plays = np.outer(np.geomspace(self.narrowest / 3, 1.2 * valves[0, 0], 30), [1, 0, 0])
        best = valves[:1], self._rank(plays, fit, signals)[:1]
        return [
            (armax.widen(self.signals, move, armax.refine(signals, move, fit), events), valve)
            for valve, move in zip(best, map(self.moves, best), strict=True)
        ]

    def _rank(self, valves: np.ndarray, fit: armax.Fit, signals: np.ndarray) -> np.ndarray:
        return valves[armax.scan(signals, self.moves(valves), fit.c, fit.delay)[0].argsort()]

    def _near(self, ranked: np.ndarray, spread: float, count: int, kept: int = 3) -> np.ndarray:
        """The best `kept` of each form, and `count` about each; mostly along the ridge of equal band - slip / 2."""
        best = np.vstack([ranked[ranked[:, 2] == slides][:kept] for slides in (0, 1)])
        near = np.repeat(best, count, axis=0)
        near[:, :2] += spread * near[:, :1] * (self.rng.normal(size=(len(near), 2)) @ [[1, 2], [0.5, 0]])
        near[:, 0] = near[:, 0].clip(self.narrowest, self.widest)
        near[:, 1] = near[:, 1].clip(0, near[:, 0])
        return np.vstack([best, near])


def _moves(parts: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.diff(part, axis=0, prepend=part[:1]) for part in parts])
