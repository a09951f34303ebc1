"""The predictions stage: greedy completions of each checkpoint on the held-out splits."""

from ton_pipeline.answers.prompts import direct_prompt
from ton_pipeline.data.examples import held_out, read_examples
from ton_pipeline.engines.completions import Prompts, complete
from ton_pipeline.engines.factory import one_vllm
from ton_pipeline.engines.latency import measure_latency
from ton_pipeline.example import Example
from ton_pipeline.models.context import held_out_prompts
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.store.tables import Record
from ton_pipeline.stages.inputs import model_of, wording_of
from ton_pipeline.stages.predictions import COMPLETIONS, LATENCIES, PredictionsParams


def run(job: Job[PredictionsParams]) -> Metrics:
    settings, source = job.params.evaluate, model_of(job)
    examples = held_out(read_examples(job.project, job.inputs["dataset"]), settings.splits)
    with one_vllm():
        records = [record for name in settings.checkpoints for record in _checkpoint(job, source, name, examples)]
        LATENCIES.write(job.out, measure_latency(job, source, examples))
    COMPLETIONS.write(job.out, records)
    return {
        "examples": len(examples),
        "completions": len(records),
        "mean_tokens": sum(record["completion_tokens"] for record in records) / len(records),
        "truncated_rate": sum(record["truncated"] for record in records) / len(records),
        "engine": source.engine,
        **source.block_metric,
    }


def _checkpoint(
    job: Job[PredictionsParams], source: ModelSource, checkpoint: str, examples: list[Example]
) -> list[Record]:
    settings, prompter = job.params.evaluate, source.prompter
    prompts = held_out_prompts(prompter, examples, wording_of(job), settings.max_tokens)
    asked: list[Prompts] = [dict.fromkeys(settings.modes, prompt) for prompt in prompts]
    if checkpoint == "base" and settings.direct and not prompter.native:
        for example, modes in zip(examples, asked, strict=True):
            modes["direct"] = prompter.prompt(example, direct_prompt)
    replies = complete(job, source, checkpoint, asked, settings.max_tokens, settings.batch_size)
    return [
        {"checkpoint": checkpoint, "split": example.split, "mode": mode, "example_id": example.example_id, **record}
        for example, reply in zip(examples, replies, strict=True)
        for mode, record in reply.items()
    ]
