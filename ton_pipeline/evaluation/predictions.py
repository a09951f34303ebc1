"""The predictions stage: greedy completions of each checkpoint on the held-out splits."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ton_pipeline.answers.completion import thought_so_far
from ton_pipeline.dataset.examples import Example, held_out, read_examples
from ton_pipeline.engines.opening import Room, open_engine
from ton_pipeline.evaluation.latency import measure_latency
from ton_pipeline.execution.shards import Compute, in_shards
from ton_pipeline.experiment.schema import Evaluate
from ton_pipeline.hashing import digest
from ton_pipeline.job import Figures, Job
from ton_pipeline.modeling.sequences import Engine, Prompt, Request
from ton_pipeline.models.fit import held_out_prompts
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.models.prompter import Prompter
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


def complete(
    job: Job, source: ModelSource, checkpoint: str, asked: Sequence[Prompts], max_tokens: int, batch_size: int
) -> list[dict[str, Record]]:
    """`predict` on the job's engine. Shards are keyed by the weights, so arms that share a checkpoint share them."""
    keys = [
        digest(
            [image.stem for image in next(iter(prompts.values())).images],
            {mode: (prompt.text, prompt.frame) for mode, prompt in prompts.items()},
        )
        for prompts in asked
    ]
    room = Room.of((prompt for prompts in asked for prompt in prompts.values()), max_tokens)
    identity = digest(source.identity(checkpoint), job.engine, max_tokens, job.params["version"])
    size = batch_size if source.engine == "transformers" else REMOTE_SHARD
    start = functools.partial(_predictor, checkpoint=checkpoint, room=room, max_tokens=max_tokens)
    folder, tasks = job.project.cache / "predictions" / identity, dict(zip(keys, asked, strict=True))
    results = in_shards(job, checkpoint, folder, tasks, start, size)
    return [results[key] for key in keys]


def _checkpoint(job: Job, source: ModelSource, checkpoint: str, examples: list[Example]) -> list[Record]:
    settings, prompter = job.section(Evaluate), source.prompter
    prompts = held_out_prompts(prompter, examples, wording_of(job), settings.max_tokens)
    asked: list[Prompts] = [dict.fromkeys(settings.modes, prompt) for prompt in prompts]
    if checkpoint == "base" and settings.direct:
        for example, modes in zip(examples, asked, strict=True):
            modes["direct"] = prompter.prompt(example, direct_prompt)
    replies = complete(job, source, checkpoint, asked, settings.max_tokens, settings.batch_size)
    return [
        {"checkpoint": checkpoint, "split": example.split, "mode": mode, "example_id": example.example_id, **record}
        for example, reply in zip(examples, replies, strict=True)
        for mode, record in reply.items()
    ]


@contextmanager
def _predictor(job: Job, checkpoint: str, room: Room, max_tokens: int) -> Iterator[Compute]:
    source = ModelSource(job.quiet())
    with open_engine(source, checkpoint, room) as engine:
        yield lambda batch: predict(engine, source.prompter, batch, max_tokens)
