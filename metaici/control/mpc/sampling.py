"""Finite-horizon optimal control without derivatives, for contacts and for costs that jump."""

from dataclasses import dataclass

import numpy as np

from metaici.control.mpc.planning import Planner

# The share of the samples whose mean is the next plan.
ELITE = 0.1
# Each sample has its own size of noise, as a share of half the limits: wide ones find a manoeuvre, fine ones hold it.
NOISE = (0.03, 1.5)
# Each sample's noise also has its own correlation time, in steps, from this range.
SMOOTHNESS = (1.5, 15.0)


@dataclass(frozen=True, eq=False)
class SamplingPlanner(Planner):
    """A planner by the cross-entropy method, with smooth noise of many sizes in place of a fitted covariance."""

    def search(self, z: np.ndarray, rng: np.random.Generator, samples: int, iterations: int) -> np.ndarray | None:
        """Return the best trajectory found by sampling around the (H + 1, n + nu) plan z, or None if all overflow."""
        nu, best, cost = len(self.move), z, np.inf
        mean = z[1:, -nu:]
        for _ in range(iterations):
            tried = self.follow(np.concatenate([[best[1:, -nu:], mean], mean + self._noise(rng, samples)]))
            costs = self.stage_costs(tried).sum(axis=-1)
            order = costs.argsort(kind="stable")
            best, cost = tried.z[order[0]], costs[order[0]]
            mean = tried.z[order[: max(int(ELITE * samples), 1)], 1:, -nu:].mean(axis=0)
        # The mean has shed most of the noise of its samples.
        last = self.follow(mean[None])
        return last.z[0] if self.stage_costs(last).sum() < cost else best if np.isfinite(cost) else None

    def _noise(self, rng: np.random.Generator, samples: int) -> np.ndarray:
        """Return (samples, H, nu) low-pass filtered noise, each sample with a random size and correlation time."""
        size, time = (low * (high / low) ** rng.random((samples, 1)) for low, high in (NOISE, SMOOTHNESS))
        noise, pole = rng.standard_normal((len(self.limits), samples, len(self.move))), np.exp(-1 / time)
        for t in range(1, len(noise)):
            noise[t] = pole * noise[t - 1] + np.sqrt(1 - pole**2) * noise[t]
        return (noise * size * (self.limits[0, 1] - self.limits[0, 0]) / 2).swapaxes(0, 1)
