"""Refusing a fit that cannot be held in memory, before anything large is made."""

from math import comb

from closedloop_envs.checks import positive
from metaici.reduced.dynamics import CONSERVING
from metaici.reduced.library import Library

MEMORY_GB = 4.0


def require_memory(library: Library, rows: int, stability: str, sparse: bool, limit: float = MEMORY_GB) -> None:
    """Raise ValueError if the fit's regressors, Gram matrices and constraints would need more than `limit` GB."""
    r, columns = library.order, library.count()
    floats = rows * (3 * columns + 5 * library.blocks["B"].stop) + 6 * r**3 * (library.degree > 1)
    if stability == "none" and not sparse:
        floats += 3 * min(rows, columns) ** 2
    else:
        equalities = comb(r + 2, 3) * len(library.products["H"]) * (stability in CONSERVING and library.degree > 1)
        inequalities = comb(r + 1, 2) * (2 * len(library.products["A"]) - 2 or 1) * (stability != "none")
        floats += (6 + r * sparse) * columns**2 + 2 * equalities**2 + 6 * inequalities**2
    if 8e-9 * floats > positive("memory_gb", limit):
        raise ValueError(
            f'Order {r} with {r * columns:,} coefficients, {rows} snapshots and stability="{stability}" needs about '
            f"{8e-9 * floats:,.1f} GB of memory, and the limit is memory_gb={limit:g}. Lower the rank."
        )
