"""Log-probabilities from hidden states, without holding the logits of all positions at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

LOGITS = 2**25
"""The most logits that exist at once."""


def capped(logits: Tensor, cap: float | None) -> Tensor:
    """The logits under Gemma's soft cap, if the model has one."""
    return (logits / cap).tanh() * cap if cap else logits


def token_log_probs(logits_CV: Tensor, tokens_C: Tensor, temperature: float) -> Tensor:
    """log softmax(logits / temperature) at each row's token, in float32."""
    logits_CV = logits_CV if temperature == 1 else logits_CV.float() / temperature
    return logits_CV.log_softmax(-1, dtype=torch.float32).gather(-1, tokens_C[:, None])[:, 0]


def log_probs(
    head: Any,
    hidden_TD: Tensor,
    sources_E: Tensor,
    tokens_E: Tensor,
    temperature: float,
    cap: float | None = None,
    log_softmax: Callable[[Tensor, Tensor, float], Tensor] = token_log_probs,
) -> Tensor:
    """The log-probability of each token e after position `sources_E[e]`. The head sees each such pair once.

    Where there are several chunks, a head that is trained computes each again for the gradient. A frozen one need not:
    a log-probability depends on one hidden state alone, so its gradient is taken at once, and kept in its place.
    """

    def scored(hidden_CD: Tensor, tokens_C: Tensor) -> Tensor:
        return log_softmax(capped(head(hidden_CD), cap), tokens_C, temperature)

    def with_its_gradient(hidden_CD: Tensor, tokens_C: Tensor) -> Tensor:
        held_CD = hidden_CD.detach().requires_grad_().clone()  # torch's counter of operations refuses a leaf
        values_C = scored(held_CD, tokens_C)
        (gradient_CD,) = torch.autograd.grad(values_C.sum(), held_CD)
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
