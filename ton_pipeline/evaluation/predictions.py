"""The predictions stage: greedy completions of each checkpoint on the held-out splits."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ton_pipeline.answers.completion import thought_so_far
from ton_pipeline.dataset.examples import Example, held_out, read_examples
from ton_pipeline.engines.interface import Engine, Request
from ton_pipeline.engines.opening import Room, open_engine
from ton_pipeline.evaluation.latency import measure_latency
from ton_pipeline.execution.shards import Compute, in_shards
from ton_pipeline.experiment.schema import Evaluate
from ton_pipeline.hashing import digest
from ton_pipeline.job import Figures, Job
from ton_pipeline.models.fit import held_out_prompts
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.models.prompter import Prompt, Prompter
from ton_pipeline.prompts import direct_prompt, wording_of
from ton_pipeline.store.tables import Record, write_table

REMOTE_SHARD = 256
Prompts = dict[str, Prompt]
"""An example's prompt in each mode."""


def run(job: Job) -> Figures:
    settings, source = job.section(Evaluate), ModelSource(job)
    examples = held_out(read_examples(job.project, job.inputs["dataset"]), settings.splits)
    records = [record for name in settings.checkpoints for record in _checkpoint(job, source, name, examples)]
    write_table(job.out, "completions", records)
    write_table(job.out, "latencies", measure_latency(job, source, examples))
    return {
        "examples": len(examples),
        "completions": len(records),
        "mean_tokens": sum(record["completion_tokens"] for record in records) / len(records),
        "truncated_rate": sum(record["truncated"] for record in records) / len(records),
        "engine": source.engine,
    }


def predict(engine: Engine, prompter: Prompter, batch: Sequence[Prompts], max_tokens: int) -> list[dict[str, Record]]:
    """Every mode of every example in one call, so that they share what they can."""
    forcing = prompter.forcing
    requests = {}
    for index, prompts in enumerate(batch):
        for mode, prompt in prompts.items():
            requests[index, mode] = Request(prompt, 0, *forcing.steer(mode))
            if mode != "direct":  # the forced skip gives `p_skip`, whether or not it is a mode to keep
                requests.setdefault((index, "skip"), Request(prompt, 0, forcing.skip))
    generations = dict(zip(requests, engine.generate(list(requests.values()), max_tokens, 0), strict=True))

    def record(index: int, mode: str, prompt: Prompt) -> Record:
        generation, p_skip = generations[index, mode], None
        if mode != "direct" and max_tokens >= forcing.decision.stop:
            p_skip = forcing.p_skip(generations[index, "skip"].forced_log_probs)
        text = prompter.decode(generation.ids)
        return {
            "completion": text,
            "truncated": generation.truncated,
            "prompt_tokens": len(prompt.ids),
            "completion_tokens": len(generation.ids),
            "thought_tokens": len(prompter.encode(thought_so_far(text))),
            "p_skip": p_skip,
            "frame": list(prompt.frame),
        }

    return [{mode: record(i, mode, prompt) for mode, prompt in prompts.items()} for i, prompts in enumerate(batch)]


def _checkpoint(job: Job, source: ModelSource, checkpoint: str, examples: list[Example]) -> list[Record]:
    """Shards are keyed by the weights, so arms share the completions of a checkpoint that they share."""
    settings, prompter = job.section(Evaluate), source.prompter
    wording = wording_of(job)
    keys, tasks = [], {}
    for example, prompt in zip(
        examples, held_out_prompts(prompter, examples, wording, settings.max_tokens), strict=True
    ):
        prompts: Prompts = dict.fromkeys(settings.modes, prompt)
        if checkpoint == "base" and settings.direct:
            prompts["direct"] = prompter.prompt(example, direct_prompt)
        keys.append(
            digest([image.stem for image in example.images], {m: (p.text, p.frame) for m, p in prompts.items()})
        )
        tasks[keys[-1]] = prompts
    room = Room.of((prompt for prompts in tasks.values() for prompt in prompts.values()), settings.max_tokens)
    identity = digest(source.identity(checkpoint), settings.engine, settings.max_tokens, job.params["version"])
    size = settings.batch_size if source.engine == "transformers" else REMOTE_SHARD
    start = functools.partial(_predictor, checkpoint=checkpoint, room=room)
    results = in_shards(job, checkpoint, job.project.cache / "predictions" / identity, tasks, start, size)
    return [
        {"checkpoint": checkpoint, "split": example.split, "mode": mode, "example_id": example.example_id, **record}
        for example, key in zip(examples, keys, strict=True)
        for mode, record in results[key].items()
    ]


@contextmanager
def _predictor(job: Job, checkpoint: str, room: Room) -> Iterator[Compute]:
    source = ModelSource(job.quiet())
    with open_engine(source, checkpoint, room) as engine:
        yield lambda batch: predict(engine, source.prompter, batch, job.section(Evaluate).max_tokens)
