"""The sft stage: teaches the format of thoughts and skips."""

import math
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

from trl import SFTConfig

from ton_pipeline.answers.completion import read_completion, write_completion
from ton_pipeline.answers.scoring import answer_in_frame
from ton_pipeline.dataset.examples import training_examples
from ton_pipeline.engines.embedded import EmbeddedEngine
from ton_pipeline.engines.interface import Engine, Request
from ton_pipeline.engines.plain import PlainEngine
from ton_pipeline.errors import TonError
from ton_pipeline.experiment.schema import Sft, Tuning
from ton_pipeline.job import Figures, Job
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.models.packing import Row
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.prompts import template
from ton_pipeline.store.tables import Record, read_table, write_table
from ton_pipeline.training import setup
from ton_pipeline.training.sft_trainer import PackedSftTrainer
from ton_pipeline.training.stock import stock_sft_trainer

PROBES = 16


def run(job: Job) -> Figures:
    settings, tuning, seed, source = job.section(Sft), job.section(Tuning), job.params["seed"], ModelSource(job)
    rows, dropped, rejects = training_rows(job, source.prompter)
    write_table(job.out, "rejects", rejects)
    steps = settings.steps or math.ceil(settings.epochs * len(rows) / settings.batch_size)
    order = setup.schedule(len(rows), steps, settings.batch_size, seed)

    def describe(step: int) -> Record:
        batch = order[(step - 1) * settings.batch_size : step * settings.batch_size]
        return {"skip_rate": fmean(dropped[i] for i in batch), "mean_tokens": fmean(len(rows[i][1]) for i in batch)}

    model, engine = setup.trainable_model(source, "base", tuning, seed), None
    log = setup.StepLog(job, "sft", describe)
    with tempfile.TemporaryDirectory() as scratch:
        args = sft_config(settings, steps, setup.arguments(Path(scratch), seed, source.precision))
        if source.prompter.family:
            packed = source.packed(model, train_vision=tuning.vision)
            trainer, engine = PackedSftTrainer(model, packed, rows, order, args), EmbeddedEngine(packed)
        else:
            trainer = stock_sft_trainer(model, source.prompter, rows, order, args)
        setup.train_and_save(trainer, log, source)
    with setup.generating(model), trainer.accelerator.autocast():
        format_rate = _format_rate(engine or PlainEngine(model, source.prompter), source.prompter, rows)
    last_loss = fmean(record["loss"] for record in log.records[-10:])
    return {
        "steps": steps,
        "examples": len(rows),
        "rejected": len(rejects),
        "loss": last_loss,
        "format_rate": format_rate,
    }


def sft_config(settings: Sft, steps: int, shared: dict[str, Any]) -> SFTConfig:
    per_pass, passes = setup.split_batch(settings.batch_size, settings.examples_per_pass)
    assert settings.learning_rate is not None
    return SFTConfig(
        **shared,
        max_steps=steps,
        per_device_train_batch_size=per_pass,
        gradient_accumulation_steps=passes,
        learning_rate=settings.learning_rate,
        lr_scheduler_type="cosine",
        warmup_steps=steps // 10,
        max_length=None,
        completion_only_loss=True,
        train_sampling_strategy="sequential",
    )


def training_rows(job: Job, prompter: Prompter) -> tuple[list[Row], list[bool], list[Record]]:
    """The prompt and target of each example, whether it is a skip, and the examples that are too long."""
    limit = min(job.section(Sft).max_tokens, prompter.config.get_text_config().max_position_embeddings)
    examples = {example.example_id: example for example in training_examples(job)}
    wording = template(job.project, job.params["prompt"]["template"])
    rows, dropped, rejects = [], [], []
    for record in read_table(job.inputs["corpus"], "corpus"):
        example = examples[record["example_id"]]
        prompt = prompter.prompt(example, wording)
        completion = write_completion(record["thought"], answer_in_frame(example.kind, example.answer, prompt.frame))
        prompter.refuse_control_tokens(completion, example)
        target = prompter.target(completion)
        if (length := len(prompt.ids) + len(target)) > limit:
            rejects.append({"source_row": example.example_id, "reason": f"{length} tokens, over the limit of {limit}"})
        else:
            rows.append((prompt, target))
            dropped.append(record["dropped"])
    if rejects:
        message = (
            f"{len(rejects)} of {len(rejects) + len(rows)} examples are over {limit} tokens and stay out of SFT, "
            "which tilts it towards skips. Raise `sft.max_tokens` or lower `image.max_pixels`."
        )
        if len(rejects) > len(rows):
            raise TonError(message)
        job.warn(message)
    return rows, dropped, rejects


def _format_rate(engine: Engine, prompter: Prompter, rows: list[Row]) -> float:
    """How often the trained model is well-formed, decoding greedily on a few of its training prompts."""
    probes = rows[:: max(1, len(rows) // PROBES)][:PROBES]
    room = 2 * max(len(target) for _, target in rows)
    generations = engine.generate([Request(prompt) for prompt, _ in probes], room, 0)
    return fmean(read_completion(prompter.decode(generation.ids)).format_ok for generation in generations)
