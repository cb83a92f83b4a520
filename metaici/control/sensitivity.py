"""The linear loop of a plant and a built-in controller: its stability, robustness and response to noise."""

from typing import NamedTuple

import numpy as np

# In radians per sample. The angles of the loop's own poles are added, so that no narrow peak falls between two.
FREQUENCIES = np.pi * np.geomspace(1e-5, 1, 240)


class Response(NamedTuple):
    """spectral_radius: of the closed loop.
    peak: Ms, the largest gain of the sensitivity (I + K G)^-1 at the plant's input; infinite if unstable.
    noise: (ny + nu, ny), the variance of y and u for white noise of variance 1 on each sensor.
    """

    spectral_radius: float
    peak: float
    noise: np.ndarray


def respond(plant: tuple[np.ndarray, ...], controller: tuple[np.ndarray, ...], u_scale: np.ndarray) -> Response:
    """For G = (A, B, C) and K = (a, b, c, d) under u = w - K (y + v). Ms is taken with u in units of `u_scale`."""
    (a, b, c), (ak, bk, ck, dk) = plant, controller
    (n, nu), ny, nc = b.shape, len(c), len(ak)
    loop = np.block([[a - b @ dk @ c, -b @ ck], [bk @ c, ak]])
    poles = np.linalg.eigvals(loop)
    radius = float(np.abs(poles).max())
    if not radius < 1 - 1e-9:
        return Response(radius, np.inf, np.full((ny + nu, ny), np.inf))
    # From (w, v) to (y, u).
    into = np.block([[b, -b @ dk], [np.zeros((nc, nu)), bk]])
    out = np.block([[c, np.zeros((ny, nc))], [-dk @ c, -ck]])
    direct = np.block([[np.zeros((ny, nu + ny))], [np.eye(nu), -dk]])
    angles = np.unique(np.concatenate([FREQUENCIES, np.abs(np.angle(poles))]))
    gains = out @ np.linalg.solve(np.exp(1j * angles)[:, None, None] * np.eye(n + nc) - loop, into) + direct
    peak = np.linalg.norm(gains[:, ny:, :nu] * u_scale / u_scale[:, None], 2, axis=(1, 2)).max()
    return Response(radius, float(peak), np.trapezoid(np.abs(gains[..., nu:]) ** 2, angles, axis=0) / np.pi)
