"""Whether the fast path computes what the plain one does."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ton_pipeline.gpu_check.plain import PlainComputation
from ton_pipeline.gpu_check.workload import PARAGRAPHS, Rollouts, Size, random_model
from ton_pipeline.packed.backends.cuda import varlen
from ton_pipeline.packed.backends.cuda.backend import CudaBackend, EmulatedCudaBackend
from ton_pipeline.packed.backends.plain import Backend
from ton_pipeline.packed.decoding import PackedDecoder
from ton_pipeline.packed.model import PackedModel
from ton_pipeline.packed.sequences import Request

LAYERS, TOKENS = 2, 96
"""The completions are long enough for the cache to grow."""
TOLERANCE = {"cpu": 1e-4, "cuda": 1e-3}
"""Of the norm, in float32."""
SLACK = 2
"""In bfloat16 the fast path may be this many times as far from the float32 result as the plain path is."""


@dataclass(frozen=True)
class Check:
    name: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


def checks(size: Size, device: torch.device) -> Iterator[Check]:
    """At the model's real width and two layers' depth, which leaves room for float32 on any card."""
    exact = random_model(size, device, torch.float32, LAYERS).requires_grad_()  # the vision tower is trained too
    rollouts = Rollouts(size, exact.config, 2, TOKENS)
    right = _results(rollouts, exact, _plain_log_probs(rollouts, exact))
    with torch.no_grad():
        right_decoded = torch.cat(_plain_log_probs(rollouts, exact, as_decoded=True))
    yield _labelling(rollouts, copy.deepcopy(exact).eval())
    for dtype in (torch.float32, torch.bfloat16):
        model, precision = copy.deepcopy(exact), str(dtype).removeprefix("torch.")
        for weight in model.parameters():  # the rotary frequencies stay in float32, as they do when a model is loaded
            weight.data = weight.data.to(dtype)
        limits = dict.fromkeys(right, TOLERANCE[device.type])
        if dtype != torch.float32:
            plain = _results(rollouts, model, _plain_log_probs(rollouts, model))
            limits = {name: SLACK * _error(plain[name], right[name]) for name in right}
        if device.type == "cuda" and dtype != torch.float32 and torch.cuda.get_device_capability(device)[0] >= 8:
            yield _flash_attention(model)

        backends: dict[str, type[Backend] | None] = {"": None}
        if device.type == "cpu":
            backends[", as on a GPU"] = EmulatedCudaBackend
        for way, backend in backends.items():
            packed = rollouts.packed(model, backend)
            fast = _results(rollouts, model, packed.log_probs(model.train(), rollouts.rows))
            for name in right:
                yield Check(f"{name}, {precision}{way}", _error(fast[name], right[name]), limits[name])
            decoded = _decoded(rollouts, packed)
            yield Check(f"decoding, {precision}{way}", _error(decoded, right_decoded), limits["log-probabilities"])
            if isinstance(packed.backend, CudaBackend) and (replay := packed.backend.replay):
                yield Check(f"CUDA graphs are in use, {precision}", float(not (replay.works and replay.replays)), 0)
                packed.backend.replay = None
                error = _error(decoded, _decoded(rollouts, packed))
                yield Check(f"CUDA graphs against eager steps, {precision}", error, TOLERANCE["cuda"])


def _flash_attention(model: Any) -> Check:
    depths = model.model.language_model.layers[0].self_attn.head_dim, model.model.visual.blocks[0].attn.head_dim
    missing = sum(varlen.kernel_for(model.device, model.dtype, depth) is None for depth in depths)
    return Check("FlashAttention is in use", missing, 0)


def _labelling(rollouts: Rollouts, model: Any) -> Check:
    """The share of a thought's answers that differ from those of prompting again at each paragraph."""
    plain, prompts = PlainComputation(model, yardstick=True), rollouts.prompts
    branching = rollouts.branching(TOKENS // PARAGRAPHS)
    requests = [Request(prompt, seed, branching=branching) for seed, prompt in enumerate(prompts)]
    thoughts = PackedDecoder(rollouts.packed(model)).generate(requests, TOKENS, 1)
    right = plain.answers(rollouts, [thought.ids for thought in thoughts], branching)
    found = [[ids for _, ids in thought.branches] for thought in thoughts]
    differing = [ours != theirs for ours, theirs in zip(chain(*found), chain(*right), strict=True)]
    return Check("labelling thoughts, float32", fmean(differing), 0)


def _decoded(rollouts: Rollouts, packed: PackedModel) -> Tensor:
    """The log-probabilities of the completions, decoded token by token."""
    packed.model.eval()
    requests = [Request(prompt, forced=ids, score_only=True) for prompt, ids in rollouts.rows]
    generations = PackedDecoder(packed).generate(requests, TOKENS, 0)
    return torch.tensor([value for each in generations for value in each.forced_log_probs], device=packed.device)


def _plain_log_probs(rollouts: Rollouts, model: Any, *, as_decoded: bool = False) -> list[Tensor]:
    plain = PlainComputation(model, yardstick=True)
    return [row for group in rollouts.groups for row in plain.log_probs(rollouts, group, as_decoded=as_decoded)]


def _results(rollouts: Rollouts, model: Any, log_probs: list[Tensor]) -> dict[str, Tensor]:
    rollouts.loss(log_probs).backward()
    results = {"log-probabilities": torch.cat(log_probs).detach()}
    for name, part in ("gradients", model.model.language_model), ("the tower's gradients", model.model.visual):
        results[name] = torch.cat([weight.grad.flatten().float() for weight in part.parameters()])
    model.zero_grad()
    return results


def _error(found: Tensor, right: Tensor) -> float:
    """Against the spread of the values: log-probabilities are all near -log(vocabulary), which would hide any fault."""
    return float((found - right).norm() / (right - right.mean()).norm())
