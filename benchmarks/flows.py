"""The full-order systems behind the reduced-model benchmarks. Each function returns noise-free runs."""

from collections.abc import Callable

import numpy as np
import scipy.fft
from scipy.integrate import odeint

from closedloop_envs.plants.burgers import transport
from closedloop_envs.system import runge_kutta

FREQUENCIES = np.linspace(1, 5, 17)
LORENZ = [{"x": -10, "y": 10}, {"x": 28, "y": -1, "x z": -1}, {"z": -8 / 3, "x y": 1}]
MHD = [
    {"v2 v3": 4, "b2 b3": -4},
    {"v1 v3": -7, "b1 b3": 7},
    {"v1 v2": 3, "b1 b2": -3},
    {"v2 b3": 2, "v3 b2": -2},
    {"v3 b1": 5, "v1 b3": -5},
    {"v2 b1": -9, "v1 b2": 9},
]
MHD_NAMES = ["v1", "v2", "v3", "b1", "b2", "b3"]


def burgers(starts: np.ndarray, viscosity: float, neumann: bool) -> np.ndarray:
    """(runs, 501, n) on t in [0, 1]. The ends are held at zero, or mirrored."""
    dz = 1 / (starts.shape[1] + (not neumann))

    def rate(v: np.ndarray, t: float) -> np.ndarray:
        padded = np.concatenate([v[:1] * neumann, v, v[-1:] * neumann])
        return transport(padded[:-2], v, padded[2:], viscosity, dz)

    return np.stack([odeint(rate, v, np.linspace(0, 1, 501), ml=1, mu=1, rtol=1e-8, atol=1e-8) for v in starts])


def dirichlet(factor: float = 1.0, points: int = 250) -> np.ndarray:
    """From factor 8 z (1 - z) sin(2 pi f z), at viscosity 0.05."""
    z = np.arange(1, points + 1) / (points + 1)
    return burgers(factor * 8 * z * (1 - z) * np.sin(2 * np.pi * np.outer(FREQUENCIES, z)), 0.05, neumann=False)


def neumann(points: int = 1000) -> np.ndarray:
    """From 1 + sin(2 pi f z), at viscosity 0.01."""
    return burgers(
        1 + np.sin(2 * np.pi * np.outer(FREQUENCIES, (np.arange(points) + 0.5) / points)), 0.01, neumann=True
    )


def polynomial(
    equations: list[dict[str, float]], names: list[str], start: np.ndarray, dt: float, steps: int
) -> np.ndarray:
    """A run of equations such as LORENZ, whose terms are products of different states."""
    terms = [[(c, [names.index(name) for name in term.split()]) for term, c in row.items()] for row in equations]

    def rate(x: np.ndarray, t: float) -> list[float]:
        return [sum(c * x[i[0]] * (x[i[1]] if len(i) > 1 else 1) for c, i in row) for row in terms]

    return odeint(rate, start, dt * np.arange(steps + 1), rtol=1e-10, atol=1e-10)


def _integrate(rate: Callable[..., np.ndarray], x: np.ndarray, inputs: np.ndarray, dt: float) -> np.ndarray:
    states = [x]
    for u in inputs:
        states.append(runge_kutta(rate, states[-1], u, dt))
    return np.stack(states)


def shallow_water(latitude: float, cells: int = 32, steps: int = 500) -> np.ndarray:
    """(steps + 1, 3 cells^2) states (u, v, h - 1) on the periodic square [-5, 5)^2, every 0.02.

    The Coriolis term of dv is -s u. The slides print a plus, under which the flow blows up.
    """
    grid, s, tilt = np.linspace(-5, 5, cells, endpoint=False), np.sin(latitude), 0.145 * np.cos(latitude)
    slope = (np.roll(np.eye(cells), 1, axis=1) - np.roll(np.eye(cells), -1, axis=1)) * cells / 20

    def rate(state: np.ndarray, _: float) -> np.ndarray:
        u, v, h = state
        fields = np.stack([u, v, h, h * u, h * v, h * h])
        (u_x, v_x, h_x, hu_x, _, hh_x), (u_y, v_y, h_y, hu_y, hv_y, hh_y) = slope @ fields, fields @ slope.T
        du = -h_x + s * v - u * u_x - v * u_y + tilt * hu_x - 3 / 8 * tilt**2 * hh_x
        dv = -h_y - s * u + s * tilt * h / 2 - u * v_x - v * v_y + tilt * (hu_y + h * (v_x - u_y) / 2)
        return np.stack([du, dv - 3 / 8 * tilt**2 * hh_y, -hu_x - hv_y + tilt * hh_x / 2])

    start = np.zeros((3, cells, cells))
    start[2] = 1 + 0.5 * np.exp(-0.64 * (grid[:, None] ** 2 + grid**2))
    states = _integrate(rate, start, np.zeros(steps), 0.02)
    states[:, 2] -= 1
    return states.reshape(steps + 1, -1)


def faces(state: np.ndarray, cells: int) -> tuple[np.ndarray, np.ndarray]:
    """The cavity's (cells + 1, cells) velocities across and (cells, cells + 1) up, with the walls' zeros."""
    u, v = np.zeros((cells + 1, cells)), np.zeros((cells, cells + 1))
    u[1:-1], v[:, 1:-1] = state[: u[1:-1].size].reshape(-1, cells), state[u[1:-1].size :].reshape(cells, -1)
    return u, v


def divergence(state: np.ndarray, cells: int = 32) -> np.ndarray:
    """In each cell of the cavity."""
    u, v = faces(state, cells)
    return cells * (np.diff(u, axis=0) + np.diff(v, axis=1))


def cavity(lid: np.ndarray, cells: int = 32, dt: float = 0.0125) -> tuple[np.ndarray, np.ndarray]:
    """The lid-driven unit square from rest, at viscosity 1/200, on a staggered grid. Each lid speed is held for dt.

    Returns the face velocities / cells and the cells' pressures, with a row for each lid speed.
    """
    waves = (2 * cells * np.sin(np.pi * np.arange(cells) / (2 * cells))) ** 2
    laplacian = -(waves[:, None] + waves)
    laplacian[0, 0] = np.inf

    def flow(state: np.ndarray, speed: float) -> tuple[np.ndarray, np.ndarray]:
        u, v = faces(state, cells)
        # Ghost cells put each wall's own speed midway between them and the fluid.
        u_wall, v_wall = np.hstack([-u[:, :1], u, 2 * speed - u[:, -1:]]), np.vstack([-v[:1], v, -v[-1:]])
        corner, nu = (u_wall[:, 1:] + u_wall[:, :-1]) * (v_wall[1:] + v_wall[:-1]) / 4, cells / 200
        du = np.diff(nu * np.diff(u, axis=0) - (u[1:] + u[:-1]) ** 2 / 4, axis=0)
        du += np.diff(nu * np.diff(u_wall, axis=1) - corner, axis=1)[1:-1]
        dv = np.diff(nu * np.diff(v, axis=1) - (v[:, 1:] + v[:, :-1]) ** 2 / 4, axis=1)
        dv += np.diff(nu * np.diff(v_wall, axis=0) - corner, axis=0)[:, 1:-1]
        push = cells * np.concatenate([du.ravel(), dv.ravel()])
        p = scipy.fft.idctn(scipy.fft.dctn(divergence(push, cells)) / laplacian)
        return push - cells * np.concatenate([np.diff(p, axis=0).ravel(), np.diff(p, axis=1).ravel()]), p.ravel()

    states = _integrate(lambda x, speed: flow(x, speed)[0], np.zeros(2 * cells * (cells - 1)), lid[:-1], dt)
    return states / cells, np.stack([flow(x, speed)[1] for x, speed in zip(states, lid, strict=True)])
