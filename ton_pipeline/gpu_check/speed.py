"""The time and memory of training, decoding and labelling, by the fast path and the plain way."""

import gc
import time
from collections.abc import Callable, Iterator
from itertools import accumulate
from statistics import median
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from ton_pipeline.capacity import memory
from ton_pipeline.gpu_check.plain import PlainComputation
from ton_pipeline.gpu_check.workload import FAMILY, PARAGRAPHS, Rollouts, Size, random_model
from ton_pipeline.packed.decoding import PackedDecoder
from ton_pipeline.packed.sequences import Request

COMPLETIONS = {"short completions": 16, "thoughts of 256 tokens": 256}
ROUNDS = 3


def measure(size: Size, device: torch.device, dtype: torch.dtype) -> Iterator[dict[str, Any]]:
    """Both sides run the frozen vision tower and train all other weights. A first round of each is not timed."""
    model = random_model(size, device, dtype)
    plain = PlainComputation(model)
    for prompts in size.prompts:
        for name, tokens in COMPLETIONS.items():
            rollouts = Rollouts(size, model.config, prompts, tokens)
            yield {"workload": name, "prompts": prompts, **_training(model, plain, rollouts)}
    model.zero_grad()
    yield {"workload": "decoding", "prompts": prompts, **_decoding(model, plain, rollouts, size.decoded)}
    yield {"workload": "labelling", "prompts": prompts, **_labelling(model, plain, rollouts, size.decoded // 4)}


def _training(model: Any, plain: PlainComputation, rollouts: Rollouts) -> dict[str, Any]:
    packed = rollouts.packed(model)

    def fast() -> None:
        rollouts.loss(packed.log_probs(model, rollouts.rows)).backward()

    def one_group_at_a_time() -> None:
        for group in rollouts.groups:
            rollouts.loss(plain.log_probs(rollouts, group)).backward()

    training = memory.Training(model.dtype.itemsize, fused=packed.backend.fuses_norms)
    parts = memory.training_step(memory.Shape.of(model.config, FAMILY), training, rollouts.batch)
    times = _compare(fast, one_group_at_a_time, model.device, ROUNDS)
    held = sum(weight.nbytes * (1 + weight.requires_grad) for weight in model.parameters())
    return times | {
        "plain_attention": plain.attention,
        "peak_gb": (held + extra_bytes(fast, model.device)) / 1e9,
        "plain_peak_gb": (held + extra_bytes(one_group_at_a_time, model.device)) / 1e9,
        "estimate_gb": (sum(parts.values()) - parts["optimizer"]) / 1e9,
    }


def _decoding(model: Any, plain: PlainComputation, rollouts: Rollouts, tokens: int) -> dict[str, Any]:
    """All rollouts in one batch, sampled from their prompts."""
    engine = PackedDecoder(rollouts.packed(model.eval()))
    requests = [Request(prompt, seed) for seed, (prompt, _) in enumerate(rollouts.rows)]
    rows = [(request.prompt, ()) for request in requests]
    times = _compare(
        lambda: engine.generate(requests, tokens, 1),
        lambda: plain.generate(rollouts, rows, tokens, sampled=True),
        model.device,
        rounds=1,
    )
    return times | {"plain_attention": plain.attention, "tokens": tokens}


def _labelling(model: Any, plain: PlainComputation, rollouts: Rollouts, paragraph_tokens: int) -> dict[str, Any]:
    """One thought for each prompt, with its answer read at each paragraph."""
    engine, tokens = PackedDecoder(rollouts.packed(model.eval())), PARAGRAPHS * paragraph_tokens
    branching = rollouts.branching(paragraph_tokens)
    requests = [Request(prompt, seed, branching=branching) for seed, prompt in enumerate(rollouts.prompts)]

    def think_and_prompt_again() -> None:
        thoughts = plain.generate(rollouts, [(prompt, ()) for prompt in rollouts.prompts], tokens, sampled=True)
        plain.answers(rollouts, thoughts, branching)

    times = _compare(lambda: engine.generate(requests, tokens, 1), think_and_prompt_again, model.device, rounds=1)
    return times | {"plain_attention": plain.attention, "tokens": tokens}


def _compare(
    fast: Callable[[], object], plain: Callable[[], object], device: torch.device, rounds: int
) -> dict[str, Any]:
    pairs = [(seconds_of(fast, device), seconds_of(plain, device)) for _ in range(1 + rounds)][1:]
    return {
        "ratio": median(theirs / ours for ours, theirs in pairs),
        "seconds": median(ours for ours, _ in pairs),
        "plain_seconds": median(theirs for _, theirs in pairs),
    }


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def extra_bytes(work: Callable[[], object], device: torch.device) -> int:
    """How far the memory of tensors rises during `work`, at its peak."""
    gc.collect()  # or what earlier work left behind may be freed meanwhile, and hide some of the rise
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        work()
    recorded: Any = profiled.profiler
    changes = [
        (event.start_ns(), event.nbytes()) for event in recorded.kineto_results.events() if event.name() == "[memory]"
    ]
    return int(max(accumulate((change for _, change in sorted(changes)), initial=0)))
