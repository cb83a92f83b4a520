"""A load that reaches several outputs, and that another output shows first.

The controllers answer such a load. So without this part, the inputs would seem to cause what the load does. In a
cascade, the inner loop's valve would seem to do nothing to the outer measurement.
"""

import numpy as np

from metaici.learners.process.fitting import ProcessFit
from metaici.learners.process.record import Record


def unexplained_part(fit: ProcessFit) -> np.ndarray:
    """Return what the plant's paths leave of y, in every row of the fit's table."""
    record = fit.record
    rows = ProcessFit(Record(record.table, record.units, record.output, 1), fit.plant_paths, (), fit.was_off)
    left, seen = rows.record.y - fit.coefficients[: fit.gain_count] @ rows.columns, rows.record.seen
    return np.interp(np.arange(len(left)), np.flatnonzero(seen), left[seen])
