"""The operator for large plants whose state is measured: a deep network, with a context for each plant."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from closedloop_envs.arrays import Array, join, namespace
from closedloop_envs.checks import check_fields, count, outputs, positive
from metaici._util.differences import variation
from metaici.data.checks import stack
from metaici.data.episode import Episode
from metaici.data.wrapping import unwrap
from metaici.operators.angles import find_circles, find_turns, find_wraps, jumps
from metaici.operators.contract import Arrays, Operator
from metaici.operators.stops import contact, find_stops, position
from metaici.systems.certificate import Claim

# The layers see (y, u) up to this share of the data's range beyond it, and are flat from there on.
MARGIN = 0.25
# It is trusted up to this share beyond it.
TRUSTED = 0.05


@dataclass(frozen=True)
class Network(Operator):
    """An operator for large nonlinear plants such as robots: a neural network that predicts the next output.

    y+ = y + H (a, h_depth),  h_i = silu(W_i (a, h_(i-1))),  a = (y, u, c, z, 1), in scaled units.

    The state is y, so y must hold the rates too. z is the plant's context, and c says how this step runs into the
    hard stops that the data show. The last layer is gated: a second linear map multiplies it, since forces and
    rotations are products. A setting left at None is chosen from the data.

    width, depth: of the layers.
    context: the length of z.
    circles: groups of outputs whose squares sum to 1, such as [(0, 1)] for a cosine and its sine, or a quaternion.
        Each step ends on that circle.
    angles: {output: period}, of outputs that wrap or turn without bound. The layers see only their cosine and sine.
        One that wraps in the data wraps in the model.
    """

    width: int | None = None
    depth: int = 3
    context: int | None = None
    circles: Any = None
    angles: Any = None

    learners: ClassVar[tuple[str, ...]] = ("Minibatch",)
    traced: ClassVar[bool] = False  # Its matrices are too large for straight-line code.

    def __post_init__(self) -> None:
        check_fields(self, count, "depth")
        for name, least in (("width", 1), ("context", 0)):
            if getattr(self, name) is not None:
                check_fields(self, count, name, least=least)
        try:
            if self.circles is not None:
                groups = tuple(tuple(count("circles", i, least=0) for i in group) for group in self.circles)
                object.__setattr__(self, "circles", groups)
            if self.angles is not None:
                pairs = self.angles.items() if isinstance(self.angles, Mapping) else self.angles
                periods = sorted((count("angles", i, least=0), positive("A period", period)) for i, period in pairs)
                object.__setattr__(self, "angles", tuple(periods))
        except TypeError as error:
            raise ValueError(
                "circles must list groups of outputs, such as [(0, 1)], and angles must map outputs to periods, such "
                f"as {{2: 360}}; got {self.circles!r} and {self.angles!r}."
            ) from error

    def chosen(self, tasks: list[list[Episode]]) -> "Network":
        """Return this operator with every setting that was left at None chosen for these data."""
        episodes = [episode for task in tasks for episode in task]
        circles = find_circles(episodes) if self.circles is None else self.circles
        angles = find_turns(episodes) | find_wraps(episodes) if self.angles is None else dict(self.angles)
        if listed := [*(i for group in circles for i in group), *angles]:
            outputs("circles and angles", listed, episodes[0].ny)
        y = stack(episodes, "y_filled")
        for group in circles:
            if len(group) < 2 or abs((size := np.median(np.linalg.norm(y[:, group], axis=1))) - 1) > 0.1:
                found = "it is one output" if len(group) < 2 else f"their norm is {size:.3g}"
                raise ValueError(f"The squares of the outputs {group} must sum to 1 to be a circle, but {found}.")
        context = min(len(tasks) - 1, 4 + len(tasks) // 16, 8) if self.context is None else self.context
        width = self.width or (64 if y.shape[1] <= 4 else 96 if y.shape[1] <= 24 else 128)
        return replace(self, width=width, context=context, circles=circles, angles=angles)

    def setup(self, tasks: list[list[Episode]], seed: int) -> tuple[Arrays, Arrays]:
        """Return the first weights and the constants. The layers are random and H = 0, so the plant stands still."""
        own, episodes = self.chosen(tasks), [episode for task in tasks for episode in task]
        y, u, rng = stack(episodes, "y_filled"), stack(episodes, "u"), np.random.default_rng(seed)
        ny, width, size = y.shape[1], own.width or 0, own.context or 0
        same_circle, period, wraps = np.zeros((ny, ny)), np.zeros(ny), np.zeros(ny)
        for group in own.circles:
            same_circle[np.ix_(group, group)] = 1
        for i, value in own.angles:
            period[i], wraps[i] = value, jumps(episodes, i, value)
        low, high = (np.append(f(y, axis=0), f(u, axis=0)) for f in (np.min, np.max))
        change = np.concatenate([np.diff(continuous(e.y_filled, wraps * period), axis=0) for e in episodes])
        stops = find_stops(episodes, own.circles)
        constants = {
            "offset": np.append(y.mean(axis=0), u.mean(axis=0)),
            # A force that is zero but for rare contacts has next to no standard deviation.
            "scale": np.maximum(np.append(variation(y), variation(u)), (high - low) / 20),
            "reach": reach(low, high),
            "step_scale": np.sqrt(np.mean(change**2, axis=0)),  # 0 holds an output that never moved.
            "same_circle": same_circle,
            "period": period,
            "wrap": wraps * period,
            "wrap_from": np.where(low[:ny] < -period / 4, -period / 2, 0.0),
            "stops": stops[:, period[stops[0].astype(int)] == 0],
        }
        params = {"context": np.zeros(size)}
        inputs = len(low) + 2 * len(own.angles) + 3 * constants["stops"].shape[1] + size + 1
        for i in range(self.depth):
            shape = width * (1 + (i == self.depth - 1)), inputs + width * (i > 0)
            params[f"layer{i}"] = rng.normal(0, 0.7 * shape[1] ** -0.5, shape)
        return params | {"head": np.zeros((ny, inputs + width))}, constants

    def build(self, params: Arrays, constants: Arrays) -> "NetworkPlant":
        """Return the plant, which runs on NumPy arrays as well as on tensors."""
        return NetworkPlant(params, constants)

    def compile(self, params: Arrays, constants: Arrays) -> "NetworkPlant":
        return self.build(params, constants)

    def certificate(self, params: Arrays, constants: Arrays) -> list[Claim]:
        """Return the claim that no bound is proved, since nothing in a network's form keeps it stable."""
        statement = "Nothing in the network's form keeps it stable, so in open loop y may drift without bound."
        return [Claim("bounded", "not proved", statement)]


def reach(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return the (2, channels) limits at which the layers' inputs are clipped, for data between `low` and `high`."""
    return np.stack([low - MARGIN * (high - low), high + MARGIN * (high - low)])


def trusted_range(constants: Arrays) -> np.ndarray:
    """Return the (2, ny) range of a network's data and its sources'. Angles and constant outputs have no limits."""
    edges = constants["reach"][:, : len(constants["period"])]
    inward = np.outer([1, -1], np.ptp(edges, axis=0)) * (MARGIN - TRUSTED) / (1 + 2 * MARGIN)
    free = (constants["period"] > 0) | constants["same_circle"].any(axis=0) | (constants["step_scale"] == 0)
    return np.where(free, [[-np.inf], [np.inf]], edges + inward)


def continuous(y: np.ndarray, wrap: np.ndarray) -> np.ndarray:
    """Return the (time, ny) outputs unwrapped. `wrap` is the period of each output that wraps, and else 0."""
    return unwrap(y, np.where(wrap > 0, wrap, np.inf), np.zeros(len(y) - 1, bool)) if wrap.any() else y


@dataclass(frozen=True, eq=False)
class NetworkPlant:
    """The state is y, with angles counted on past their wrap. `context` and `head` may have a row for each run."""

    params: Arrays
    constants: Arrays

    def __post_init__(self) -> None:
        # An exporter cannot follow a choice made on a tensor.
        self._angles, self._has_circles, self._wraps, self._stopped  # noqa: B018

    def init(self, y0: Array) -> Array:
        return y0

    def output(self, x: Array) -> Array:
        if not self._wraps:
            return x
        wrap = self.constants["wrap"]
        return x - wrap * namespace(x).floor((x - self.constants["wrap_from"]) / (wrap + (wrap == 0)))

    def step(self, x: Array, v: Array) -> Array:
        x, head = self.on_circles(x), self.params["head"]
        features = self.features(x, v)
        change = features @ head.T if head.ndim == 2 else (head @ features[..., None])[..., 0]
        return self.on_circles(x + self.constants["step_scale"] * change)

    def features(self, x: Array, v: Array) -> Array:
        """Return the features (a, h_depth), on which the step depends linearly. x must lie on its circles."""
        c, xp, layers = self.constants, namespace(x), len(self.params) - 2
        within = join(x, v).clip(c["reach"][0], c["reach"][1])
        a = (within - c["offset"]) * self._gain
        one, extra = 1 + 0 * a[..., :1], []
        if self._angles:
            phase = 2 * np.pi * x[..., self._angles] / c["period"][self._angles]
            extra += [xp.cos(phase), xp.sin(phase)]
        if self._stopped:
            (*pairs, rates), (period, low, high) = self._stopped, c["stops"][3:]
            places = join(*(position(within, *pair) for pair in zip(*pairs, strict=True)))
            unit = period * (spread := c["scale"][rates])
            extra += contact(places / unit, within[..., rates] / spread, low / unit, high / unit)
        h = a = join(a, *extra, one * self.params["context"], one)
        for i in range(layers - 1):
            h = join(a, _silu(h @ self.params[f"layer{i}"].T))
        both = h @ self.params[f"layer{layers - 1}"].T
        half = both.shape[-1] // 2
        return join(a, _silu(both[..., :half]) * both[..., half:])

    def on_circles(self, x: Array) -> Array:
        """Return x with each group of outputs in `circles` scaled to a norm of 1."""
        return x / ((x * x) @ self.constants["same_circle"] + self._off_circle) ** 0.5 if self._has_circles else x

    @cached_property
    def _gain(self) -> Array:
        """The factor on each channel of (y, u): 1 / its scale, or 0 for an angle."""
        period, scale = self.constants["period"], self.constants["scale"]
        return join(period == 0, scale[len(period) :] > 0) / scale

    @cached_property
    def _off_circle(self) -> Array:
        return 1 - self.constants["same_circle"].diagonal() + 1e-30

    @cached_property
    def _angles(self) -> list[int]:
        return np.flatnonzero(self.constants["period"].tolist()).tolist()

    @cached_property
    def _stopped(self) -> list[list[int]]:
        """The outputs that have stops, their sines and their rates; or nothing, as in files of format version 3."""
        pairs = self.constants["stops"][:3].tolist() if "stops" in self.constants else []
        return [[int(i) for i in row] for row in pairs if row]

    @cached_property
    def _has_circles(self) -> bool:
        return bool(self.constants["same_circle"].any())

    @cached_property
    def _wraps(self) -> bool:
        return bool(self.constants["wrap"].any())


def _silu(x: Array) -> Array:
    if isinstance(x, np.ndarray):
        return x / (1 + np.exp(np.minimum(-x, 80.0)))
    import torch

    return torch.nn.functional.silu(x)
