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
    rows = ProcessFit(Record(record.table, record.units, record.output, 1), fit.plant_paths, (), fit.was_off)
    left, seen = rows.record.y - fit.coefficients[: fit.gain_count] @ rows.columns, rows.record.seen
    return np.interp(np.arange(len(left)), np.flatnonzero(seen), left[seen])


def records_after(record: Record, faster: list[ProcessFit]) -> list[Record]:
    """Return one output's record with each way in which the loads that faster outputs show may reach it.

    In general each such load has a path of its own. But if this output lies behind the fastest one, as a cascade's
    outer process does, then that load adds to the input, and one path serves for both. The search seldom finds by
    itself that two paths are the same.
    """
    found, first = [replace(record, clues=tuple(map(unexplained_part, faster)))], faster[0].paths[0]
    if record.table.driven == 1 and first.degree == 1 and first.valve is None:
        found.append(replace(record, input_load=_load_at_input(faster[0])))
    return found


def _load_at_input(fit: ProcessFit) -> np.ndarray:
    """Return the load on the main input that would explain the `unexplained_part`, in every row of the fit's table.

    The path counts as one lag behind a dead time, so left' + rate left = gain load[k - dead time]. The derivative is
    noisy, but any output behind this one smooths it again.
    """
    table, path, left = fit.record.table, fit.paths[0], unexplained_part(fit)
    ahead = np.minimum(path.response_time - 0.5, table.steps.min() - 1)
    loads = []
    for own in np.split(left, table.first[1:]):
        drive = np.diff(own) + path.rate * (own[1:] + own[:-1]) / 2
        load = np.interp(np.arange(len(own)) + ahead, np.arange(len(drive)), drive) / fit.coefficients[0]
        loads.append(np.append(0.0, load[1:]))  # The first value also stands for the time before the stretch.
    return np.concatenate(loads)
