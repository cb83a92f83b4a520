"""Linear least squares on rounded signals, with backward elimination of idle terms."""

from collections.abc import Callable

import numpy as np

# A solution that costs this much is no solution.
REJECTED = 100.0


def solve(rows: np.ndarray) -> np.ndarray:
    """Return the coefficients that predict the last column from the others, by least squares."""
    size = np.sqrt(np.einsum("ij,ij->j", rows, rows)[:-1])
    size = np.maximum(size, 1e-11 * size.max() + 1e-300)
    return np.linalg.lstsq(rows[:, :-1] / size, rows[:, -1], rcond=1e-9)[0] / size


class LeastSquares:
    """The least-squares problem min |X gains - t| for a controller's gains, given as the rows [X t].

    blur: a draw of what the digits that the signals lack would add to X. `digit` is the norm of the same for t.
    """

    def __init__(self, rows: np.ndarray, blur: np.ndarray, digit: float) -> None:
        # The R factors have the same norms in few rows.
        self.rows, self.blur = (np.asarray(np.linalg.qr(part, mode="r")) for part in (rows, blur))
        self.digit = digit

    def residual(self, gains: np.ndarray) -> float:
        """Return |X gains - t|."""
        return float(np.linalg.norm(self.rows[:, :-1] @ gains - self.rows[:, -1]))

    def blurred(self, gains: np.ndarray) -> float:
        """Return the residual that the digits missing from X would leave."""
        return float(np.linalg.norm(self.blur @ gains))

    def prune(
        self, cost: Callable[["LeastSquares", np.ndarray], float], pinned: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Return the gains and their `cost`, after setting unpinned ones to 0 for as long as that lowers it."""

        def attempt(kept: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
            gains = solve(self.rows * np.append(kept, True)) * kept
            return cost(self, gains), gains, kept

        least, gains, kept = attempt(np.ones(len(pinned), dtype=bool))
        while (kept & ~pinned).any():
            fewer = (kept & (np.arange(len(kept)) != i) for i in np.flatnonzero(kept & ~pinned))
            rival = min(map(attempt, fewer), key=lambda found: found[0])
            if least < min(rival[0], REJECTED / 2):
                break
            least, gains, kept = rival
        return self._unbias(gains), least

    def _unbias(self, gains: np.ndarray) -> np.ndarray:
        """Solve (X'X - share B'B) gains = X't, which undoes the shrinkage that noise in the regressors causes."""
        # The share of the blur B that the residual shows. It is 0 if t was computed from the rounded signals.
        share = (self.residual(gains) ** 2 - self.digit**2) / (self.blurred(gains) ** 2 + 1e-30)
        if not 0.1 < share < 1.5 or self.blurred(gains) < self.digit / 3:
            return gains
        kept, found = gains != 0, gains.copy()
        size = np.linalg.norm(self.rows[:, :-1][:, kept], axis=0)
        x, blur = self.rows[:, :-1][:, kept] / size, self.blur[:, kept] / size
        share = min(share, 0.5 / float(np.linalg.norm(blur @ np.linalg.pinv(x), 2)) ** 2)
        found[kept] = np.linalg.lstsq(x.T @ x - share * blur.T @ blur, x.T @ self.rows[:, -1])[0] / size
        return found if np.all(found * gains >= 0) else gains
