"""A learned reduced model."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from closedloop_envs.checks import count, positive
from metaici._util import archive
from metaici.data.arrays import is_constant, numbers
from metaici.reduced.basis import POD
from metaici.reduced.certificates import conserving_claims, local_claims
from metaici.reduced.dynamics import Dynamics
from metaici.reduced.field import Field
from metaici.reduced.frames import lyapunov_frame
from metaici.reduced.library import Library
from metaici.systems.certificate import Certificate, Claim


@dataclass(frozen=True, eq=False, repr=False)
class ReducedModel:
    """A low-order model dx/dt = c + A x + H(x, x) + B u of a large state, which is `basis.lift(x)`.

    `fit_reduced` and `metaici.load` make one.

    A model with parameters needs them in each method, as `parameters=`.

    regularisation: the ridge weights (wA, wH) of the fit; the largest, where each term has its own.
    notes: any reason for doubt.
    """

    basis: POD
    dynamics: Dynamics
    regularisation: tuple[float, float]
    readout: np.ndarray | None = None
    notes: tuple[str, ...] = ()

    @property
    def rank(self) -> int:
        """The number r of reduced coordinates."""
        return self.basis.rank

    @property
    def dt(self) -> float:
        """The time between the snapshots that the model was fitted to."""
        return self.dynamics.dt

    @property
    def stability(self) -> str:
        """The model's stability class: "none", "local", "global" or "attractor"."""
        return self.dynamics.stability

    @property
    def readout_library(self) -> Library:
        """The terms on which outputs are regressed: the model's, and a constant."""
        library = self.dynamics.library
        return replace(library, products=library.products | {"c": library.products["A"]})

    def simulate(
        self,
        x0: ArrayLike,
        steps: int | None = None,
        u: ArrayLike | None = None,
        *,
        parameters: ArrayLike | None = None,
        dt: float | None = None,
        substeps: int | None = None,
    ) -> np.ndarray:
        """Simulate from the (n,) full state x0, and return the (steps + 1, n) full states. Row 0 is x0's projection.

        u: (steps, nu), each row held over its step, or a constant. The default is zero.
        dt: the time between rows, if not the data's.
        substeps: the integrator's steps in each. By default they are short enough to be accurate on the data.
        A leading batch axis on x0 or u gives a batch. Nothing is clamped: a diverging run ends in NaN.
        """
        dynamics, x, inputs = self.dynamics, self.basis.project(x0, "x0"), self._inputs(u, steps, 1)
        if dt is not None:
            ratio = positive("dt", dt) / self.dt
            dynamics = replace(dynamics, dt=float(dt), substeps=int(np.ceil(dynamics.substeps * ratio * (1 - 1e-9))))
        if substeps is not None:
            dynamics = replace(dynamics, substeps=count("substeps", substeps))
        x, inputs = _broadcast(x[..., None, :], inputs)
        with np.errstate(all="ignore"):
            return self.basis.lift(dynamics.rollout(x[..., 0, :], inputs, self._mu(parameters)))

    def outputs(
        self, states: ArrayLike, u: ArrayLike | None = None, *, parameters: ArrayLike | None = None
    ) -> np.ndarray:
        """Return the (time, p) outputs, such as the pressure, at (time, n) states.

        If u is a row short, its last is held.
        """
        if self.readout is None:
            raise ValueError("This model has no outputs. Pass outputs= to fit_reduced.")
        x, library = np.atleast_2d(self.basis.project(states)), self.readout_library
        rows = x.shape[-2]
        inputs = self._inputs(u, rows, -1)
        inputs = inputs[..., np.minimum(np.arange(rows), inputs.shape[-2] - 1), :]
        y = library.regressors(library.terms(*_broadcast(x, inputs)), self._mu(parameters)) @ self.readout.T
        return y[..., 0, :] if np.ndim(states) == 1 else y

    def operators(self, *, parameters: ArrayLike | None = None) -> Field:
        """Return the named tuple (c, A, H, B) in reduced coordinates. H is (r, r, r), or None in a linear model."""
        return Field.of(self.dynamics.library, self.dynamics.coefficients(self._mu(parameters)))

    def coefficients(
        self, names: Sequence[str] | None = None, *, parameters: ArrayLike | None = None
    ) -> list[dict[str, float]]:
        """Return a dict of the nonzero terms of each state's equation, such as {"x1 x3": -1.0}. The constant is ""."""
        terms, rows = self.dynamics.library.names(self._names(names)), self.dynamics.coefficients(self._mu(parameters))
        return [{term: float(value) for term, value in zip(terms, row, strict=True) if value} for row in rows]

    def equations(
        self, names: Sequence[str] | None = None, *, parameters: ArrayLike | None = None, digits: int = 4
    ) -> str:
        """Return the equations as text with `digits` significant digits, one line for each of the states `names`."""
        lines, digits = [], count("digits", digits)
        for name, terms in zip(self._names(names), self.coefficients(names, parameters=parameters), strict=True):
            right = " ".join(f"{'+-'[v < 0]} {abs(v):.{digits}g} {term}".rstrip() for term, v in terms.items())
            lines.append(f"{name}' = " + ("-" * right.startswith("-") + right[2:] or "0"))
        return "\n".join(lines)

    def certificate(self, *, parameters: ArrayLike | None = None) -> Certificate:
        """Return the stability claims that the model's matrices prove about `simulate`, and those that they do not."""
        dynamics, mu = self.dynamics, self._mu(parameters)
        if dynamics.library.count("G"):
            statement = "The model is not certified: no proof covers terms that are richer than quadratic."
            return Certificate((Claim("global", "not proved", statement),))
        field, frame = dynamics.final_field(mu), dynamics.frame
        if self.stability == "none":
            growth = float(np.linalg.eigvals(field.A).real.max())
            if growth < 0:
                frame = lyapunov_frame(field.A, -growth / 2, np.ones(self.rank))
                field = field.within(frame)
            if growth >= 0 or field.decay_rate <= 0 or (field.c.any() and field.H is not None):
                statement = "The fit was not constrained, and its matrices prove nothing: a run may diverge."
                return Certificate((Claim("global", "not proved", statement, {"growth_rate_of_A": growth}),))
        if dynamics.conserves or field.H is None:
            return Certificate(tuple(conserving_claims(field, frame)))
        return Certificate(tuple(local_claims(field, frame, self.dt / dynamics.substeps)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, atomically. `metaici.load` reads it."""
        dynamics, library = self.dynamics, asdict(self.dynamics.library)
        description = {name: getattr(dynamics, name) for name in ("stability", "rate", "dt", "substeps")}
        arrays = archive.prefixed(
            basis=asdict(self.basis),
            frame=dynamics.frame._asdict(),
            library={name: library.pop(name) for name in ("offset", "scale")},
        )
        arrays |= {"theta": dynamics.theta} | ({} if self.readout is None else {"readout": self.readout})
        own = {"library": library, "regularisation": self.regularisation, "notes": self.notes}
        archive.write(path, "reduced", {"dynamics": description} | own, arrays)

    def _names(self, names: Sequence[str] | None) -> list[str]:
        if names is not None and not len(names) == len(set(names)) == self.rank:
            raise ValueError(f"names must hold {self.rank} different names, one for each reduced state; got {names!r}.")
        return [f"x{i + 1}" for i in range(self.rank)] if names is None else [str(name) for name in names]

    def _mu(self, parameters: Any) -> np.ndarray:
        size = len(self.dynamics.library.offset)
        mu = np.zeros(0) if parameters is None else np.atleast_1d(numbers("parameters", parameters))
        if mu.shape != (size,):
            raise ValueError(
                f"The model has {size} parameters; got parameters={parameters!r}. Pass one value for each."
            )
        return mu

    def _inputs(self, u: Any, steps: int | None, spare: int) -> np.ndarray:
        """Return the inputs as (..., steps, nu), from a constant or from a signal with `steps` or
        `steps + spare` rows.
        """
        nu, steps = self.dynamics.library.inputs, None if steps is None else count("steps", steps, least=0)
        if u is not None and not nu:
            raise ValueError("The model has no inputs. Leave u out, or pass inputs= to fit_reduced.")
        array = numbers("u", 0.0 if u is None else u)
        if is_constant(array, nu) and (steps is not None or array.shape != (1,)):
            if steps is None:
                raise ValueError("Give the run a length, by steps or by the rows of u.")
            return np.full((steps, nu), array)
        array = array[:, None] if array.ndim == 1 else array
        if array.shape[-1] != nu or (steps is not None and array.shape[-2] - steps not in (0, spare)):
            raise ValueError(f"u must have shape ({'steps' if steps is None else steps}, {nu}); got {np.shape(u)}.")
        return array[..., :steps, :]

    def __repr__(self) -> str:
        library = self.dynamics.library
        head = (
            f"ReducedModel(rank {self.rank} of {len(self.basis.modes)} states, {library.inputs} inputs, "
            f'{len(library.offset)} parameters, dt={self.dt:g}, stability="{self.stability}")'
        )
        short = np.count_nonzero(self.dynamics.theta) <= 40 and not len(library.offset)
        return "\n".join([head, *([self.equations()] if short else []), *self.notes])


def _broadcast(x: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Broadcast two (..., time, channel) arrays to the same leading axes."""
    try:
        batch = np.broadcast_shapes(x.shape[:-2], u.shape[:-2])
    except ValueError as error:
        raise ValueError(
            f"Batches must be of one size; got {x.shape[:-2]} states and {u.shape[:-2]} inputs."
        ) from error
    return np.broadcast_to(x, (*batch, *x.shape[-2:])), np.broadcast_to(u, (*batch, *u.shape[-2:]))
