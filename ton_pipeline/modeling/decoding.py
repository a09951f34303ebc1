"""The embedded engine: decoding in which nothing is computed twice.

Each prompt is prefilled once. Completions share a row of the batch for as long as they agree, and leave it when they
end. So the mode `auto` costs nothing where it follows a forced mode.
"""

import functools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from ton_pipeline.modeling import head
from ton_pipeline.modeling.families import placeholders
from ton_pipeline.modeling.graphs import Replay
from ton_pipeline.modeling.kv_cache import FixedKvCache, KvCache, Prefill, arrange
from ton_pipeline.modeling.llama_layer import Products
from ton_pipeline.modeling.llama_step import LlamaStep
from ton_pipeline.modeling.memory import Cached
from ton_pipeline.modeling.packed import PackedModel
from ton_pipeline.modeling.sequences import Generation, Prompt, Request

CACHE_SHARE = 0.4
"""Of a GPU's free memory. The cache exists twice while it grows, and the prefill needs room too."""


def free_bytes(device: torch.device) -> float:
    """A CPU's memory is no limit here, because rows that are never written take none."""
    if device.type != "cuda":
        return math.inf
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


@dataclass
class _Sample:
    request: Request
    rng: random.Random
    ids: list[int] = field(default_factory=list)
    forced_log_probs: list[float] = field(default_factory=list)


class EmbeddedEngine:
    def __init__(self, model: PackedModel) -> None:
        self.model = model
        self._cached, self._never_sampled = Cached.of(model.language_model), placeholders(model.model.config)
        # Rotary frequencies that follow the length are chosen on the host, which a recording would leave out.
        follows_length = any(kind in str(model.language_model.rotary_emb.rope_type) for kind in ("dynamic", "longrope"))
        self._replay = Replay() if model.device.type == "cuda" and not follows_length else None

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Generation]:
        with self.model.lean.for_decoding(max_tokens) as products:
            done: dict[int, Generation] = {}
            lean = LlamaStep(self.model.language_model, products) if products and not self.model.launch_bound else None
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
        samples = [_Sample(request, random.Random(request.seed)) for request in requests]
        prompts = list(dict.fromkeys(request.prompt for request in requests))
        rows = [[sample for sample in samples if sample.request.prompt is prompt] for prompt in prompts]

        pack = model.pack([(prompt, ()) for prompt in prompts])
        prefill, last_R = Prefill(pack), torch.stack([path[-1] for path in pack.paths]).to(model.device)
        hidden_RD, positions_AR = model.hidden(pack, prefill, products)[last_R], pack.positions_AT[:, last_R]
        cache = (FixedKvCache if model.launch_bound else KvCache)(prefill, len(samples))
        del prefill

        for length in range(1, max_tokens + 1):
            logits_RV = head.capped(model.model.lm_head(hidden_RD), model.logit_cap).float()
            for token in self._never_sampled:
                logits_RV[:, token] = -torch.inf
            _extend(rows, logits_RV, temperature)
            forks: dict[tuple[int, int], list[_Sample]] = {}
            for row, members in enumerate(rows):
                for sample in members:
                    if sample.ids[-1] not in ends:
                        forks.setdefault((row, sample.ids[-1]), []).append(sample)
            if not forks or length == max_tokens:
                break
            keys = list(forks)
            keys = [keys[child] for child in arrange([row for row, _ in keys])]
            rows, parents = [forks[key] for key in keys], [row for row, _ in keys]
            cache.advance(parents)
            positions_AR = positions_AR[:, parents] + 1
            ids_R = torch.tensor([token for _, token in keys], device=model.device)
            if lean:
                hidden_RD = lean(model.model.get_input_embeddings()(ids_R), positions_AR, cache).to(hidden_RD.dtype)
            else:
                hidden_RD = self._step(ids_R, positions_AR, cache, products)
        return [Generation(tuple(s.ids), s.ids[-1] not in ends, tuple(s.forced_log_probs)) for s in samples]

    def _step(self, ids_R: Tensor, positions_AR: Tensor, cache: KvCache, products: Products) -> Tensor:
        step = functools.partial(self.model.run, layout=cache, products=products)
        if not isinstance(cache, FixedKvCache):
            return step(ids_R, positions_AR)
        inputs = [pad(each, (0, cache.rows - len(ids_R))) for each in (ids_R, positions_AR)]
        return (self._replay(step, cache.key, *inputs) if self._replay else step(*inputs))[: len(ids_R)]


def _extend(rows: list[list[_Sample]], logits_RV: Tensor, temperature: float) -> None:
    """Gives each sample its next token. A sample's draws come from its own seed, whatever else is in the batch."""
    step = len(rows[0][0].ids)
    members = [(row, sample) for row, group in enumerate(rows) for sample in group]
    tokens = _draw(logits_RV, rows, temperature)
    forced = []
    for (row, sample), token in zip(members, tokens, strict=True):
        request = sample.request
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


def _draw(logits_RV: Tensor, rows: list[list[_Sample]], temperature: float) -> list[int]:
    if temperature == 0:
        return [token for token, group in zip(logits_RV.argmax(-1).tolist(), rows, strict=True) for _ in group]
    cumulative_RV = (logits_RV / temperature).softmax(-1).cumsum(-1)
    width = max(map(len, rows))
    # Each draw lies in (0, 1], so the search can stop only at a token that has some probability.
    draws = [[1 - sample.rng.random() for sample in group] + [1.0] * (width - len(group)) for group in rows]
    tokens = torch.searchsorted(cumulative_RV, cumulative_RV.new_tensor(draws) * cumulative_RV[:, -1:]).tolist()
    return [token for drawn, group in zip(tokens, rows, strict=True) for token in drawn[: len(group)]]
