"""The embedded engine: decoding in which nothing is computed twice.

Each prompt is prefilled once. Completions share a row of the batch for as long as they agree, and leave it when they
end. So the mode `auto` costs nothing where it follows a forced mode.
"""

import functools
import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ton_pipeline.capacity.memory import Cached
from ton_pipeline.models.families import placeholders
from ton_pipeline.packed import head
from ton_pipeline.packed.backends.cpu import llama_layer
from ton_pipeline.packed.backends.cpu.drafts import Drafter
from ton_pipeline.packed.backends.cpu.llama_layer import Products
from ton_pipeline.packed.backends.cpu.llama_step import LlamaStep
from ton_pipeline.packed.graphs import Replay
from ton_pipeline.packed.kv_cache import FixedKvCache, KvCache, Prefill, arrange
from ton_pipeline.packed.model import PackedModel
from ton_pipeline.packed.sampling import Sample, extend
from ton_pipeline.packed.sequences import Generation, Ids, Prompt, Request

CACHE_SHARE = 0.4
"""Of a GPU's free memory. The cache exists twice while it grows, and the prefill needs room too."""


def free_bytes(device: torch.device) -> float:
    """A CPU's memory is no limit here, because rows that are never written take none."""
    if device.type != "cuda":
        return math.inf
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


class _Fork(NamedTuple):
    """A row of the next step: this one's row, the first tokens of its draft, and one token that is new."""

    row: int
    accepted: int
    token: int


class PackedDecoder:
    def __init__(self, model: PackedModel, *, drafting: bool = False) -> None:
        """`drafting` is for rollouts on a CPU. With it, time and rounding depend on what the engine wrote before."""
        drafting = drafting and not model.launch_bound and all(map(llama_layer.fits, model.language_model.layers))
        self.model, self._drafter = model, Drafter() if drafting else None
        self._cached, self._never_sampled = Cached.of(model.language_model), placeholders(model.model.config)
        self._steps: int | None = None
        """How many the last batch took."""
        self._replay = Replay() if model.device.type == "cuda" and not model.rope_follows_length else None

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Generation]:
        steps = self._steps if self._drafter and self._steps is not None else max_tokens
        with self.model.lean.for_decoding(steps, may_round=self._drafter is not None) as products:
            done: dict[int, Generation] = {}
            lean = (
                LlamaStep.of(self.model.language_model, products) if products and not self.model.launch_bound else None
            )
            for part in self._parts(requests, max_tokens):
                generations = self._generate([requests[i] for i in part], max_tokens, temperature, products, lean)
                done.update(zip(part, generations, strict=True))
            return [done[index] for index in range(len(requests))]

    def _parts(self, requests: Sequence[Request], max_tokens: int) -> list[list[int]]:
        """The requests in as few batches as the free memory allows. Those of one prompt stay together."""
        by_prompt: dict[Prompt, list[int]] = {}
        for index, request in enumerate(requests):
            by_prompt.setdefault(request.prompt, []).append(index)
        longest = max(len(prompt.ids) for prompt in by_prompt) + max_tokens
        row = self._cached.row(longest, self.model.model.dtype.itemsize)
        most = CACHE_SHARE * free_bytes(self.model.device) / row
        parts: list[list[int]] = []
        for indices in by_prompt.values():
            if not parts or len(parts[-1]) + len(indices) > most:
                parts.append([])
            parts[-1] += indices
        return parts

    def _generate(
        self,
        requests: Sequence[Request],
        max_tokens: int,
        temperature: float,
        products: Products,
        lean: LlamaStep | None,
    ) -> list[Generation]:
        model, ends = self.model, self.model.end_ids
        samples = [Sample(request, random.Random(request.seed)) for request in requests]
        prompts = list(dict.fromkeys(request.prompt for request in requests))
        rows = [[sample for sample in samples if sample.request.prompt is prompt] for prompt in prompts]

        pack = model.pack([(prompt, ()) for prompt in prompts])
        prefill, last_R = Prefill(pack), torch.stack([path[-1] for path in pack.paths]).to(model.device)
        hidden_RD, positions_AR = model.hidden(pack, prefill, products)[last_R], pack.positions_AT[:, last_R]
        cache = (FixedKvCache if model.launch_bound else KvCache)(prefill, len(samples))
        del prefill

        hidden_RWD, self._steps = hidden_RD[:, None], 0
        drafts: list[Ids] = [()] * len(rows)
        while forks := self._choose(rows, drafts, hidden_RWD, max_tokens, temperature):
            self._steps += 1
            keys = list(forks)
            keys = [keys[child] for child in arrange([key.row for key in keys])]
            rows, parents = [forks[key] for key in keys], [key.row for key in keys]
            rejected, drafts = [len(drafts[0]) - key.accepted for key in keys], [()] * len(rows)
            if lean and self._drafter:
                drafts = self._drafter.drafts([(first.ids, first.guessed) for first, *_ in rows])
            cache.advance(parents, rejected, 1 + len(drafts[0]))
            ids_RW = torch.tensor(
                [(k.token, *draft) for k, draft in zip(keys, drafts, strict=True)], device=model.device
            )
            positions_AR = positions_AR[:, parents] + 1
            if lean:
                positions_AR += torch.tensor([key.accepted for key in keys])
                hidden_RWD = lean(model.model.get_input_embeddings()(ids_RW), positions_AR, cache).to(hidden_RD.dtype)
            else:
                hidden_RWD = self._step(ids_RW[:, 0], positions_AR, cache, products)[:, None]
        return [Generation(tuple(s.ids), s.ids[-1] not in ends, tuple(s.forced_log_probs)) for s in samples]

    def _choose(
        self, rows: list[list[Sample]], drafts: list[Ids], hidden_RWD: Tensor, max_tokens: int, temperature: float
    ) -> dict[_Fork, list[Sample]]:
        """Extends each sample for as long as it agrees with its row's draft, and by one more token."""
        logits_TV = head.capped(self.model.model.lm_head(hidden_RWD.flatten(0, 1)), self.model.logit_cap).float()
        for token in self._never_sampled:
            logits_TV[:, token] = -torch.inf
        forks, agreeing, width = dict[_Fork, list[Sample]](), dict(enumerate(rows)), hidden_RWD.shape[1]
        for place in range(width):
            logits_RV = logits_TV[[row * width + place for row in agreeing]] if width > 1 else logits_TV
            extend(list(agreeing.values()), logits_RV, temperature)
            extended, agreeing = agreeing, {}
            for row, members in extended.items():
                self._learn(members)
                for sample in members:
                    if (token := sample.ids[-1]) in self.model.end_ids or len(sample.ids) == max_tokens:
                        continue
                    if drafts[row][place : place + 1] == (token,):
                        agreeing.setdefault(row, []).append(sample)
                    else:
                        forks.setdefault(_Fork(row, place, token), []).append(sample)
            if not agreeing:
                break
        return forks

    def _learn(self, members: list[Sample]) -> None:
        """Once for each distinct token, or the second sample to write it would count as guessed."""
        if self._drafter:
            distinct = {sample.ids[-1]: sample.ids for sample in members}
            guessed = {token: self._drafter.learn(ids) for token, ids in distinct.items()}
            for sample in members:
                sample.guessed.append(guessed[sample.ids[-1]])

    def _step(self, ids_R: Tensor, positions_AR: Tensor, cache: KvCache, products: Products) -> Tensor:
        step = functools.partial(self.model.run, layout=cache, products=products)
        if not isinstance(cache, FixedKvCache):
            return step(ids_R, positions_AR)
        inputs = [pad(each, (0, cache.rows - len(ids_R))) for each in (ids_R, positions_AR)]
        return (self._replay(step, cache.key, *inputs) if self._replay else step(*inputs))[: len(ids_R)]
