"""The time and memory of a forward and a backward pass, by the fast path and the plain way."""

import time
from collections.abc import Callable
from itertools import accumulate
from statistics import median
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile
from transformers.utils import is_flash_attn_2_available

from ton_pipeline.gpu_check.workload import FAMILY, Rollouts, Size, random_model
from ton_pipeline.modeling import attention, memory

COMPLETIONS = {"short completions": 16, "thoughts of 256 tokens": 256}
PROMPTS, ROUNDS = 2, 3


def measure(size: Size, device: torch.device, dtype: torch.dtype) -> list[dict[str, Any]]:
    """Both sides run the frozen vision tower and train all other weights. A first round of each is not timed."""
    model = random_model(size, device, dtype)
    return [{"workload": name, **_compare(size, model, tokens)} for name, tokens in COMPLETIONS.items()]


def _compare(size: Size, model: Any, tokens: int) -> dict[str, Any]:
    rollouts = Rollouts(size, model.config, PROMPTS, tokens)
    packed, best = rollouts.packed(model), "flash_attention_2" if is_flash_attn_2_available() else "sdpa"

    def fast() -> None:
        model.set_attn_implementation(attention.NAME)
        rollouts.loss(packed.log_probs(model, rollouts.rows)).backward()

    def plain() -> None:
        model.set_attn_implementation(best)
        rollouts.loss(rollouts.plain_log_probs(model)).backward()

    rounds = [(_seconds(fast, model.device), _seconds(plain, model.device)) for _ in range(1 + ROUNDS)][1:]
    held = sum(weight.nbytes * (1 + weight.requires_grad) for weight in model.parameters())
    parts = memory.training_step(
        memory.Shape.of(model.config, FAMILY), memory.Training(model.dtype.itemsize), rollouts.batch
    )
    return {
        "ratio": median(theirs / ours for ours, theirs in rounds),
        "seconds": median(ours for ours, _ in rounds),
        "plain_seconds": median(theirs for _, theirs in rounds),
        "plain_attention": best,
        "peak_gb": (held + extra_bytes(fast, model.device)) / 1e9,
        "plain_peak_gb": (held + extra_bytes(plain, model.device)) / 1e9,
        "estimate_gb": (sum(parts.values()) - parts["optimizer"]) / 1e9,
    }


def _seconds(work: Callable[[], None], device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def extra_bytes(work: Callable[[], object], device: torch.device) -> int:
    """How far the memory of tensors rises during `work`, at its peak."""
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
