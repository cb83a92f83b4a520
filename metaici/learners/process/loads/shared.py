"""A load that reaches several outputs, and that another output shows first.

The controllers answer such a load. So without this part, the inputs would seem to cause what the load does. In a
cascade, the inner loop's valve would seem to do nothing to the outer measurement.
"""

from dataclasses import replace

import numpy as np

from metaici.learners.process.fitting import ProcessFit
from metaici.learners.process.record import Record


def unexplained_part(fit: ProcessFit) -> np.ndarray:
    """Return what the plant's paths leave of y, in every row of the fit's table."""
    record = fit.record
    rows = ProcessFit(Record.of(record.table, record.units, record.output, 1), fit.plant_paths, (), fit.was_off)
    left, seen = rows.record.y - fit.coefficients[: fit.gain_count] @ rows.columns, rows.record.seen
    return np.interp(np.arange(len(left)), np.flatnonzero(seen), left[seen])


def with_further_inputs(fit: ProcessFit, signals: list[np.ndarray]) -> ProcessFit:
    """Return the fit on a record with these signals as further inputs. Their paths are no part of the plant."""
    inputs = np.vstack([fit.record.inputs, np.array(signals)[:, fit.record.kept]])
    return replace(fit, record=replace(fit.record, inputs=inputs, cache={}))
