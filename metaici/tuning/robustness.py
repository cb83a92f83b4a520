"""The plants that a log leaves possible, and the margin of a controller against all of them.

They are of two kinds. The posterior holds those of the model's own form. Beside it, a resonance or a lag could hide
at any frequency that u hardly excited. An error D of the response over a fifth of the frequency w would have added

    |D|^2 |U(w)|^2 (w / 5 pi) / noise spectrum(w)

to the fit's chi-square. So the log rules out only those that would have added more than `NOTICED`.
"""

from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from closedloop_envs.controllers import BuiltinController, Cascade
from metaici.control.measured import narrowed
from metaici.models.linearization import LinearPlant, UndelayedPlant, linear_plant
from metaici.models.model import Model
from metaici.models.operating import Point
from metaici.operators.process.operator import Process
from metaici.systems.equilibria import linear_part
from metaici.systems.loops import split_delay
from metaici.systems.profile import OCTAVES
from metaici.tuning.sensitivity import LinearLoop, Responses

# The margin holds on every rival structure, and on all but the share `SPARED` of this many draws.
DRAWS, SPARED = 60, 0.05
NOTICED = 20.0
# No hidden error is larger than a resonance with a damping ratio of 0.1, which is this many times the response.
RESONANCE = 5.0
# Nor does one take more than this share of the logged loop's margin, since that loop would have rung.
RINGING = 0.25
# On the spared draws, and against a hidden error, a loop keeps this share of the margin that was asked for. The very
# worst draw does not count: the tail of a Gaussian posterior holds plants that the log refutes.
KEPT = 0.5


class Margin(NamedTuple):
    """The margin on the model, on its posterior and against a hidden error. Each must be at least 1 / Ms.

    A margin is negative if its loop is unstable.
    """

    model: float
    posterior: float
    hidden: float


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """The plants that a controller must hold. Each list has an entry for each operating point.

    linear_plants, plants: the model, its rival structures and its draws, and their frequency responses.
    structures: how many of those are the model and its rivals.
    radii: the size of an error that could hide in the model's response.
    """

    levels: list[np.ndarray]  # (ny,): the output at that point
    linear_plants: list[list[LinearPlant]]
    plants: list[Responses]
    structures: list[int]
    radii: list[np.ndarray]  # (angles, ny, nu)
    u_scale: np.ndarray

    @classmethod
    def of(cls, model: Model, points: list[Point], fallback: BuiltinController, seed: int) -> "Uncertainty":
        """Draw the plants. `fallback` stands for the logged controller if the model has none, and no posterior."""
        nu, logged = model.nu - model.disturbances, narrowed(model.controller, model)
        rivals = [rival for _, rival in model.structures()[1:]]
        draws = [*rivals, *model.sample(DRAWS, seed=seed)] if model.has_posterior else rivals
        found = cls([], [], [], [], [], np.ptp(model.profile.u_range, axis=0)[:nu])
        if not isinstance(logged, BuiltinController):
            logged = None if model.has_posterior else fallback
        for point in points[:1] if model.operator.linear else points:
            y, each, rows = model.plant.output(point.x), linear_plants(model, point, draws), int(model.profile.longest)
            responses = Responses.of([_without_cycles(plant, rows) for plant in each], nu)
            noise = _noise_spectrum(model, each[0], responses.angles) if model.has_posterior else None
            if isinstance(fallback, Cascade) and isinstance(model.operator, Process) and model.ny == 2:
                responses, noise = _in_series(responses, noise, fallback.inner_output % 2)
            possible = np.ones(len(each), bool)
            radius = _hidden_error(model, responses, noise)
            if logged is not None and (before := LinearLoop(responses, logged.at(y), found.u_scale)).margin[0] > 0:
                radius = radius / np.maximum(before.loss(radius) / RINGING, 1)[:, None, None]
                # The log itself refutes a plant that its controller would not have held.
                possible = before.margin > 0
            found.levels.append(y)
            found.linear_plants.append(list(compress(each, possible)))
            found.plants.append(responses.take(possible))
            found.structures.append(int(possible[: 1 + len(rivals)].sum()))
            found.radii.append(radius)
        return found

    def loops(self, controller: BuiltinController) -> list[LinearLoop]:
        """Return the controller's linear loop around all the plants, at each operating point."""
        pairs = zip(self.plants, self.levels, strict=True)
        return [LinearLoop(plants, controller.at(y), self.u_scale) for plants, y in pairs]

    def nominal_loop(self, controller: BuiltinController) -> LinearLoop:
        """Return the controller's linear loop around the model alone, at the middle operating point."""
        return LinearLoop(self.plants[0].take(slice(1)), controller.at(self.levels[0]), self.u_scale)

    def margin(self, loops: list[LinearLoop]) -> Margin:
        """Return the margins of these `loops` at the worst of their operating points."""
        own, posterior = min(loop.margin[0] for loop in loops), np.inf
        for loop, structures in zip(loops, self.structures, strict=True):
            ranked = np.sort(loop.margin)
            spared = int(SPARED * len(ranked))
            posterior = min(posterior, *loop.margin[:structures], ranked[spared], ranked[min(spared, 1)] / KEPT)
        hidden = min(left.min() for left in self._left(loops)) / KEPT
        return Margin(float(own), float(posterior), float(hidden if own > 0 else own))

    def weakest(self, loops: list[LinearLoop]) -> float:
        """Return the angle at which the uncertainty leaves the least margin."""
        margin = self.margin(loops)
        left = self._left(loops) if margin.hidden < margin.posterior else [loop.distance.min(axis=0) for loop in loops]
        return float(
            min((each.min(), plants.angles[each.argmin()]) for each, plants in zip(left, self.plants, strict=True))[1]
        )

    def _left(self, loops: list[LinearLoop]) -> list[np.ndarray]:
        """Return, at each operating point, the (angles,) margin that the worst hidden error leaves the model's loop."""
        return [loop.distance[0] * (1 - loop.loss(radius)) for loop, radius in zip(loops, self.radii, strict=True)]


def linear_plants(model: Model, point: Point, draws: list[Model]) -> list[LinearPlant]:
    """Return the model and then each of its draws, linearised at a rest point of the driven inputs."""
    plant, u = UndelayedPlant.of(model), np.append(point.u, model.profile.u_mean[len(point.u) :])
    own, y = plant.linearized(point.x[: len(plant.state_scale)], u), model.plant.output(point.x)
    return [own, *(linear_plant(draw, y, own) for draw in draws)]


def _in_series(responses: Responses, noise: Any, inner: int) -> tuple[Responses, np.ndarray]:
    """Return a cascade's responses and (angles, 2) noise spectrum, given that the outer process follows the inner one.

    A `Process` draws each output on its own, but fits the outer one given the inner one. So each draw's error in the
    inner process is passed on to the outer output, which leaves their ratio as it was. And the inner load, which the
    inner output measures, is no noise to the outer fit: that leaves the outer sensor's, the floor of its spectrum.
    """
    gains, noise, outer = responses.gains.copy(), noise.copy(), 1 - inner
    gains[:, :, outer] *= gains[:, :, inner] / gains[0, :, inner]
    noise[:, outer] = noise[:, outer].min()
    return responses._replace(gains=gains), noise


def _without_cycles(plant: LinearPlant, rows: int) -> LinearPlant:
    """Return the plant without undamped modes that u hardly moves. They hold a periodic load, which no gains damp.

    Such a mode changes the response by less than half, one cycle in the record away from its own frequency.
    """
    poles, right = np.linalg.eig(plant.a)
    spacing = 2 * np.pi / rows
    undamped = (abs(np.angle(poles)) > 2 * spacing) & (abs(1 - abs(poles)) < 0.03 * abs(np.angle(poles)))
    if not undamped.any():
        return plant
    left = np.linalg.pinv(right)
    projection = (right[:, undamped] @ left[undamped]).real
    rest = plant._replace(a=plant.a - projection @ plant.a, b=plant.b - projection @ plant.b)
    residues = np.linalg.norm(plant.c @ right[:, undamped], axis=0) * np.linalg.norm(left[undamped] @ plant.b, axis=1)
    others = np.linalg.norm(rest.response(abs(np.angle(poles[undamped]))), axis=(1, 2))
    return rest if np.all(residues / spacing < 0.5 * others) else plant


def _hidden_error(model: Model, responses: Responses, noise: np.ndarray | None) -> np.ndarray:
    """Return the (angles, ny, nu) largest error that a fit under this noise would not notice."""
    angles, size, excitation = responses.angles, abs(responses.gains[0]), model.profile.excitation
    if noise is None or not excitation.ndim:
        return RESONANCE * size
    centres = np.log(OCTAVES[1:] / 2**0.5)
    moves = np.transpose([np.interp(np.log(angles), centres, band) for band in excitation.T[: size.shape[2]]])
    energy = moves / (2 * np.sin(angles / 2)[:, None]) ** 2 * angles[:, None] / (5 * np.pi)
    error = np.sqrt(NOTICED * noise[..., None] / (energy[:, None] + 1e-300))
    # Below the angle that is best known, the plant is smooth, and the posterior says all.
    share = np.minimum(error / (size + 1e-300), 1e100)
    return size * np.minimum(share, RESONANCE) * (np.arange(len(angles))[:, None, None] > share.argmin(axis=0))


def _noise_spectrum(model: Model, plant: LinearPlant, angles: np.ndarray) -> np.ndarray:
    """Return the (angles, ny) spectrum of what moves y besides u.

    A noise model with a filter gain gives y = e + c (z - a)^-1 a gain e. One without it has white noise on the sensors
    and on each state of the plant and its loads.
    """
    noise, profile = model.weights.noise_model, model.profile
    if noise is None:
        return np.tile(profile.sensor_variance, (len(angles), 1))
    core: Any = split_delay(model.weights.loaded_system)[0]
    taps, ranges = plant.wiring @ plant.u, plant.wiring @ np.ptp(profile.u_range, axis=0)
    x = np.pad(plant.x, (0, noise.channels.loads))
    a, _, c = linear_part(core, x, taps, np.append(model.estimator.state_scale, ranges))
    if noise.gain.any():
        shaping = LinearPlant(a, a @ noise.gain, c, np.zeros(model.ny), x, plant.u).response(angles) + np.eye(model.ny)
        return abs(shaping) ** 2 @ model.weights.learned["noise"][: model.ny]
    shaping = LinearPlant(a, np.eye(len(a)), c, np.zeros(len(a)), x, plant.u).response(angles)
    return abs(shaping) ** 2 @ profile.process_variance[: len(a)] + profile.sensor_variance
