"""Drawing the next token of completions that are being decoded. Shapes: R rows, V the vocabulary."""

import random
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ton_pipeline.packed.sequences import Cutoff, Request

SORTED_TOKENS = 512
"""Top-p sorts the whole vocabulary only where this many of the likeliest tokens fall short of it."""


@dataclass
class Sample:
    """A completion, or a branch of one, while it is being decoded."""

    request: Request
    temperature: float
    max_tokens: int
    end_ids: frozenset[int]
    ids: list[int] = field(default_factory=list)
    forced_log_probs: list[float] = field(default_factory=list)
    branches: list[tuple[int, "Sample"]] = field(default_factory=list)
    """Each with the number of tokens before it."""

    def __post_init__(self) -> None:
        self.rng = random.Random(self.request.seed)

    @property
    def has_ended(self) -> bool:
        return self.ids[-1] in self.end_ids or len(self.ids) >= self.max_tokens

    def branch_off(self) -> list["Sample"]:
        """Starts the branch that leaves before the next token, if one does."""
        branching = self.request.branching
        if not branching or not branching.is_point(self.ids):
            return []
        request, length = Request(self.request.prompt, forced=branching.forced), len(branching.forced)
        branch = Branch(request, 0, length + branching.max_tokens, self.end_ids | branching.end_ids)
        self.branches.append((len(self.ids), branch))
        return [branch]


class Branch(Sample):
    @property
    def has_ended(self) -> bool:
        """Its forced tokens may hold a line break, say, though one of its own would end it."""
        return len(self.ids) > len(self.request.forced) and super().has_ended


class _Member(NamedTuple):
    row: int
    sample: Sample


def extend(rows: list[list[Sample]], logits_RV: Tensor) -> None:
    """Gives each sample its next token.

    A sample takes one draw from its own seed for each token, forced or not. So the draws depend neither on the rest of
    the batch, nor on the model.
    """
    by_settings: dict[tuple[float, Cutoff], list[_Member]] = {}
    for row, samples in enumerate(rows):
        for sample in samples:
            by_settings.setdefault((sample.temperature, sample.request.cutoff), []).append(_Member(row, sample))
    forced: list[_Member] = []
    for members in by_settings.values():
        for (row, sample), token in zip(members, _draw(logits_RV, members), strict=True):
            request, step = sample.request, len(sample.ids)
            if step < len(request.forced):
                token = request.forced[step]
                forced.append(_Member(row, sample))
            elif step == len(request.forced) and token in request.banned:
                allowed_1V = logits_RV[row : row + 1].clone()
                allowed_1V[0, list(request.banned)] = -torch.inf
                (token,) = _draw(allowed_1V, [_Member(0, sample)])
            sample.ids.append(token)
    if forced:
        places, tokens = [row for row, _ in forced], [sample.ids[-1] for _, sample in forced]
        for (_, sample), log_prob in zip(forced, logits_RV.log_softmax(-1)[places, tokens].tolist(), strict=True):
            sample.forced_log_probs.append(log_prob)


def _draw(logits_RV: Tensor, members: list[_Member]) -> list[int]:
    """A token for each member. All have the same temperature and cutoff."""
    temperature, cutoff = members[0].sample.temperature, members[0].sample.request.cutoff
    if temperature == 0:
        likeliest = logits_RV.argmax(-1).tolist()
        return [likeliest[row] for row, _ in members]
    draws: list[list[float]] = [[] for _ in range(len(logits_RV))]
    for row, sample in members:  # each lies in (0, 1], so the search can stop only at a token with some probability
        draws[row].append(1 - sample.rng.random())
    width = max(map(len, draws))
    draws_RW = logits_RV.new_tensor([row + [1.0] * (width - len(row)) for row in draws])
    scaled_RV = logits_RV if temperature == 1 else logits_RV / temperature
    cumulative_RV = probabilities(scaled_RV, cutoff).cumsum_(-1)
    drawn = [iter(row) for row in torch.searchsorted(cumulative_RV, draws_RW * cumulative_RV[:, -1:]).tolist()]
    return [next(drawn[row]) for row, _ in members]


def probabilities(logits_RV: Tensor, cutoff: Cutoff) -> Tensor:
    """The softmax, with zero for each token that is cut off. It is not normalised again."""
    probs_RV = logits_RV.softmax(-1)
    if cutoff == Cutoff():
        return probs_RV
    least_R1 = cutoff.min_p * probs_RV.amax(-1, keepdim=True)
    if cutoff.top_k or cutoff.top_p < 1:
        least_R1 = least_R1.maximum(_least_kept(probs_RV, cutoff))
    return probs_RV.masked_fill_(probs_RV < least_R1, 0)


def _least_kept(probs_RV: Tensor, cutoff: Cutoff) -> Tensor:
    """[R, 1]: the lowest probability that top-k and top-p keep."""
    sorted_RK = probs_RV.topk(min(cutoff.top_k or SORTED_TOKENS, probs_RV.shape[1])).values
    if not cutoff.top_k and sorted_RK.sum(-1).min() < cutoff.top_p:
        sorted_RK = probs_RV.sort(descending=True).values
    if cutoff.top_p == 1:
        return sorted_RK[:, -1:]
    cumulative_RK = sorted_RK.cumsum(-1)
    wanted_R1 = cutoff.top_p * (cumulative_RK[:, -1:] if cutoff.top_k else torch.ones_like(cumulative_RK[:, -1:]))
    return sorted_RK.gather(-1, torch.searchsorted(cumulative_RK, wanted_R1).clamp(max=sorted_RK.shape[1] - 1))
