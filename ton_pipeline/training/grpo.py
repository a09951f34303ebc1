"""The grpo stage: the model learns from rewards when to skip."""

import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

from trl import GRPOConfig

from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.dataset.examples import training_examples
from ton_pipeline.errors import TonError
from ton_pipeline.experiment.schema import Grpo, Scoring, Tuning
from ton_pipeline.job import Figures, Job
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.prompts import template
from ton_pipeline.store.files import read_json
from ton_pipeline.store.tables import write_table
from ton_pipeline.training import setup
from ton_pipeline.training.groups import Judge, Task
from ton_pipeline.training.grpo_trainer import PackedGrpoTrainer
from ton_pipeline.training.stock import stock_grpo_trainer


def run(job: Job) -> Figures:
    settings, tuning, seed, source = job.section(Grpo), job.section(Tuning), job.params["seed"], ModelSource(job)
    start = "sft" if "sft" in job.inputs else "base"
    examples = training_examples(job)
    _refuse_hopeless(job, settings, len(examples))
    order = setup.schedule(len(examples), settings.steps, settings.prompts_per_step, seed)
    wording = template(job.project, job.params["prompt"]["template"])
    places = {row: place for place, row in enumerate(dict.fromkeys(order))}
    tasks = [Task(examples[row], source.prompter.prompt(examples[row], wording)) for row in places]
    order = [places[row] for row in order]

    judge = Judge(settings, Scorer(job.project, job.section(Scoring).tolerance), source.prompter)
    model, log = setup.trainable_model(source, start, tuning, seed), setup.StepLog(job, "grpo", judge.describe)
    with tempfile.TemporaryDirectory() as scratch:
        args = grpo_config(settings, setup.arguments(Path(scratch), seed, source.precision))
        if source.prompter.family:
            packed = source.packed(model, start, train_vision=tuning.vision)
            trainer = PackedGrpoTrainer(model, packed, tasks, order, args, judge)
        else:
            trainer = stock_grpo_trainer(model, source.prompter, tasks, order, args, judge)
        setup.train_and_save(trainer, log, source)
    write_table(job.out, "rollouts", judge.rollouts())

    if fmean(record["flat_group_rate"] for record in log.records) > 0.9:
        job.warn(
            "Over 90% of GRPO's groups had no reward spread, so it had little to learn from. The task may be too easy "
            "or too hard for this model, `grpo.temperature` too low, or `grpo.max_tokens` too short."
        )
    last = log.records[-max(1, settings.steps // 10) :]
    names = ("reward", "accuracy", "skip_rate", "mean_tokens", "format_rate")
    return {"steps": settings.steps, **{name: fmean(record[name] for record in last) for name in names}}


def grpo_config(settings: Grpo, shared: dict[str, Any]) -> GRPOConfig:
    """The paper's loss. TRL's defaults differ in `loss_type`, `beta` and the KL's bias correction."""
    per_pass, passes = setup.split_batch(settings.prompts_per_step, settings.prompts_per_pass)
    assert settings.learning_rate is not None
    return GRPOConfig(
        **shared,
        max_steps=settings.steps,
        per_device_train_batch_size=per_pass * settings.generations,
        gradient_accumulation_steps=passes,
        num_generations=settings.generations,
        learning_rate=settings.learning_rate,
        lr_scheduler_type="constant",
        loss_type="grpo",
        beta=settings.beta,
        use_bias_correction_kl=False,
        scale_rewards="group" if settings.scale_rewards else "none",
        max_completion_length=settings.max_tokens,
        temperature=settings.temperature,
        top_k=0,
        top_p=1.0,
        repetition_penalty=1.0,
        disable_dropout=True,
        shuffle_dataset=False,
    )


def _refuse_hopeless(job: Job, settings: Grpo, examples: int) -> None:
    if examples < settings.prompts_per_step:
        raise TonError(
            f"grpo.prompts_per_step is {settings.prompts_per_step}, but there are only {examples} training examples. "
            "Lower it or add examples."
        )
    if "sft" in job.inputs:
        rate = read_json(job.inputs["sft"] / "manifest.json")["figures"]["format_rate"]
        if rate < settings.min_format_rate:
            raise TonError(
                f"The SFT model is well-formed on {rate:.0%} of its probes, so GRPO would find no format to reward. "
                "Raise `sft.epochs` or `sft.learning_rate`, or set `grpo.min_format_rate: 0` to go on regardless."
            )
