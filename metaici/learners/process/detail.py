"""How finely a record is fitted: the length of its blocks, and whether its smallest errors are worth explaining."""

from dataclasses import replace

import numpy as np

from metaici.estimation.improve import Move, improve
from metaici.learners.process.fitting import ProcessFit, best_of
from metaici.learners.process.loads.drift import calmed
from metaici.learners.process.misfit import is_explained
from metaici.learners.process.record import Record
from metaici.learners.process.starts import calm_fit
from metaici.learners.process.structure import moves_of
from metaici.operators.process.operator import Process

# A long log is cut down to about this many blocks.
BLOCKS = 5000
# The plant's response time spans at least this many blocks.
BLOCKS_TO_RESPOND = 4
# The loads may add this much to the log of an innovation's deviation. Loads that move more within a block make the
# controller move too, and the blocks would then mix up cause and effect.
MOST_INFLATION = 0.2
# Few real plants follow a few lags any better than to this share of y's range.
TOLERANCE = 0.01
# A fit is refuted if its cost exceeds that of another by the price of this many parameters.
REFUTED = 1.5


def suitable_size(fit: ProcessFit) -> int:
    """Return the length of block that this plant needs: the present one, unless that is clearly too long."""
    size = fit.record.size
    wanted = fit.paths[0].response_time / BLOCKS_TO_RESPOND
    # No dead time can be shorter than a block. That only matters if it is a fair part of the response time.
    wanted = min(wanted, *(max(path.delay / 2 + 0.5, path.response_time / 15) for path in fit.plant_paths))
    return max(1, int(wanted), size // 4) if wanted < size / 1.4 else size


def best_fit(fit: ProcessFit, moves: list[Move[ProcessFit]]) -> ProcessFit:
    """Return the fit on which these moves cannot improve, in blocks that are short enough for its plant and loads."""
    while True:
        fit = improve(fit, moves)
        record = fit.record
        wanted = round(record.size * MOST_INFLATION / max(np.log(fit.filter.inflation), MOST_INFLATION))
        wanted = max(1, min(wanted, suitable_size(fit)), record.size // 3, len(record.table.y) // BLOCKS)
        if wanted >= record.size / 1.4:
            return fit.refined()
        fit = in_blocks(fit, replace(record, size=wanted)).refined()


def trusted_fit(start: ProcessFit, operator: Process) -> ProcessFit:
    """Return the best fit of all the record's detail, unless the record's large moves refute it.

    The finest detail of a real log holds effects that no model here states, such as crosstalk and a logger's jitter.
    To fit those, a search may give the plant a dead time that is far too short, and leave the large moves to a drifting
    load. So the plant is checked on the same record with a tolerance. Feedback biases that criterion where the loads
    are large, so it is only asked if the fit fails its own tests, and has no prior to hold it in place.
    """
    fine = best_fit(start, moves_of(operator))
    if fine.prior is not None or is_explained(fine):
        return fine
    record, margin = replace(fine.record, tolerance=TOLERANCE), REFUTED * fine.price
    held = best_of(replace(fit, record=record, has_fixed_paths=True) for fit in (fine, calmed(fine))).refined()
    starts = calm_fit(record, operator), replace(held, has_fixed_paths=False).refined()
    calm, nearby = (improve(start, moves_of(operator)).refined() for start in starts)
    # A drifting load can draw any smooth curve cheaply, so the search that began without one has the benefit of doubt.
    rough = calm if calm.score < nearby.score + 2 * margin else nearby
    again = replace(rough, paths=fine.paths, was_off=fine.was_off, has_fixed_paths=True).refined(rival=rough.score)
    return fine if min(held.cost, again.cost) < rough.cost + margin else rough


def in_blocks(fit: ProcessFit, record: Record) -> ProcessFit:
    """Return the same fit on a record of the same rows in other blocks."""
    parts = tuple(part.in_blocks(record.size / fit.record.size) for part in fit.disturbances)
    return replace(fit, record=record, disturbances=parts)
