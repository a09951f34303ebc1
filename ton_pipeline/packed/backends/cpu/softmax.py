"""Log-probabilities from bfloat16 logits, widened a few rows at a time so that they stay in the processor's cache."""

from typing import Any

import torch
from torch import Tensor

CACHED_LOGITS = 2**17
"""As many as stay in the cache in float32."""


def token_log_probs(logits_CV: Tensor, tokens_C: Tensor, temperature: float) -> Tensor:
    values_C: Tensor = _TokenLogProbs.apply(logits_CV, tokens_C, temperature)
    return values_C


class _TokenLogProbs(torch.autograd.Function):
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
