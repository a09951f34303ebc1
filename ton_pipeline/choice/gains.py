"""The gains stage: the model after GRPO answers a sample twice, forced to think and forced to skip."""

from statistics import fmean

from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.dataset.examples import Example, read_examples
from ton_pipeline.errors import TonError
from ton_pipeline.evaluation.predictions import complete
from ton_pipeline.experiment.schema import Choice, Grpo, Scoring
from ton_pipeline.hashing import draw
from ton_pipeline.job import Figures, Job
from ton_pipeline.models.fit import training_prompts
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.prompts import wording_of
from ton_pipeline.store.tables import Record, write_table
from ton_pipeline.training.rewards import Reward

MODES = ("think", "skip")


def run(job: Job) -> Figures:
    grpo, source = job.section(Grpo), ModelSource(job)
    examples = read_examples(job.project, job.inputs["dataset"])
    training, validation = (_sample(job, examples, split) for split in ("train", "validation"))
    prompts = training_prompts(source.prompter, training + validation, wording_of(job), grpo.max_tokens)
    training, validation = ([e for e in part if e.example_id in prompts] for part in (training, validation))
    if not validation:
        if len(training) < 2:
            raise TonError("Training the choice takes at least two examples. Add some, or raise `choice.examples`.")
        kept = len(training) - max(1, len(training) // 5)
        training, validation = training[:kept], training[kept:]

    sample, held_out = training + validation, {example.example_id for example in validation}
    asked = [dict.fromkeys(MODES, prompts[example.example_id]) for example in sample]
    replies = complete(job, source, "grpo", asked, grpo.max_tokens, job.placement["batch_size"])
    reward = Reward(grpo, Scorer(job.project, job.section(Scoring).tolerance))
    records = []
    for example, reply in zip(sample, replies, strict=True):
        record: Record = {"example_id": example.example_id, "held_out": example.example_id in held_out}
        for mode in MODES:
            scored = reward(example, reply[mode]["completion"], prompts[example.example_id].frame)
            record |= {
                f"{mode}_completion": reply[mode]["completion"],
                f"{mode}_reward": scored["reward"],
                f"{mode}_correct": scored["correct"],
                f"{mode}_tokens": reply[mode]["completion_tokens"],
            }
        records.append(record)
    write_table(job.out, "gains", records)
    return {
        "examples": len(records),
        "held_out": len(held_out),
        **{f"{mode}_accuracy": fmean(record[f"{mode}_correct"] for record in records) for mode in MODES},
        "engine": source.engine,
    }


def _sample(job: Job, examples: list[Example], split: str) -> list[Example]:
    """Questions on one image stay together, so that they share its prefill and a held-out part has other images."""
    pool = [example for example in examples if example.split == split]
    pool.sort(key=lambda example: draw("gains", job.params["seed"], example.images[0].stem))
    return pool[: job.section(Choice).examples]
