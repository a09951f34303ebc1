"""How long a checkpoint takes over one request, in each mode."""

import functools
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from ton_pipeline.engines.completions import Generating, evaluation_request, steering
from ton_pipeline.engines.factory import RequestLimits
from ton_pipeline.engines.remote import RemoteEngine
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.packed.decoding import PackedDecoder
from ton_pipeline.packed.sequences import Engine, Prompt

Seconds = dict[str, float]
"""The time of a request in each mode."""


def latencies(
    generating: Generating, prompts: Mapping[str, Prompt], modes: Sequence[str], cache: Path
) -> dict[str, Seconds]:
    """Each request is the evaluation's own, with its seed, so it writes the completion that was evaluated."""
    if not prompts:
        return {}
    runner, max_tokens = generating.runner, generating.max_tokens
    start = runner.engine_at(generating.checkpoint, RequestLimits.of(prompts.values(), max_tokens))
    work = functools.partial(_measure, modes, max_tokens, generating.seed or 0, untrained=generating.untrained)
    return runner.run("latency", cache, prompts, start, work, len(prompts))


def _measure(
    modes: Sequence[str],
    max_tokens: int,
    seed: int,
    engine: Engine,
    source: ModelSource,
    prompts: list[Prompt],
    *,
    untrained: bool,
) -> list[Seconds]:
    """The modes take turns to go first, because a server may cache an example's prompt for the others."""
    prompter = source.prompter
    if isinstance(engine, PackedDecoder):
        engine.model.cache = None  # a served request pays for its image

    def seconds(prompt: Prompt, mode: str) -> float:
        if isinstance(engine, RemoteEngine):
            engine.forget()
        request = evaluation_request(prompter, prompt, *steering(prompter, mode, untrained=untrained), seed)
        start = time.perf_counter()
        engine.generate([request], max_tokens, prompter.temperature)
        return time.perf_counter() - start

    seconds(prompts[-1], "skip")  # warms the engine up
    measured = []
    for index, prompt in enumerate(prompts):
        first = index % len(modes)
        measured.append({mode: seconds(prompt, mode) for mode in [*modes[first:], *modes[:first]]})
    return measured
