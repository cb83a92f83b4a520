"""The Schur-Koopman operator of Fast Meta-ICI: a loop whose whole state is measured."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar, Literal

import numpy as np

from closedloop_envs.arrays import Array, like, namespace
from closedloop_envs.checks import check_fields, choice, count, finite, positive
from closedloop_envs.system import System
from metaici._util.differences import variation
from metaici.data.episode import Episode
from metaici.operators.contract import Arrays, Operator
from metaici.operators.scaling import plain_units
from metaici.systems.certificate import REBUILT_PLANT, Claim

# The first weights. Small activations keep the networks nearly linear, and a small latent state keeps the
# reconstruction loss from swamping the error of one step.
FIRST_ACTIVATION, LATENT_GAIN, RIDGE = 0.13, 0.25, 1e-5


@dataclass(frozen=True)
class SchurKoopman(Operator):
    """The loop operator of Fast Meta-ICI, for a closed loop whose whole state is measured.

        y+ = decode(A encode(y)) + g(y) r,    A = Q T Q'

    Q is orthogonal, and T block upper triangular with the blocks radius sigmoid(a_k) rotation(angle_k), so the
    spectral radius of A is within `radius` for all weights. An odd `latent` keeps the last block's first entry.

    latent, hidden, layers: the size of A, and the width and depth of the two bias-free tanh networks.
    reconstruction: the weight in the loss of mean |z - encode(decode(z))|^2, at z = A encode(y).
    input_map: "constant" for g = B, or "state" for the bounded g(y) = B + V tanh(W y).
    """

    latent: int = 32
    hidden: int = 64
    layers: int = 3
    radius: float = 0.99
    reconstruction: float = 1.0
    input_map: Literal["constant", "state"] = "constant"

    kind: ClassVar[Literal["plant", "loop"]] = "loop"
    learners: ClassVar[tuple[str, ...]] = ("HybridMAML", "MAML")

    def __post_init__(self) -> None:
        check_fields(self, count, "latent", "hidden")
        check_fields(self, count, "layers", least=2)
        check_fields(self, positive, "radius")
        if self.radius >= 1:
            raise ValueError(f"radius must lie in (0, 1); got {self.radius}.")
        if (weight := finite("reconstruction", self.reconstruction)).ndim or weight < 0:
            raise ValueError(f"reconstruction must be a number, zero or more; got {self.reconstruction!r}.")
        object.__setattr__(self, "reconstruction", float(weight))
        choice("input_map", self.input_map, "constant", "state")

    def setup(self, tasks: list[list[Episode]], seed: int) -> tuple[Arrays, Arrays]:
        """Return the initial weights and the signal scales. The weights start at a nearly linear least-squares fit.

        A is near I, the encoder is an isometry and the decoder its transpose. The last layer and B come from ridge
        regression.

        From random weights, thousands of updates go to learning that y+ is near y.
        """
        rng, ny, nu = np.random.default_rng(seed), tasks[0][0].ny, tasks[0][0].nu
        if min(self.latent, self.hidden) < ny:
            raise ValueError(f"latent and hidden must be at least the number of outputs, {ny}; got {self}.")
        blocks, square = -(-self.latent // 2), (self.latent, self.latent)
        params = {"moduli": np.full(blocks, 4.0), "angles": rng.normal(0, 0.05, blocks), "B": np.zeros((ny, nu))}
        params |= {"upper": np.zeros(square), "skew": np.zeros(square)}
        widths, last = [ny, *[self.hidden] * (self.layers - 1), self.latent], self.layers - 1
        bases = [np.eye(ny), *(np.linalg.qr(rng.normal(size=(width, width)))[0] for width in widths[1:])]
        for i, (before, after) in enumerate(pairwise(bases)):
            rank, gain = min(len(before), len(after)), LATENT_GAIN if i == last else 1.0
            layer = after[:, :rank] @ before[:, :rank].T
            params |= {f"encoder{i}": layer * gain, f"decoder{last - i}": layer.T / gain}
        if self.input_map == "state":
            params |= {"W": rng.normal(0, ny**-0.5, (self.hidden, ny)), "V": np.zeros((ny * nu, self.hidden))}

        units, episodes = plain_units(tasks, "r"), [episode for task in tasks for episode in task]
        rows = np.vstack([np.hstack([e.y[:-1], e.y[1:], e.r[: e.steps]]) for e in episodes])
        x, following = ((rows[:, k : k + ny] - units["y_offset"]) / units["y_scale"] for k in (0, ny))
        params["encoder0"] *= FIRST_ACTIVATION * np.sqrt(self.hidden / ny) / variation(x)
        network, r = self.build(params, units), (rows[:, -nu:] - units["v_offset"]) / units["v_scale"]
        features = np.hstack([np.tanh(network.apply(network.decoder[:-1], network.apply(network.advance, x))), r])
        moments = features.T @ features + RIDGE * len(x) * np.eye(self.hidden + nu)
        params[f"decoder{last}"], params["B"] = np.hsplit(np.linalg.solve(moments, features.T @ following).T, [-nu])
        return params, units

    def build(self, params: Arrays, constants: Arrays) -> "_KoopmanLoop":
        """Return the loop as a `System`, on tensors or NumPy arrays. The parameters may have a leading batch axis."""
        encoder, decoder = ([params[f"{name}{i}"] for i in range(self.layers)] for name in ("encoder", "decoder"))
        q, t = self.schur(params)
        # A is folded into the encoder's last layer, once for the whole rollout.
        advance = [*encoder[:-1], q @ t @ q.mT @ encoder[-1]]
        varying = [params["W"], params["V"]] if self.input_map == "state" else []
        return _KoopmanLoop(encoder, advance, decoder, params["B"], varying, constants)

    def compile(self, params: Arrays, constants: Arrays) -> System:
        """Return the same system as `build`, since its matrix products gain nothing from compiling."""
        return self.build(params, constants)

    def schur(self, params: Arrays) -> tuple[Array, Array]:
        """Return the factors of A = Q T Q': the orthogonal Q, by a Cayley transform, and the block triangular T."""
        skew, xp = params["skew"] - params["skew"].mT, namespace(params["skew"])
        block = np.arange(self.latent) // 2
        same, above = block[:, None] == block, block[:, None] < block
        turn = same * (np.eye(self.latent, k=-1) - np.eye(self.latent, k=1))
        eye, turn, above = (like(mask, skew) for mask in (np.eye(self.latent), turn, 1.0 * above))
        moduli = self.radius * (1 + xp.tanh(params["moduli"] / 2)) / 2
        cos, sin = ((moduli * f(params["angles"]))[..., block, None] for f in (xp.cos, xp.sin))
        return 2 * xp.linalg.inv(eye + skew) - eye, cos * eye + sin * turn + params["upper"] * above

    def penalty(self, params: Arrays, constants: Arrays, y: Array) -> Array:
        """Return the weighted reconstruction loss, mean |z - encode(decode(z))|^2 at z = A encode(y)."""
        network = self.build(params, constants)
        return self.reconstruction * network.transition(network.init(y), None, True)[1].mean()

    def rollout(self, params: Arrays, constants: Arrays, y0: Array, r: Array, penalised: bool) -> tuple[Array, Array]:
        """Simulate a batch of tasks in scaled units for training, and return the outputs and each task's penalty."""
        from metaici.operators.autograd import tanh

        network = replace(self.build(params, constants), tanh=tanh)
        states, penalty = [y0], 0.0
        for k in range(r.shape[2]):
            x, miss = network.transition(states[k], r[:, :, k], penalised and k == 0)
            states.append(x)
            penalty = penalty if miss is None else self.reconstruction * miss.mean(dim=-1)
        return namespace(y0).stack(states, axis=2), penalty

    def certificate(self, params: Arrays, constants: Arrays) -> list[Claim]:
        """Return the proved stability of A, and the unproved condition under which the whole loop would contract."""
        network, (_, t) = self.build(params, constants), self.schur(params)
        # Computed eigenvalues of Q T Q' are unreliable at large weights; those of T's blocks are plain to see.
        radius = max(np.linalg.norm(t[k : k + 2, k]) for k in range(0, self.latent, 2))
        slope = np.linalg.multi_dot([*network.advance, *network.decoder][::-1])
        latent = "The latent matrix A is stable, by construction. That alone does not make the learned loop stable."
        condition = (
            "The learned loop r -> y has a finite gain if z -> encode(decode(A z)) shrinks every z in some norm. "
            "The reconstruction loss encourages that and does not prove it. It cannot hold unless "
            "`radius_at_rest`, the spectral radius of that map's Jacobian at zero, is below 1."
        )
        return [
            Claim("latent", "proved", latent, {"spectral_radius": radius, "bound": self.radius}),
            Claim("contraction", "not proved", condition, {"radius_at_rest": np.abs(np.linalg.eigvals(slope)).max()}),
            REBUILT_PLANT,
        ]


@dataclass(frozen=True)
class _KoopmanLoop:
    """The Schur-Koopman loop at fixed weights. Its state is the scaled y, and each network is a list of matrices."""

    encoder: list[Array]
    advance: list[Array]
    decoder: list[Array]
    b: Array
    varying: list[Array]
    units: Arrays
    tanh: Callable[[Array], Array] | None = None

    def init(self, y0: Array) -> Array:
        return (y0 - self.units["y_offset"]) / self.units["y_scale"]

    def output(self, x: Array) -> Array:
        return self.units["y_offset"] + self.units["y_scale"] * x

    def step(self, x: Array, v: Array) -> Array:
        return self.transition(x, (v - self.units["v_offset"]) / self.units["v_scale"], False)[0]

    def transition(self, x: Array, r: Array | None, checked: bool) -> tuple[Array, Array]:
        """Return the next state under the scaled input r, and if `checked` the squared reconstruction errors."""
        z = self.apply(self.advance, x)
        free = self.apply(self.decoder, z)
        miss = ((z - self.apply(self.encoder, free)) ** 2).sum(-1) if checked else None
        if r is None:
            return free, miss
        forced = r @ self.b.mT
        if self.varying:
            gain = self.apply(self.varying, x).reshape(*x.shape, r.shape[-1])
            forced = forced + (gain * r[..., None, :]).sum(-1)
        return free + forced, miss

    def apply(self, layers: list[Array], x: Array) -> Array:
        """Apply a network, given as its list of matrices with tanh between them, to x."""
        tanh = self.tanh or namespace(x).tanh
        for layer in layers[:-1]:
            x = tanh(x @ layer.mT)
        return x @ layers[-1].mT
