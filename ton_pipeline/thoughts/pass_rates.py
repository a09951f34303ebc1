"""The pass_rates stage: how often the base model is right when it is asked for the answer alone."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

from ton_pipeline.answers.prompts import direct_prompt
from ton_pipeline.data.examples import training_examples
from ton_pipeline.engines.completions import prompt_key
from ton_pipeline.engines.factory import RequestLimits, open_engine
from ton_pipeline.hashing import digest, seed_of
from ton_pipeline.models.context import answer_tokens
from ton_pipeline.models.forcing import Unthinking
from ton_pipeline.packed.sequences import Prompt, Request
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.store.tables import Record
from ton_pipeline.runtime.workers.shards import Compute, in_shards
from ton_pipeline.stages.inputs import model_of, scorer_of
from ton_pipeline.stages.pass_rates import PASS_RATES, SHARD, PassRatesParams


def run(job: Job[PassRatesParams]) -> Metrics:
    source = model_of(job)
    scorer = scorer_of(source, job.params.scoring)
    examples = sorted(training_examples(job), key=lambda example: example.images)
    length = answer_tokens(source.prompter, examples)
    prompts = {example.example_id: source.prompter.prompt(example, direct_prompt) for example in examples}
    keys = {name: digest(name, prompt_key(prompt)) for name, prompt in prompts.items()}
    tasks = {keys[name]: (name, p) for name, p in prompts.items() if len(p.ids) + length <= source.prompter.context}
    folder = job.project.cache / "pass_rates" / digest(job.params.keyed(), length)
    limits = RequestLimits.of(prompts.values(), length + len(source.prompter.no_thought))
    start = functools.partial(_sampler, limits=limits, length=length)
    replies = in_shards(job, "examples", folder, tasks, start, SHARD[str(source.engine)])
    records: list[Record] = []
    for example in examples:
        frame, texts = prompts[example.example_id].frame, replies.get(keys[example.example_id], [""])
        rate = fmean(
            scorer.score(example.kind, text, example.answer, frame, example.question)[1].correct for text in texts
        )
        records.append({"example_id": example.example_id, "pass_rate": rate})
    PASS_RATES.write(job.out, records)
    return {"examples": len(records), "pass_rate": fmean(r["pass_rate"] for r in records), "engine": source.engine}


@contextmanager
def _sampler(job: Job[PassRatesParams], limits: RequestLimits, length: int) -> Iterator[Compute]:
    source, samples = model_of(job.quiet()), job.params.pass_rates.samples
    with open_engine(source, job.placement, "base", limits) as opened:
        engine = Unthinking(opened, source.prompter)

        def sample(tasks: list[tuple[str, Prompt]]) -> list[list[str]]:
            requests = [Request(prompt, seed_of(name, n)) for name, prompt in tasks for n in range(samples)]
            texts = ["" if g.truncated else source.prompter.decode(g.ids) for g in engine.generate(requests, length, 1)]
            return [texts[start : start + samples] for start in range(0, len(texts), samples)]

        yield sample
