"""Comparing compiled code with the function that it was traced from, on the data that it has to handle.

The tracer cannot see everything. A global may have changed since, and a few of torch's methods mean something else
in NumPy. Code that fails the comparison is not used.
"""

from collections.abc import Callable, Sequence

import numpy as np

from metaici.codegen.program import Program

# At most this many rows are compared, in one call of the source. Up to `SINGLE_ROWS` of them may be tried again singly.
MOST_ROWS, SINGLE_ROWS = 2048, 16
# The accepted difference, as a share of the largest result in its row. The source may have single-precision constants.
TOLERANCE = 1e-7
# Beyond this size a run has diverged, and rounding decides its values.
DIVERGED = 1e15


def agrees(
    program: Program,
    given: np.ndarray,
    source: Callable[..., np.ndarray],
    arguments: Sequence[np.ndarray],
    tolerance: float = TOLERANCE,
) -> bool:
    """Return whether program(given, *arguments) equals source(*arguments), on rows from all over the arguments.

    The arguments are (..., width) arrays with the same leading axes. The source is called on (rows, width) arrays.
    """
    shape = arguments[0].shape[:-1] or (1,)
    total = int(np.prod(shape))
    # Evenly spaced rows could miss all that a periodic controller does.
    picked = np.arange(total) if total <= MOST_ROWS else np.random.default_rng(0).integers(total, size=MOST_ROWS)
    rows = [np.atleast_2d(argument)[np.unravel_index(picked, shape)] for argument in arguments]
    usable = (np.abs(np.hstack(rows)) < DIVERGED).all(axis=1)
    if not usable.any():
        return True
    rows = [np.asarray(part[usable], dtype=float) for part in rows]
    found = program(given, *rows)

    def differs(part: slice) -> np.ndarray:
        """Return a mask of the rows in `part` on which the compiled code and the source disagree."""
        wanted = source(*(a[part].copy() for a in rows))
        if wanted.shape != found[part].shape:
            return np.ones(len(found[part]), dtype=bool)
        size = np.abs(np.nan_to_num(wanted, posinf=0.0, neginf=0.0)).max(axis=1, keepdims=True, initial=0.0)
        same = (found[part] == wanted) | (np.isnan(wanted) & (np.isnan(found[part]) | (not program.graph.exact)))
        error = np.abs(found[part] - wanted)
        if not (same := same | (error <= tolerance * size)).all():
            # Where the source itself magnifies rounding, allow for that. At a jump, one side shows no change.
            above, below = (source(*(a[part] * (1 + nudge) for a in rows)) for nudge in (1e-14, -1e-14))
            same |= error <= 100 * np.minimum(np.abs(above - wanted), np.abs(below - wanted))
        return ~same.all(axis=1)

    with np.errstate(all="ignore"):
        try:
            suspects = np.flatnonzero(differs(slice(None)))
        except (ValueError, IndexError, RuntimeError):
            suspects = np.arange(len(found))
        # A source that was written for one row at a time was traced correctly, though it fails on a batch.
        suspects = suspects[:: 1 + len(suspects) // SINGLE_ROWS]
        return not any(differs(slice(i, i + 1)).any() for i in suspects)
