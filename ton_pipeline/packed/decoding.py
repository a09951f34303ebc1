"""Our own decoder, which the key `engine: transformers` selects. It computes nothing twice.

Each prompt is prefilled once. Completions share a row of the batch for as long as they agree, and leave it when they
end. So the mode `auto` costs nothing where it follows a forced mode, and a branch costs only its own tokens.
Shapes: R rows, D width, A position axes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ton_pipeline.packed import head
from ton_pipeline.packed.forwards import temporary_forwards
from ton_pipeline.packed.kv_cache import CacheSize, Prefill, arrange
from ton_pipeline.packed.model import PackedModel
from ton_pipeline.packed.sampling import Sample, extend
from ton_pipeline.packed.sequences import Generation, Prompt, Request

CACHE_SHARE = 0.4
"""Of the device's free memory. The cache exists twice while it grows, and the prefill needs room too."""


class _Fork(NamedTuple):
    """A row of the next step: the row of this step that it continues, and its new token."""

    parent: int
    token: int


class PackedDecoder:
    """An `Engine`. Its results depend on the weights and the requests alone, and not on any earlier call."""

    def __init__(self, model: PackedModel) -> None:
        self.model = model
        self._cache_size = CacheSize.of(model.language_model)
        self._never_sampled = model.family.never_sampled(model.model.config)

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Generation]:
        done: dict[int, Generation] = {}
        with temporary_forwards(self.model.backend.decoding_forwards(max_tokens)):
            for batch in self._batches(requests, max_tokens):
                generations = self._generate([requests[index] for index in batch], max_tokens, temperature)
                done.update(zip(batch, generations, strict=True))
        return [done[index] for index in range(len(requests))]

    def _batches(self, requests: Sequence[Request], max_tokens: int) -> list[list[int]]:
        """The requests' indices, in as few batches as the free memory allows. Those of one prompt stay together."""
        by_prompt: dict[Prompt, list[int]] = {}
        for index, request in enumerate(requests):
            by_prompt.setdefault(request.prompt, []).append(index)
        longest = max(len(prompt.ids) for prompt in by_prompt) + max_tokens
        row_bytes = self._cache_size.row(longest, self.model.model.dtype.itemsize)
        most_rows = CACHE_SHARE * self.model.backend.free_bytes() / row_bytes
        batches: list[list[int]] = []
        taken = 0
        for indices in by_prompt.values():
            rows = _rows_for([requests[index] for index in indices])
            if not batches or taken + rows > most_rows:
                batches.append([])
                taken = 0
            batches[-1] += indices
            taken += rows
        return batches

    def _generate(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Generation]:
        model = self.model
        samples = [Sample(each, temperature, _limit(each, max_tokens), model.end_ids) for each in requests]
        prompts = list(dict.fromkeys(request.prompt for request in requests))
        rows = [[sample for sample in samples if sample.request.prompt is prompt] for prompt in prompts]

        pack = model.pack([(prompt, ()) for prompt in prompts])
        prefill = Prefill(pack)
        last_R = torch.stack([path[-1] for path in pack.paths]).to(model.device)
        hidden_RD = model.hidden(pack, prefill)[last_R]
        positions_AR = pack.positions_AT[:, last_R]
        cache = model.backend.kv_cache(prefill, _rows_for(requests))
        del prefill

        while samples_by_fork := self._sample(rows, hidden_RD):
            forks = list(samples_by_fork)
            forks = [forks[index] for index in arrange([fork.parent for fork in forks])]
            rows = [samples_by_fork[fork] for fork in forks]
            parents = [fork.parent for fork in forks]
            cache.advance(parents)
            ids_R = torch.tensor([fork.token for fork in forks], device=model.device)
            positions_AR = positions_AR[:, parents] + 1
            hidden_RD = model.backend.decode_step(model.run, ids_R, positions_AR, cache)
        return [_generation(sample) for sample in samples]

    def _sample(self, rows: list[list[Sample]], hidden_RD: Tensor) -> dict[_Fork, list[Sample]]:
        """Gives each sample its next token, and groups those that go on."""
        logits_RV = head.capped(self.model.model.lm_head(hidden_RD), self.model.logit_cap).float()
        for token in self._never_sampled:
            logits_RV[:, token] = -torch.inf
        rows = [members + [branch for sample in members for branch in sample.branch_off()] for members in rows]
        extend(rows, logits_RV)
        forks: dict[_Fork, list[Sample]] = {}
        for row, members in enumerate(rows):
            for sample in members:
                if not sample.has_ended:
                    forks.setdefault(_Fork(row, sample.ids[-1]), []).append(sample)
        return forks


def _limit(request: Request, max_tokens: int) -> int:
    return min(max_tokens, len(request.forced)) if request.score_only else max_tokens


def _rows_for(requests: Sequence[Request]) -> int:
    """A completion seldom has two branches at once. The cache grows if many do."""
    return sum(2 if request.branching else 1 for request in requests)


def _generation(sample: Sample) -> Generation:
    branches = tuple((before, tuple(each.ids[len(each.request.forced) :])) for before, each in sample.branches)
    truncated = sample.ids[-1] not in sample.end_ids
    return Generation(tuple(sample.ids), truncated, tuple(sample.forced_log_probs), branches=branches)
