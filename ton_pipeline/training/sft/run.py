"""The sft stage: teaches the format of thoughts and skips."""

import gc
import math
from statistics import fmean
from typing import Any

from trl import SFTConfig

from ton_pipeline.answers.rewards import Reward
from ton_pipeline.answers.scoring import answer_in_frame, read
from ton_pipeline.data.examples import training_examples
from ton_pipeline.data.schema import REJECTS
from ton_pipeline.engines.factory import local_engine
from ton_pipeline.errors import TonError
from ton_pipeline.models import token_rows
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.packing import Row
from ton_pipeline.packed.sequences import Request
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.params import edited
from ton_pipeline.runtime.store.files import read_json
from ton_pipeline.runtime.store.tables import Record
from ton_pipeline.stages.corpus import CORPUS
from ton_pipeline.stages.inputs import checkpoint_of, model_of, scorer_of, wording_of
from ton_pipeline.stages.sft import SftParams
from ton_pipeline.stages.thoughts import STYLE
from ton_pipeline.training import loop as training
from ton_pipeline.training import ranks, weights
from ton_pipeline.training.grpo.settings import Grpo
from ton_pipeline.training.own_engine import own_engine
from ton_pipeline.training.resume import Checkpoints
from ton_pipeline.training.settings import Sft
from ton_pipeline.training.sft.stock import stock_sft_trainer
from ton_pipeline.training.sft.trainer import PackedSftTrainer
from ton_pipeline.training.validation import Objective, Validator, validation_tasks

PROBES = 16


def run(job: Job[SftParams]) -> Metrics:
    settings, source, shared = job.params.sft, model_of(job), training.join(job)
    rows, dropped, rejects = training_rows(job, source.prompter)
    steps = settings.steps or math.ceil(settings.epochs * len(rows) / settings.batch_size)
    prompts, longest = [prompt for prompt, _ in rows], max(len(target) for _, target in rows)
    settings = edited(settings, {"examples_per_pass": training.micro_batch(job, source, prompts, longest)})
    records, validated = _train(job, source, rows, dropped, sft_config(settings, steps, shared))
    if ranks.own():
        return {}
    REJECTS.write(job.out, rejects)
    source.checkpoints["sft"] = checkpoint_of(job.out, None, job.params.tuning)
    gc.collect()  # the trainer's memory is needed for the probe
    return {
        "steps": steps,
        "examples": len(rows),
        "rejected": len(rejects),
        "loss": fmean(record["loss"] for record in records[: validated.get("kept_step")][-10:]),
        **validated,
        "format_rate": _format_rate(source, rows),
        **source.block_metric,
    }


def _train(
    job: Job[SftParams], source: ModelSource, rows: list[Row], dropped: list[bool], args: SFTConfig
) -> tuple[list[Record], Metrics]:
    checkpoints = Checkpoints(job)
    size, tuning = job.params.sft.batch_size, job.params.tuning
    order = training.schedule(len(rows), args.max_steps, size, args.seed)

    def describe(step: int) -> Record:
        batch = order[(step - 1) * size : step * size]
        return {"skip_rate": fmean(dropped[i] for i in batch), "mean_tokens": fmean(len(rows[i][1]) for i in batch)}

    model, remaining = weights.trainable_model(source, "base", tuning, args.seed), order[checkpoints.step * size :]
    packed = source.packed(model, train_vision=tuning.vision) if source.prompter.family else None
    if packed and tuning.method == "lora" and (tags := source.prompter.untrained_tags):
        token_rows.train(packed.model, tags)
    validator = None
    if job.params.scoring and (held_out := validation_tasks(job, source.prompter, _room(rows))):
        reward, skips = Reward(Grpo(), scorer_of(source, job.params.scoring)), fmean(dropped)
        engine, objective = (
            own_engine(job, source, "base", model, packed),
            Objective(reward, {"think": 1 - skips, "skip": skips}),
        )
        validator = Validator(checkpoints, source.prompter, engine, held_out, objective, _room(rows), PROBES)
    if packed:
        if training.shards(job):
            weights.shard(packed)
        trainer = PackedSftTrainer(model, packed, source.prompter, rows, remaining, args)
    else:
        trainer = stock_sft_trainer(model, source.prompter, rows, remaining, args)
    validated = training.train_and_save(trainer, source, checkpoints, describe, validator)
    return checkpoints.records["steps"], validated


def sft_config(settings: Sft, steps: int, shared: dict[str, Any]) -> SFTConfig:
    micro_batch, accumulated = training.split_batch(settings.batch_size, settings.examples_per_pass)
    ours = {
        "max_steps": steps,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": accumulated,
        "learning_rate": settings.learning_rate,
        "lr_scheduler_type": "cosine",
        "warmup_steps": steps // 10,
        "max_length": None,
        "completion_only_loss": True,
        "train_sampling_strategy": "sequential",
    }
    return SFTConfig(**shared | ours | settings.trl.model_dump(exclude_none=True))


def training_rows(job: Job[SftParams], prompter: Prompter) -> tuple[list[Row], list[bool], list[Record]]:
    """The prompt and target of each example, whether it is a skip, and the examples that are too long."""
    limit = min(job.params.sft.max_tokens, prompter.context)
    examples = {example.example_id: example for example in training_examples(job)}
    wording, style = wording_of(job), read_json(job.inputs["corpus"].folder / STYLE, "plain")
    rows, dropped, rejects = [], [], []
    for record in CORPUS.read(job.inputs["corpus"]):
        example = examples[record["example_id"]]
        prompt = prompter.prompt(example, wording)
        answer = answer_in_frame(example.kind, example.answer, prompt.frame)
        prompter.refuse_control_tokens(f"{record['thought']} {answer}", example)
        target = prompter.target(prompter.completion(record["thought"], answer, style))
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


def _room(rows: list[Row]) -> int:
    """The tokens that the model may write."""
    return 2 * max(len(target) for _, target in rows)


def _format_rate(source: ModelSource, rows: list[Row]) -> float:
    """How often the saved model is well-formed, decoding greedily on a few of its training prompts."""
    engine, prompter = local_engine(source, "sft"), source.prompter
    probes = rows[:: max(1, len(rows) // PROBES)][:PROBES]
    generations = engine.generate([Request(prompt) for prompt, _ in probes], _room(rows), 0)
    return fmean(read(prompter.decode(each.ids), native=prompter.native).format_ok for each in generations)
