"""The pass_rates stage: how often the base model is right when it is asked for the answer alone."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.dataset.examples import training_examples
from ton_pipeline.engines.opening import Room, open_engine
from ton_pipeline.execution.shards import Compute, in_shards
from ton_pipeline.experiment.schema import Scoring
from ton_pipeline.hashing import digest, seed_of
from ton_pipeline.job import Figures, Job
from ton_pipeline.modeling.sequences import Prompt, Request
from ton_pipeline.models.fit import answer_tokens
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.prompts import direct_prompt
from ton_pipeline.store.tables import Record, write_table

SHARD = {"vllm": 512, "server": 128, "transformers": 8}


def run(job: Job) -> Figures:
    source, scorer = ModelSource(job), Scorer(job.project, job.section(Scoring).tolerance)
    examples = sorted(training_examples(job), key=lambda example: example.images)
    length = answer_tokens(source.prompter, examples)
    prompts = {example.example_id: source.prompter.prompt(example, direct_prompt) for example in examples}
    tasks = {name: (name, p) for name, p in prompts.items() if len(p.ids) + length <= source.prompter.context}
    folder = job.project.cache / "pass_rates" / digest(source.identity(), job.params, length)
    start = functools.partial(_sampler, room=Room.of(prompts.values(), length), length=length)
    replies = in_shards(job, "examples", folder, tasks, start, SHARD[str(source.engine)])
    records: list[Record] = []
    for example in examples:
        frame, texts = prompts[example.example_id].frame, replies.get(example.example_id, [""])
        rate = fmean(
            scorer.score(example.kind, text, example.answer, frame, example.question)[1].correct for text in texts
        )
        records.append({"example_id": example.example_id, "pass_rate": rate})
    write_table(job.out, "pass_rates", records)
    return {"examples": len(records), "pass_rate": fmean(r["pass_rate"] for r in records), "engine": source.engine}


@contextmanager
def _sampler(job: Job, room: Room, length: int) -> Iterator[Compute]:
    source, samples = ModelSource(job.quiet()), job.params["pass_rates"]["samples"]
    with open_engine(source, "base", room) as engine:

        def sample(tasks: list[tuple[str, Prompt]]) -> list[list[str]]:
            requests = [Request(prompt, seed_of(name, n)) for name, prompt in tasks for n in range(samples)]
            texts = ["" if g.truncated else source.prompter.decode(g.ids) for g in engine.generate(requests, length, 1)]
            return [texts[start : start + samples] for start in range(0, len(texts), samples)]

        yield sample
