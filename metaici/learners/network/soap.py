"""SOAP (Vyas et al., 2024): Adam in the eigenvectors of each matrix's gradient covariances."""

import torch

MOMENTUM, MEMORY = 0.9, 0.99
# Updates between eigendecompositions.
REFRESH = 20
# A side longer than this, as the contexts of many plants have, is not rotated.
LONGEST = 512


def soap(state: dict[str, torch.Tensor], gradient: torch.Tensor, done: int) -> torch.Tensor:
    """Return the direction A (A' m B / sqrt(v)) B' of update `done`, counted from 0, and bring `state` up to date.

    `state` starts empty. A and B are the eigenvectors of the running means of g g' and g' g;
    m is that of g, and v that of (A' g B)^2.
    """
    if not state:
        state.update(m=torch.zeros_like(gradient), v=torch.zeros_like(gradient))
    for side, g in (("left", gradient), ("right", gradient.T)):
        if len(g) <= LONGEST:
            if side not in state:
                state[side] = g.new_zeros(len(g), len(g))
            covariance = state[side].addmm_(g, g.T, beta=MEMORY, alpha=1 - MEMORY)
            if done < 4 or done % REFRESH == 0:
                ridge = (1e-6 * covariance.diagonal().mean() + 1e-30) * torch.eye(len(g))
                state[f"{side}_axes"] = torch.linalg.eigh(covariance + ridge)[1].contiguous()

    def rotated(g: torch.Tensor, back: bool = False) -> torch.Tensor:
        if (a := state.get("left_axes")) is not None:
            g = (a if back else a.T) @ g
        return g if (b := state.get("right_axes")) is None else g @ (b.T if back else b)

    m = state["m"].lerp_(gradient, 1 - MOMENTUM) / (1 - MOMENTUM ** (done + 1))
    v = state["v"].lerp_(rotated(gradient) ** 2, 1 - MEMORY) / (1 - MEMORY ** (done + 1))
    # Just after the axes turn, v is still that of the old ones, and the ratio can reach thousands.
    return rotated((rotated(m) / (v.sqrt() + 1e-12)).clamp(-1, 1), back=True)
