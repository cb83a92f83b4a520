"""The operator `Process`, and its plant."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from closedloop_envs.arrays import Array, join, like, namespace
from closedloop_envs.checks import choice
from closedloop_envs.delay import Delayed
from closedloop_envs.system import System
from metaici.data.checks import stack
from metaici.data.episode import Episode
from metaici.operators.contract import Arrays, Operator
from metaici.operators.process.actuator import Valve, curve_terms
from metaici.operators.process.shapes import SHAPES, SHORTEST_LAG, next_states, output_of, peak_gain
from metaici.operators.scaling import standard_units
from metaici.systems.certificate import Claim
from metaici.systems.profile import data_range

# Newton's method takes this many steps to find the input at rest behind a static curve.
NEWTON_STEPS = 8
# The step of its differences, in scaled units.
NUDGE = 1e-5


class PathForm(NamedTuple):
    """The structure of the path from one input to one output.

    shape: a key of `shapes.SHAPES`.
    delay: the whole samples of its dead time. The parameter "late" adds the fraction.
    degree: that of the actuator's static curve, which is 1 for a straight line.
    has_valve: whether the actuator sticks or has play.
    """

    output: int
    input: int
    shape: str
    delay: int = 0
    degree: int = 1
    has_valve: bool = False

    def key(self, name: str) -> str:
        """Return the key under which one of this path's parameters is kept."""
        return f"{name}_{self.output}_{self.input}"

    def values(self, params: Arrays) -> Arrays:
        """Return the parameters of the path's shape, under their plain names."""
        return {name: params[self.key(name)] for name in SHAPES[self.shape].parameters}


@dataclass(frozen=True)
class Process(Operator):
    """A matrix of transfer functions, each with its own dead time, as process engineers write a plant:

        u -> valve -> static curve -> dead time -> lags or an integrator -> sum -> y

    The learner `BoxJenkins` chooses each path's shape and actuator from the data, beside a model of the loads.

    shape: the shape of every path, such as "lag", "two lags", "two lags and a zero" or "integrator". None chooses.
    actuator: whether a static curve and a valve that sticks or has play are sought.
    paths: the structure that was chosen. If it is given, only its numbers and its dead times are fitted. An output's
        first path is the one along which its loads act.

    Example:
        model = metaici.fit(log, operator=metaici.Process(shape="lag"))
    """

    shape: str | None = None
    actuator: bool = True
    paths: tuple[PathForm, ...] | None = None

    learners: ClassVar[tuple[str, ...]] = ("BoxJenkins",)

    def __post_init__(self) -> None:
        choice("shape", self.shape, None, *SHAPES)
        if self.paths is not None:
            object.__setattr__(self, "paths", tuple(PathForm(*path) for path in self.paths))

    def __str__(self) -> str:
        return f"Process({', '.join(repr(path.shape) for path in self.paths or ())})"

    @property
    def taps(self) -> int:
        """Each input has a dead time for each output."""
        return 1 + max((path.output for path in self.paths or ()), default=0)

    @property
    def linear(self) -> bool:
        """Whether no path has a static curve. A valve does not count, since linear analysis leaves it out."""
        return all(path.degree == 1 for path in self.paths or ())

    def setup(self, tasks: list[list[Episode]], seed: int) -> tuple[Arrays, Arrays]:
        """Return no parameters, since the learner has yet to choose the paths, and the scales of the data."""
        units, first = standard_units(tasks), tasks[0][0]
        u_range = data_range(np.vstack([stack(task, "u") for task in tasks]))
        units["v_range"] = (u_range - units["v_offset"]) / units["v_scale"]
        return {}, units | {"driven": np.array(first.nu - first.disturbances)}

    def build(self, params: Arrays, constants: Arrays) -> System:
        """Return the plant. It works on NumPy arrays too."""
        plant = ProcessPlant(self.paths or (), params, constants)
        samples = self.dead_times(plant.nu).reshape(plant.nu, -1)
        if not samples.any():
            return plant
        return Delayed(plant, tuple(map(tuple, samples.tolist())), plant.nu, plant.rest_input)

    def compile(self, params: Arrays, constants: Arrays) -> System:
        """Return the same plant as `build`."""
        return self.build(params, constants)

    def dead_times(self, nu: int) -> np.ndarray:
        """Return the dead time from the first input to each output, then those from the second, and so on."""
        samples = np.zeros((nu, self.taps), int)
        for path in self.paths or ():
            samples[path.input, path.output] = path.delay
        return samples.ravel()

    def with_dead_times(self, samples: np.ndarray) -> "Process":
        """Return the operator with other dead times: one for all the paths, or as `dead_times` lists them."""
        places = ((path, (path.input * self.taps + path.output) % len(samples)) for path in self.paths or ())
        return replace(self, paths=tuple(path._replace(delay=int(samples[place])) for path, place in places))

    def normalised(self, params: Arrays) -> tuple["Process", Arrays]:
        """Return about the same plant with the whole samples of each "late" moved into the dead time.

        A posterior's draw may have a short lag or a dead time below its least value. The other then gives way, since
        their sum is what the data determine.
        """
        paths, moved = [], dict(params)
        for path in self.paths or ():
            lags = [path.key(name) for name in ("second", "third") if name in SHAPES[path.shape].parameters]
            delay = path.delay + float(params[path.key("late")])
            for key in lags:
                moved[key] = np.maximum(params[key] + min(delay, 0.0), SHORTEST_LAG)
                delay += float(params[key] - moved[key])
            whole, part = divmod(max(delay, 0.0), 1)
            paths.append(path._replace(delay=int(whole)))
            moved[path.key("late")] = np.array(part)
        return replace(self, paths=tuple(paths)), moved

    def sliding(self, params: Arrays) -> Arrays:
        """Return the parameters with every valve following its input freely."""
        valves = [path.key("valve") for path in self.paths or () if path.has_valve]
        return params | {key: 0 * params[key] for key in valves} if any(params[key].any() for key in valves) else params

    def certificate(self, params: Arrays, constants: Arrays) -> list[Claim]:
        """Return the claim that a bounded input gives a bounded output, if every path is stable."""
        gain, bound = np.zeros((self.taps, len(constants["v_scale"]))), np.zeros(self.taps)
        for path in self.paths or ():
            if (peak := peak_gain(SHAPES[path.shape], path.values(params))) == np.inf:
                return [Claim("bounded", "not proved", "In open loop a path integrates or is unstable, so y can ramp.")]
            # The curve is 0 at the centre, and nowhere steeper than this. A stem stays within its band of u.
            reach, powers = np.abs(constants["v_range"][:, path.input]).max(), np.arange(path.degree)
            slope = np.abs(params[path.key("gain")]) @ ((powers + 1) * reach**powers)
            late, band = params[path.key("late")], params[path.key("valve")][0] if path.has_valve else 0.0
            gain[path.output, path.input] = peak * slope * (abs(late) + abs(1 - late))
            is_main = path is next(other for other in self.paths or () if other.output == path.output)
            bound[path.output] += gain[path.output, path.input] * band + is_main * peak * abs(
                params["bias"][path.output]
            )
        statement = (
            "In open loop every path is stable and its actuator is bounded by u, so from any start "
            "limsup |y - y_centre| <= bound + gain sup |u - u_centre|. The bound may be loose."
        )
        found = {"y_centre": constants["y_offset"], "u_centre": constants["v_offset"]}
        found |= {
            "bound": bound * constants["y_scale"],
            "gain": gain * np.outer(constants["y_scale"], 1 / constants["v_scale"]),
        }
        return [Claim("bounded", "proved", statement, found)]


class ProcessPlant:
    """The plant behind the dead times. Its input has a channel for each input, or for each pair as `dead_times` has.

    In scaled units, a path's drive is w = gains . curve_terms(stem), and it acts `late` of a sample later. The first
    path of an output also gets that output's `bias` and any load. The state holds, for each path, any valve's stem
    and heading, the last drive, and the shape's states. The paths of one output that integrate share their last state.
    """

    def __init__(self, paths: tuple[PathForm, ...], params: Arrays, constants: Arrays) -> None:
        self.paths, self.params, self.units = paths, params, constants
        self.ny, self.nu = len(constants["y_scale"]), len(constants["v_scale"])
        self.main = {path.output: path for path in reversed(paths)}
        self.places: dict[PathForm, list[int]] = {}
        self.order, sums = 0, dict[int, int]()
        for path in paths:
            shape = SHAPES[path.shape]
            is_shared = shape.integrates and path.output in sums
            own = list(range(self.order, self.order + 2 * path.has_valve + 1 + shape.order - is_shared))
            self.places[path], self.order = [*own, sums[path.output]] if is_shared else own, own[-1] + 1
            if shape.integrates:
                sums[path.output] = self.places[path][-1]

    def init(self, y0: Array) -> Array:
        """Return the state with the output y0 that is nearest to rest."""
        y = (y0 - self.units["y_offset"]) / self.units["y_scale"]
        z, states = self._holding_input(y), [0 * y[..., :1]] * self.order
        for path, level in self._levels(y, z).items():
            shape, stem, places = SHAPES[path.shape], z[..., path.input : path.input + 1], self.places[path]
            drive = self._drive(path, stem)
            lags = [drive + self._bias(path)] * shape.leading_lags
            for place, value in zip(places, [*[stem, 0 * stem] * path.has_valve, drive, *lags], strict=False):
                states[place] = value
            states[places[-1]] = states[places[-1]] + level
        return join(*states)

    def output(self, x: Array) -> Array:
        """Return y, in the user's units."""
        totals, counted = [0 * x[..., :1]] * self.ny, set()
        for path in self.paths:
            states = [x[..., place : place + 1] for place in self.places[path]]
            states[-1] = states[-1] * float(self.places[path][-1] not in counted)
            totals[path.output] = totals[path.output] + output_of(SHAPES[path.shape], path.values(self.params), states)
            counted.add(self.places[path][-1])
        return join(*totals) * self.units["y_scale"] + self.units["y_offset"]

    def step(self, x: Array, v: Array, loads: Array | None = None) -> Array:
        """Return the next state. `loads` has one entry for each output, in the units of a drive."""
        states, taps = [x[..., i : i + 1] for i in range(self.order)], v.shape[-1] // self.nu
        for path in self.paths:
            places, channel = self.places[path], path.input * taps + path.output % taps
            stem = (v[..., channel : channel + 1] - self.units["v_offset"][path.input]) / self.units["v_scale"][
                path.input
            ]
            own, moved = [states[place] for place in places], []
            if path.has_valve:
                valve = Valve(*(self.params[path.key("valve")][i] for i in range(3)))
                own, moved = own[2:], list(valve.move(own[0], own[1], stem))
                stem = moved[0]
            drive = self._drive(path, stem)
            acting = drive + self.params[path.key("late")] * (own[0] - drive) + self._bias(path)
            if loads is not None and path is self.main[path.output]:
                acting = acting + loads[..., path.output : path.output + 1]
            moved += [drive, *next_states(SHAPES[path.shape], path.values(self.params), own[1:], acting)]
            for place, value in zip(places, moved, strict=True):
                states[place] = value
        return join(*states)

    def rest_input(self, x: Array) -> Array:
        """Return the input that comes nearest to holding the output of this state, in the user's units."""
        y = (self.output(x) - self.units["y_offset"]) / self.units["y_scale"]
        return self._holding_input(y) * self.units["v_scale"] + self.units["v_offset"]

    def with_loads(self, decay: Array) -> System:
        """Return the plant with its disturbances as further states."""
        return _LoadedPlant(self, decay)

    def _drive(self, path: PathForm, stem: Array) -> Array:
        low, high = (self.units["v_range"][side, path.input] for side in (0, 1))
        gains = self.params[path.key("gain")]
        return sum(gains[k] * term for k, term in enumerate(curve_terms(stem, low, high, path.degree)))

    def _bias(self, path: PathForm) -> Array:
        return self.params["bias"][path.output] if path is self.main[path.output] else 0.0

    def _levels(self, y: Array, z: Array) -> dict[PathForm, Array]:
        """Return each path's share of y at rest under the input z. An output's first path makes up the remainder."""
        levels, left = {}, [y[..., i : i + 1] for i in range(self.ny)]
        for path in (path for path in self.paths if path is not self.main[path.output]):
            rate = path.values(self.params).get("rate", 0.0)
            levels[path] = self._drive(path, z[..., path.input : path.input + 1]) * rate / (rate**2 + 1e-24)
            left[path.output] = left[path.output] - levels[path]
        return levels | {self.main[i]: level for i, level in enumerate(left)}

    def _slopes(self, y: Array, z: Array) -> Array:
        """Return how fast each output would move on from y under the input z."""
        slopes = [0 * y[..., :1]] * self.ny
        for path, level in self._levels(y, z).items():
            drive = self._drive(path, z[..., path.input : path.input + 1]) + self._bias(path)
            slopes[path.output] = slopes[path.output] + drive - path.values(self.params).get("rate", 0.0) * level
        return join(*slopes)

    def _holding_input(self, y: Array) -> Array:
        """Return the scaled input that holds y, by Newton's method. Measured disturbances stay at their mean."""
        xp, driven = namespace(y), int(self.units["driven"])
        z, nudges = join(*[0 * y[..., :1]] * self.nu), like(NUDGE * np.eye(self.nu), y)
        for _ in range(1 if all(path.degree == 1 for path in self.paths) else NEWTON_STEPS):
            error = self._slopes(y, z)
            slopes = xp.stack([self._slopes(y, z + nudges[j]) - error for j in range(driven)], axis=-1) / NUDGE
            # The ridge picks the smallest move where there are more inputs than outputs.
            normal = slopes.mT @ slopes * like(1 + 1e-10 * np.eye(driven), y) + like(1e-24 * np.eye(driven), y)
            move = xp.linalg.solve(normal, slopes.mT @ error[..., None])[..., 0]
            z = join(z[..., :driven] - move, z[..., driven:])
        return z


class _LoadedPlant(NamedTuple):
    """A `ProcessPlant` whose state ends with a load for each output, and then the coloured part of each sensor's noise.

    The load acts behind the actuator. Each of these states fades by its entry of `decay`.
    """

    plant: ProcessPlant
    decay: Array

    def init(self, y0: Array) -> Array:
        return join(self.plant.init(y0), 0 * y0, 0 * y0)

    def output(self, x: Array) -> Array:
        return self.plant.output(x) + x[..., -self.plant.ny :]

    def step(self, x: Array, v: Array) -> Array:
        disturbances = x[..., self.plant.order :]
        return join(self.plant.step(x, v, disturbances), self.decay * disturbances)
