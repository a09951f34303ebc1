"""The routed objective, which is not the paper's: each group tries both modes, and the choice gets its own loss."""

import torch
from torch import Tensor

SURE = -1e-6
"""The highest log-probability of a skip that the loss tells apart. At 0, thinking would have none."""


def group_modes(size: int, *, routed: bool) -> list[str]:
    return ["think"] * (size // 2) + ["skip"] * (size // 2) if routed else ["auto"] * size


def decision_loss(log_p_skip_G: Tensor, gain_G: Tensor) -> Tensor:
    """Cross-entropy towards the mode that earned more, weighted by how much more.

    Over examples that look alike, it is least where `p_skip` is above a half just if thinking gains nothing on
    average. Unlike a policy gradient it does not fade as a mode grows rare, so a mode that starts to pay comes back.
    """
    capped_G = log_p_skip_G + (SURE - log_p_skip_G).clamp(max=0).detach()
    log_p_think_G = torch.log(-torch.expm1(capped_G))
    return -(gain_G.clamp(min=0) * log_p_think_G + (-gain_G).clamp(min=0) * log_p_skip_G).mean()
