"""The parts of a certificate that are not convex: its Lyapunov matrix Q and its centre m."""

from collections.abc import Callable

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.special

from metaici.reduced.certificates import tight_radius
from metaici.reduced.constraints import Solution
from metaici.reduced.field import Field, Frame


def lyapunov_frame(a: np.ndarray, rate: float, units: np.ndarray, condition: float = 1e12) -> Frame:
    """Return a Lyapunov matrix Q in which A decays at `rate`, after moving slower eigenvalues to a real
    part -2 rate.

    With A so moved, (A + rate I)' Q + Q (A + rate I) = -diag(units)^-2. Then Q's smallest eigenvalues, in
    `units`, are raised until its condition number is at most `condition`.
    """
    triangle, vectors = scipy.linalg.schur(a * units / units[:, None])
    # In the real Schur form, the diagonal holds the eigenvalues' real parts.
    np.fill_diagonal(triangle, np.minimum(np.diag(triangle), -2 * rate) + rate)
    values, inner = np.linalg.eigh(scipy.linalg.solve_continuous_lyapunov(triangle.T, -np.eye(len(a))))
    outer = vectors @ inner / units[:, None]
    return Frame.of(outer * np.maximum(values, values[-1] / condition) @ outer.T)


def learned_frame(solve: Callable[[Frame], Solution], start: Frame, residual: float, diagonal: bool) -> Frame:
    """Return the Lyapunov matrix Q that makes the constrained fit cheapest, by L-BFGS on M in Q = K' M' M K.

    K' K is the matrix of `start`.

    A singular Q would lift constraints for nothing, so the spread of M's singular values has a small price.
    """
    r, price = len(start.root), 1e-3
    free = np.eye(r, dtype=bool) if diagonal else np.tri(r, dtype=bool).T

    def factor(values: np.ndarray) -> np.ndarray:
        m = np.zeros((r, r))
        m[free] = values
        np.fill_diagonal(m, np.exp(np.diag(m)))
        return m

    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        m = factor(values)
        _, cost, gradient = solve(start._replace(root=m @ start.root))
        spread = r * np.log(np.sum(m**2) / r) - 2 * np.log(np.diag(m)).sum()
        slope = 2 * m @ start.root @ gradient @ start.root.T / (residual + cost) + price * 2 * r * m / np.sum(m**2)
        np.fill_diagonal(slope, np.diag(slope) * np.diag(m) - 2 * price)
        return np.log1p(cost / residual) + price * spread, slope[free]

    size = int(free.sum())
    options = {"maxfun": 100 if r <= 10 else 25, "ftol": 1e-6}
    found = scipy.optimize.minimize(objective, np.zeros(size), jac=True, bounds=[(-8, 8)] * size, options=options)
    return Frame.of(start._replace(root=factor(found.x) @ start.root).metric)


def most_damped_centre(field: Field, z: np.ndarray) -> np.ndarray:
    """Return the centre m that minimises the top eigenvalue of sym(A + 2 H(m, .)), for data z. The
    problem is convex.

    The maximum is smoothed, ever less, and a weak pull to the data settles the directions that do not matter.
    """
    mean, size = z.mean(axis=0), np.linalg.norm(z.std(axis=0)) + 1e-300
    if (tensor := field.H) is None:
        return mean

    def objective(shift: np.ndarray, softness: float) -> tuple[float, np.ndarray]:
        a = field.about(mean + size * shift).A
        values, vectors = np.linalg.eigh((a + a.T) / (2 * softness))
        slope = 2 * size * np.tensordot(vectors * scipy.special.softmax(values) @ vectors.T, tensor, 2) / softness
        return scipy.special.logsumexp(values) + 1e-3 * shift @ shift, slope + 2e-3 * shift

    shift, speed = np.zeros(len(mean)), np.linalg.norm(field.about(mean).A, 2) + 1e-300
    for softness in speed * np.array([1e-1, 1e-2, 1e-3]):
        shift = scipy.optimize.minimize(objective, shift, (softness,), "L-BFGS-B", True, options={"maxiter": 40}).x
    return mean + size * shift


def tightest_centre(field: Field, centre: np.ndarray, rate: float) -> np.ndarray:
    """Return the centre near `centre` that minimises the product of the two trapping radii, at a decay above `rate`.

    The radius |c| / lambda alone would be bought with a tight ball twice as large, on the Lorenz system.
    """
    if (tensor := field.H) is None:
        return -np.linalg.solve(field.A, field.c)
    size = np.linalg.norm(centre) + np.linalg.norm(field.about(centre).c) / np.linalg.norm(field.A, 2) + 1e-300

    def objective(shift: np.ndarray) -> tuple[float, np.ndarray]:
        moved = field.about(centre + size * shift)
        d, loss = moved.c, -(moved.A + moved.A.T) / 2
        values, vectors = np.linalg.eigh(loss)
        if values[0] < rate:
            return 1e3, np.zeros(len(d))
        (tight, s), tiny = tight_radius(moved), 1e-9 * size
        v = np.linalg.solve(s * loss - np.eye(len(d)), d)
        loose_square, tight_square = d @ d + (tiny * values[0]) ** 2, tight**2 + tiny**2
        # The gradients in d and in R. As m moves, d changes by A dm and R by -2 sym(H dm).
        by_d = d / loose_square + s**2 / 4 * v / tight_square
        by_loss = -np.outer(vectors[:, 0], vectors[:, 0]) / values[0] - s**3 / 8 * np.outer(v, v) / tight_square
        slope = by_d @ moved.A - 2 * np.tensordot(by_loss, tensor, 2)
        return np.log(loose_square * tight_square) / 2 - np.log(values[0]), size * slope

    # The line search can fail at a kink or at the edge of the feasible set, so it starts again with shorter steps.
    shift = np.zeros(len(centre))
    for stride in (1e-1, 1e-2, 1e-3, 1e-2):
        options = {"maxiter": 20, "hess_inv0": stride * np.eye(len(shift))}
        shift = scipy.optimize.minimize(objective, shift, jac=True, method="BFGS", options=options).x
    return centre + size * shift
