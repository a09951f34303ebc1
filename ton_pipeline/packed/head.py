"""Log-probabilities from hidden states, without holding the logits of all positions at once."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

LOGITS = 2**25
"""The most logits that exist at once."""
CACHED_LOGITS = 2**17
"""As many as stay in a CPU's cache in float32."""


def capped(logits: Tensor, cap: float | None) -> Tensor:
    """Gemma's soft cap."""
    return (logits / cap).tanh() * cap if cap else logits


def log_probs(
    head: Any, hidden_TD: Tensor, sources_E: Tensor, tokens_E: Tensor, temperature: float, cap: float | None = None
) -> Tensor:
    """Token e follows position `sources_E[e]`. The head sees each such pair once, and no other position.

    Where there are several chunks, a head that is trained computes each again for the gradient. A frozen one need not:
    a log-probability depends on one hidden state alone, so its gradient is taken at once, and kept in its place.
    """

    def scored(hidden_CD: Tensor, tokens_C: Tensor) -> Tensor:
        logits_CV = capped(head(hidden_CD), cap)
        if logits_CV.is_cpu and logits_CV.dtype == torch.bfloat16:
            values_C: Tensor = _InCache.apply(logits_CV, tokens_C, temperature)
            return values_C
        logits_CV = logits_CV if temperature == 1 else logits_CV.float() / temperature
        return logits_CV.log_softmax(-1, dtype=torch.float32).gather(-1, tokens_C[:, None])[:, 0]

    def with_its_gradient(hidden_CD: Tensor, tokens_C: Tensor) -> Tensor:
        held_CD = hidden_CD.detach().requires_grad_().clone()  # torch's counter of operations refuses a leaf
        (gradient_CD,) = torch.autograd.grad((values_C := scored(held_CD, tokens_C)).sum(), held_CD)
        return values_C.detach() + ((hidden_CD - hidden_CD.detach()) * gradient_CD).sum(-1)

    def computed_twice(hidden_CD: Tensor, tokens_C: Tensor) -> Tensor:
        values_C: Tensor = checkpoint(scored, hidden_CD, tokens_C, use_reentrant=False)
        return values_C

    vocabulary = head.weight.shape[0]
    pairs_N, places_E = (sources_E * vocabulary + tokens_E).unique(return_inverse=True)
    size, chunk = max(1, LOGITS // vocabulary), scored
    if len(pairs_N) > size and hidden_TD.requires_grad:
        chunk = computed_twice if any(weight.requires_grad for weight in head.parameters()) else with_its_gradient
    chunks = zip(hidden_TD[pairs_N // vocabulary].split(size), (pairs_N % vocabulary).split(size), strict=True)
    return torch.cat([chunk(*each) for each in chunks])[places_E]


class _InCache(torch.autograd.Function):
    """log p[t] with p = softmax(x / τ), a few rows at a time. Its gradient is (onehot(t) - p) / τ."""

    @staticmethod
    def forward(context: Any, logits_CV: Tensor, tokens_C: Tensor, temperature: float) -> Tensor:
        size, values, totals = max(1, CACHED_LOGITS // logits_CV.shape[1]), [], []
        kept_CV = torch.empty_like(logits_CV) if context.needs_input_grad[0] else None
        for start in range(0, len(tokens_C), size):
            rows_RV = logits_CV[start : start + size].to(torch.float32, copy=True)
            tokens_R1 = tokens_C[start : start + size, None]
            rows_RV -= rows_RV.amax(1, keepdim=True)
            if temperature != 1:
                rows_RV /= temperature
            values.append(rows_RV.gather(1, tokens_R1))
            totals.append(rows_RV.exp_().sum(1, keepdim=True))
            if kept_CV is not None:
                kept_CV[start : start + size] = rows_RV.scatter_add_(1, tokens_R1, -totals[-1])
        totals_C1 = torch.cat(totals)
        context.save_for_backward(kept_CV, -temperature * totals_C1)
        return (torch.cat(values) - totals_C1.log())[:, 0]

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Tensor, None, None]:
        kept_CV, divisors_C1 = context.saved_tensors
        return kept_CV.mul_((gradients[0][:, None] / divisors_C1).to(kept_CV.dtype)), None, None
