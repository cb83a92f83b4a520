"""Stability claims that a reduced model's final matrices prove about its discrete step.

In a frame's coordinates z, let lambda be the least eigenvalue of -(A + A') / 2 and b the held forcing. Each
linear half step then takes |z| no higher than the flow of rho' = -lambda rho + |b| does. The middle step
keeps |z| if it is a `Rotation`. If it is `RungeKutta` on H, it stays below the flow of rho' = |H| rho^2.
"""

import numpy as np
import scipy.optimize

from metaici.reduced.field import Field, Frame
from metaici.systems.certificate import Claim

NORM = "Here |x| is sqrt(x' lyapunov x) in the reduced coordinates."


def conserving_claims(field: Field, frame: Frame) -> list[Claim]:
    """Return the stability claims of a linear or energy-preserving vector field. They hold for every step size."""
    rate, lyapunov = field.decay_rate, {"lyapunov": frame.metric}
    rounding = 1e-12 * np.abs(field.A).max()
    if rate <= rounding:
        claims = [Claim("global", "not proved", "Some states lose no energy, so nothing is proved to decay.")]
        if rate >= -rounding and not field.c.any() and not field.B.any():
            statement = f"From any start and for any step size, |x| never rises. {NORM}"
            claims.append(Claim("bounded", "proved", statement, lyapunov))
        return claims
    constants = lyapunov | {"decay_rate": rate}
    if field.c.any() or frame.centre.any():
        constants |= {"centre": frame.centre, "radius": float(np.linalg.norm(field.c)) / rate}
        trapped = (
            "With no input, from any start and for any step size, a run stays in the ball |x - centre| <= radius "
            f"once it is there, and its distance from the ball falls at least as exp(-decay_rate t). {NORM}"
        )
        tight = (
            "The differential equation is also trapped in this smaller ball about the same centre. "
            "That is not proved for the discrete step."
        )
        claims = [
            Claim("trapping", "proved", trapped, constants),
            Claim("tight_trapping", "not proved", tight, {"radius": tight_radius(field)[0]}),
        ]
        bound = "|x - centre| never exceeds the larger of its first value and radius + gain sup |u|."
    else:
        statement = f"With no input, from any start and for any step size, |x(t)| <= exp(-decay_rate t) |x(0)|. {NORM}"
        claims = [Claim("global", "proved", statement, constants)]
        bound = "|x| never exceeds the larger of |x(0)| and gain sup |u|. From rest, the gain holds in every l_p norm."
    if field.B.size:
        statement = f"For any input, {bound} Two runs under one input need not converge to each other."
        claims.append(Claim("input_gain", "proved", statement, {"gain": float(np.linalg.norm(field.B, 2)) / rate}))
    return claims


def local_claims(field: Field, frame: Frame, h: float) -> list[Claim]:
    """Return the local stability claims of a field with a free H, no constant and a positive decay rate, at step h."""
    assert field.H is not None
    rate, h_norm = field.decay_rate, float(np.linalg.norm(field.H.reshape(len(field.A), -1), 2))
    if not h_norm:
        return conserving_claims(field, frame)
    radius = rate / h_norm
    statement = (
        "With no input and for any step size, |x| falls to zero at every step from any start with |x| < radius. "
        f"Near zero it falls at least as exp(-decay_rate t). {NORM}"
    )
    claims = [
        Claim("local", "proved", statement, {"lyapunov": frame.metric, "decay_rate": rate, "radius": radius}),
        Claim("global", "not proved", "Outside that region of attraction a run may diverge."),
    ]
    if field.B.any():
        # A half step takes rho to a rho + (1 - a) level, with level = |b| / lambda. Both are in units of `radius`.
        a, lost = np.exp(-rate * h / 2), -np.expm1(-rate * h / 2)

        def excess(level: np.ndarray) -> np.ndarray:
            y = a / 2 + lost * level
            return a * y - (0.5 - lost * level) * (1 - rate * h * y)

        levels = np.linspace(0, 0.5, 501)
        level = levels[np.logical_and.accumulate((excess(levels) <= 0) & (rate * h * (a / 2 + lost * levels) < 1))]
        limit = float(level.max(initial=0) * radius * rate / np.linalg.norm(field.B, 2))
        statement = "At the model's own step size, a run from |x| <= radius stays there while |u| <= input_limit."
        claims.append(Claim("small_input", "proved", statement, {"radius": radius / 2, "input_limit": limit}))
    return claims


def tight_radius(field: Field) -> tuple[float, float]:
    """Return the greatest |z| at which the energy does not fall, and its Lagrange multiplier s.

    With R = U diag(w) U' and g = U' c,

    radius^2 = min over s > 1 / min(w) of sum_i (s g_i)^2 / (4 (s w_i - 1)).
    """
    w, vectors = np.linalg.eigh(-(field.A + field.A.T) / 2)
    g = vectors.T @ field.c

    def square(log_excess: float) -> float:
        s = (1 + np.exp(log_excess)) / w[0]
        return float(np.sum((s * g) ** 2 / (4 * (s * w - 1))))

    found = scipy.optimize.minimize_scalar(square, bounds=(-12, 1), method="bounded")
    return float(np.sqrt(found.fun)), float((1 + np.exp(found.x)) / w[0])
