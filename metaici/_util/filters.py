"""Linear filters of long signals, without the half second that importing scipy.signal takes."""

import numpy as np
import scipy.linalg


def low_pass(signals: np.ndarray, pole: float, first: np.ndarray | None = None) -> np.ndarray:
    """Filter each column by v[k] = pole v[k-1] + signals[k], starting from rest at row 0 and at the rows `first`."""
    band = np.array([[1.0], [-pole]]).repeat(len(signals), axis=1)
    if first is not None:
        band[1, first - 1] = 0.0
    return scipy.linalg.lapack.dtbtrs(band, signals, uplo="L", diag="U")[0]
