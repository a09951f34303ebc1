"""Drawing the next token of completions that are being decoded."""

import random
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ton_pipeline.packed.sequences import Request


@dataclass
class Sample:
    """A completion while it is being decoded."""

    request: Request
    rng: random.Random
    ids: list[int] = field(default_factory=list)
    forced_log_probs: list[float] = field(default_factory=list)


def extend(rows: list[list[Sample]], logits_RV: Tensor, temperature: float) -> None:
    """Gives each sample its next token. A sample's draws come from its own seed, whatever else is in the batch."""
    members = [(row, sample) for row, group in enumerate(rows) for sample in group]
    tokens = _draw(logits_RV, rows, temperature)
    forced = []
    for (row, sample), token in zip(members, tokens, strict=True):
        request, step = sample.request, len(sample.ids)
        if step < len(request.forced):
            token = request.forced[step]
            forced.append((row, token, sample))
        elif step == len(request.forced) and token in request.banned:
            allowed_1V = logits_RV[row : row + 1].clone()
            allowed_1V[0, list(request.banned)] = -torch.inf
            (token,) = _draw(allowed_1V, [[sample]], temperature)
        sample.ids.append(token)
    if forced:
        places, wanted, owners = zip(*forced, strict=True)
        log_probs = logits_RV.log_softmax(-1)[list(places), list(wanted)].tolist()
        for sample, log_prob in zip(owners, log_probs, strict=True):
            sample.forced_log_probs.append(log_prob)


def _draw(logits_RV: Tensor, rows: list[list[Sample]], temperature: float) -> list[int]:
    if temperature == 0:
        return [token for token, group in zip(logits_RV.argmax(-1).tolist(), rows, strict=True) for _ in group]
    cumulative_RV = (logits_RV if temperature == 1 else logits_RV / temperature).softmax(-1).cumsum_(-1)
    width = max(map(len, rows))
    # Each draw lies in (0, 1], so the search can stop only at a token that has some probability.
    draws = [[1 - sample.rng.random() for sample in group] + [1.0] * (width - len(group)) for group in rows]
    tokens = torch.searchsorted(cumulative_RV, cumulative_RV.new_tensor(draws) * cumulative_RV[:, -1:]).tolist()
    return [token for drawn, group in zip(tokens, rows, strict=True) for token in drawn[: len(group)]]
