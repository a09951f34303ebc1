"""How long a checkpoint takes over one request, in each mode."""

import functools
import time
from collections.abc import Sequence
from pathlib import Path

from ton_pipeline.engines.factory import RequestLimits
from ton_pipeline.engines.remote import RemoteEngine
from ton_pipeline.engines.shards import ShardedRunner
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.packed.decoding import PackedDecoder
from ton_pipeline.packed.sequences import Engine, Prompt, Request

Seconds = dict[str, float]
"""The time of a request in each mode."""


def latencies(
    runner: ShardedRunner,
    checkpoint: str,
    prompts: dict[str, Prompt],
    modes: Sequence[str],
    max_tokens: int,
    cache: Path,
) -> dict[str, Seconds]:
    if not prompts:
        return {}
    start = runner.engine_at(checkpoint, RequestLimits.of(prompts.values(), max_tokens))
    return runner.run("latency", cache, prompts, start, functools.partial(_measure, modes, max_tokens), len(prompts))


def _measure(
    modes: Sequence[str], max_tokens: int, engine: Engine, source: ModelSource, prompts: list[Prompt]
) -> list[Seconds]:
    """The modes take turns to go first, because a server may cache an example's prompt for the others."""
    if isinstance(engine, PackedDecoder):
        engine.model.cache = None  # a served request pays for its image

    def seconds(prompt: Prompt, mode: str) -> float:
        if isinstance(engine, RemoteEngine):
            engine.forget()
        start = time.perf_counter()
        engine.generate([Request(prompt, 0, *source.prompter.forcing.steer(mode))], max_tokens, 0)
        return time.perf_counter() - start

    seconds(prompts[-1], "skip")  # warms the engine up
    measured = []
    for index, prompt in enumerate(prompts):
        first = index % len(modes)
        measured.append({mode: seconds(prompt, mode) for mode in [*modes[first:], *modes[:first]]})
    return measured
