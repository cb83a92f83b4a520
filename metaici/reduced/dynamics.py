"""A fitted differential equation in reduced coordinates, at any value of its parameters."""

from dataclasses import dataclass, replace

import numpy as np

from metaici.reduced.field import Field, Frame
from metaici.reduced.library import Library
from metaici.reduced.runs import Run, batches, windows
from metaici.reduced.stepping import Rotation, RungeKutta, Splitting

# The classes whose quadratic term preserves energy.
CONSERVING = ("global", "attractor")
MOST_SUBSTEPS = 32


@dataclass(frozen=True, eq=False)
class Dynamics:
    """The model dx/dt = theta regressors(x, u, mu), projected exactly into its stability class before it is used.

    So the guarantee depends neither on a solver's convergence nor on mu lying near the data.

    rate: the least decay rate that the class allows.
    """

    library: Library
    theta: np.ndarray
    stability: str
    frame: Frame
    rate: float
    dt: float
    substeps: int = 1

    @property
    def conserves(self) -> bool:
        """Whether the quadratic term conserves energy, so that z' H(z, z) = 0 for every z."""
        return self.stability in CONSERVING

    def field(self, mu: np.ndarray) -> Field:
        """Return the vector field in x at the parameters mu, as it was fitted."""
        return Field.of(self.library, self.theta @ self.library.spread(mu))

    def final_field(self, mu: np.ndarray) -> Field:
        """Return the vector field at the parameters mu in the frame's coordinates z, projected into its
        stability class.
        """
        field = self.field(mu).within(self.frame)
        field = field.conserve_energy() if self.conserves else field
        return field if self.stability == "none" else field.impose_decay(self.rate)

    def coefficients(self, mu: np.ndarray) -> np.ndarray:
        """Return the (r, terms) coefficients in x, within the stability class. A pruned term stays exactly zero."""
        fitted = self.theta @ self.library.spread(mu)
        if self.stability == "none":
            return fitted
        final = self.final_field(mu).within(self.frame.inverse).coefficients
        return np.where((fitted != 0) | (np.abs(final) > 1e-9 * np.abs(final).max(axis=1, keepdims=True)), final, 0.0)

    def rollout(self, x0: np.ndarray, u: np.ndarray, mu: np.ndarray) -> np.ndarray:
        """Simulate from the (..., r) states x0 under the (..., T, nu) inputs, and return the (..., T + 1, r) states."""
        if self.conserves:
            field = self.final_field(mu)
            step = Splitting.of(field.linear, None if field.H is None else Rotation(field.skew), self.dt, self.substeps)
            return self.frame.inverse.coordinates(step.rollout(self.frame.coordinates(x0), u))
        coefficients, blocks = self.coefficients(mu), self.library.blocks
        rest = slice(blocks["H"].start, blocks["G"].stop)
        nonlinear = np.ascontiguousarray(coefficients[:, rest].T)
        middle = (
            RungeKutta(lambda x: self.library.terms(x, x[..., :0])[..., rest] @ nonlinear) if nonlinear.size else None
        )
        linear = np.hstack([coefficients[:, blocks[name]] for name in "ABc"])
        return Splitting.of(linear, middle, self.dt, self.substeps).rollout(x0, u)

    def with_substeps(self, runs: list[Run], tolerance: float) -> "Dynamics":
        """Return the model with enough substeps to keep a step's relative error below `tolerance` on these runs."""
        sample = batches(windows(runs, 1, 256))[:4]
        with np.errstate(all="ignore"):
            coarse, fine = (
                np.concatenate(
                    [np.diff(replace(self, substeps=n).rollout(x[:, 0], u, mu), axis=1) for x, u, mu in sample]
                )
                for n in (1, 2)
            )
            # The step has second order, so halving it removes three quarters of its error.
            error = np.nan_to_num(4 / 3 * np.linalg.norm(coarse - fine) / (np.linalg.norm(fine) + 1e-300), nan=np.inf)
            return replace(self, substeps=int(np.clip(np.ceil(np.sqrt(error / tolerance)), 1, MOST_SUBSTEPS)))
