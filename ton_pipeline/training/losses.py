"""The losses, as functions of tensors. Shapes: B completions of at most C tokens."""

import torch
from torch import Tensor

SURE = -1e-4
"""The highest log-probability that `binary_kl` tells apart. Above it, that of the other tokens is mostly rounding."""


def grpo_loss(token_loss_BC: Tensor, sampled_BC: Tensor, length_B: Tensor) -> Tensor:
    """mean_i (1 / length_i) Σ_t loss_it, over the tokens that the model sampled.

    The paper's `length` is the completion's own, and Dr. GRPO's is the longest allowed. Forced tokens have no loss but
    count in the length: otherwise each of a skip's few sampled tokens would outweigh those of a thought.
    """
    return ((token_loss_BC * sampled_BC).sum(-1) / length_B).mean()


def policy_loss(
    log_probs_BC: Tensor, advantage_B: Tensor, old_BC: Tensor | None = None, bounds: tuple[float, float] = (0.8, 1.2)
) -> Tensor:
    """-min(r A_i, clip(r, bounds) A_i) for each token, where r = π(o_it) / π_old(o_it)."""
    ratio_BC = probability_ratio(log_probs_BC, old_BC)
    return -torch.minimum(advantage_B[:, None] * ratio_BC, advantage_B[:, None] * ratio_BC.clamp(*bounds))


def probability_ratio(log_probs: Tensor, old: Tensor | None = None) -> Tensor:
    """π / π_old. In a batch's first step π_old is π without its gradient, so this is 1 with the gradient of log π."""
    return (log_probs - (log_probs.detach() if old is None else old)).exp()


def importance_weights(log_probs_BC: Tensor, engine_log_probs_BC: Tensor, most: float) -> Tensor:
    """min(π / π_engine, most) for each token, which corrects for an engine whose numbers differ from the trainer's."""
    return (log_probs_BC.detach() - engine_log_probs_BC).exp().clamp(max=most)


def kl_penalty(log_probs: Tensor, reference: Tensor) -> Tensor:
    """exp(d) - d - 1 for each token, where d = log π_ref - log π. It and its gradient are zero where the two agree."""
    difference = reference - log_probs
    return difference.exp() - difference - 1


def binary_kl(log_probs: Tensor, reference: Tensor) -> Tensor:
    """KL(π_ref ‖ π) for each token, over two outcomes: that token, or any other.

    `kl_penalty` suits tokens that the model sampled. On given tokens its gradient explodes once one becomes unlikely,
    while this one's is bounded, as that of cross-entropy is.
    """
    other, reference_other = _log_complement(log_probs), _log_complement(reference)
    return reference.exp() * (reference - log_probs) + reference_other.exp() * (reference_other - other)


def skip_loss(
    skip_S: Tensor, thought_T: Tensor, reference_T: Tensor, deciding: int, rate: float, beta: float
) -> Tensor:
    """One example's loss in the second phase of SFT, from the log-probabilities of its skip and of its thought.

    The two first differ at the place `deciding`. The rest of the skip is learned by cross-entropy, with the weight
    `rate`, and the thought is held to the reference. Whether to skip is left to the stage `choice`: learning it here
    would also change the thought's first word, which often settles how the problem is worked.
    """
    return -rate * skip_S[deciding + 1 :].sum() + beta * thought_kl(skip_S, thought_T, reference_T, deciding).sum()


def thought_kl(skip_S: Tensor, thought_T: Tensor, reference_T: Tensor, deciding: int) -> Tensor:
    """The KL term of each of a thought's tokens, given that the model does not skip. The reference never does."""
    given_T = thought_T.clone()
    given_T[deciding] -= _log_complement(skip_S[deciding])
    return binary_kl(given_T, reference_T)


def _log_complement(log_probs: Tensor) -> Tensor:
    """log(1 - p), from log p."""
    return torch.log(-torch.expm1(log_probs.clamp(max=SURE)))
