"""How long the last checkpoint takes over one request, in each mode."""

import functools
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ton_pipeline.engines.factory import RequestLimits, open_engine
from ton_pipeline.engines.remote import RemoteEngine
from ton_pipeline.example import Example
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.packed.decoding import PackedDecoder
from ton_pipeline.packed.sequences import Prompt, Request
from ton_pipeline.runtime.job import Job
from ton_pipeline.runtime.store.tables import Record
from ton_pipeline.runtime.workers.shards import Compute, in_shards
from ton_pipeline.stages.inputs import model_of, wording_of
from ton_pipeline.stages.predictions import PredictionsParams


def measure_latency(job: Job[PredictionsParams], source: ModelSource, examples: list[Example]) -> list[Record]:
    """On a sample of the test split, or without one of all that are held out."""
    settings, wording = job.params.evaluate, wording_of(job)
    pool = [example for example in examples if example.split == "test"] or examples
    if not (chosen := sorted(pool, key=lambda example: example.example_id)[: settings.timed]):
        return []
    prompts = {example.example_id: source.prompter.prompt(example, wording) for example in chosen}
    start = functools.partial(_timer, limits=RequestLimits.of(prompts.values(), settings.max_tokens))
    seconds = in_shards(job, "latency", job.project.cache / "latencies" / job.key, prompts, start, len(prompts))
    last = settings.checkpoints[-1]
    return [
        {"checkpoint": last, "split": example.split, "mode": mode, "example_id": example.example_id, "seconds": taken}
        for example in chosen
        for mode, taken in seconds[example.example_id].items()
    ]


@contextmanager
def _timer(job: Job[PredictionsParams], limits: RequestLimits) -> Iterator[Compute]:
    source, settings = model_of(job.quiet()), job.params.evaluate
    with open_engine(source, job.placement, settings.checkpoints[-1], limits) as engine:
        if isinstance(engine, PackedDecoder):
            engine.model.cache = None  # a served request pays for its image

        def seconds(prompt: Prompt, mode: str) -> float:
            if isinstance(engine, RemoteEngine):
                engine.forget()
            start = time.perf_counter()
            engine.generate([Request(prompt, 0, *source.prompter.forcing.steer(mode))], settings.max_tokens, 0)
            return time.perf_counter() - start

        def measure(prompts: list[Prompt]) -> list[dict[str, float]]:
            """The modes take turns to go first, because a server may cache an example's prompt for the others."""
            seconds(prompts[-1], "skip")  # warms the engine up
            modes, count = settings.modes * 2, len(settings.modes)
            return [{m: seconds(p, m) for m in modes[i % count :][:count]} for i, p in enumerate(prompts)]

        yield measure
