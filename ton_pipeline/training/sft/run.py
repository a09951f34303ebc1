"""Runs SFT on a corpus, and the second phase that teaches the skip."""

import gc
import math
from collections.abc import Callable
from statistics import fmean
from typing import Any

from trl import SFTConfig

from ton_pipeline.answers.rewards import Reward
from ton_pipeline.answers.scoring import Scorer, read
from ton_pipeline.engines.factory import local_engine
from ton_pipeline.models import token_rows
from ton_pipeline.models.loading import Checkpoint
from ton_pipeline.packed.model import PackedModel
from ton_pipeline.packed.sequences import Request
from ton_pipeline.runtime.store.tables import Record
from ton_pipeline.training import loop, ranks, weights
from ton_pipeline.training.own_engine import own_engine
from ton_pipeline.training.resume import Checkpoints
from ton_pipeline.training.run import TrainingRun
from ton_pipeline.training.settings import Sft
from ton_pipeline.training.sft.skip_trainer import SkipTrainer, reference_log_probs
from ton_pipeline.training.sft.stock import stock_sft_trainer
from ton_pipeline.training.sft.targets import Target
from ton_pipeline.training.sft.trainer import PackedSftTrainer
from ton_pipeline.training.validation import Validator, validation_tasks

PROBES = 16
"""The prompts on which the trained model's format is checked."""

MakeTrainer = Callable[[Any, PackedModel | None, list[int], SFTConfig], Any]
"""From the model, its fast path if any, the target at each place that remains in the run, and TRL's arguments."""


def train_sft(run: TrainingRun, settings: Sft, targets: list[Target], scorer: Scorer) -> Record:
    """Trains by cross-entropy on each target, and returns the stage's metrics."""
    prompter, rows = run.source.prompter, [(target.prompt, target.ids) for target in targets]

    def trainer(model: Any, packed: PackedModel | None, order: list[int], args: SFTConfig) -> Any:
        if not packed:
            return stock_sft_trainer(model, prompter, rows, order, args)
        if run.tuning.method == "lora" and (tags := prompter.untrained_tags):
            token_rows.train(packed.model, tags)
        if run.sharded:
            weights.shard(packed)
        return PackedSftTrainer(model, packed, prompter, rows, order, args)

    return _train(run, settings, targets, scorer, [float(target.dropped) for target in targets], trainer)


def train_skip(
    run: TrainingRun, settings: Sft, targets: list[Target], scorer: Scorer, rates: dict[str, float], beta: float
) -> Record:
    """Teaches the skip to a model that always thinks. `rates` has the weight of each example's skip."""

    def trainer(model: Any, packed: PackedModel | None, order: list[int], args: SFTConfig) -> Any:
        runnable, scheduled = packed or run.source.runnable(model), [targets[index] for index in order]
        reference = reference_log_probs(runnable, model, scheduled, args)
        if packed and run.sharded:
            weights.shard(packed)
        return SkipTrainer(model, runnable, run.source.prompter, scheduled, args, reference, rates, beta)

    return _train(run, settings, targets, scorer, [rates[target.example_id] for target in targets], trainer)


def _train(
    run: TrainingRun, settings: Sft, targets: list[Target], scorer: Scorer, skips: list[float], make: MakeTrainer
) -> Record:
    """`skips` has the share of each target that is taught as a skip."""
    source, size, shared = run.source, settings.batch_size, loop.join(run)
    steps = settings.steps or math.ceil(settings.epochs * len(targets) / size)
    prompts, longest = [target.prompt for target in targets], max(len(target.ids) for target in targets)
    per_pass, room = run.micro_batch(settings.examples_per_pass, prompts, longest), 2 * longest
    args = sft_config(settings.model_copy(update={"examples_per_pass": per_pass}), steps, shared)
    checkpoints, order = Checkpoints(run), loop.schedule(len(targets), steps, size, run.seed)

    def describe(step: int) -> Record:
        batch = order[(step - 1) * size : step * size]
        tokens = (skips[i] * len(targets[i].skip_ids) + (1 - skips[i]) * len(targets[i].ids) for i in batch)
        return {"skip_rate": fmean(skips[i] for i in batch), "mean_tokens": fmean(tokens)}

    model = weights.trainable_model(source, run.start, run.tuning, run.seed)
    packed = source.packed(model, run.start, train_vision=run.tuning.vision) if source.prompter.family else None
    trainer, validator = make(model, packed, order[checkpoints.step * size :], args), None
    if held_out := validation_tasks(run, room):
        shares = {"think": 1 - fmean(skips), "skip": fmean(skips)}
        validator = Validator(
            checkpoints, own_engine(run, model, packed), held_out, Reward(scorer), shares, room, PROBES
        )
    validated = loop.train_and_save(trainer, checkpoints, describe, validator)
    if ranks.own():
        return {}
    kept_steps = checkpoints.records["steps"][: validated.get("kept_step")]
    del model, packed, trainer, validator, checkpoints
    gc.collect()  # the trainer's memory is needed to load the saved model
    return {
        "steps": steps,
        "examples": len(targets),
        "loss": fmean(record["loss"] for record in kept_steps[-10:]),
        **validated,
        "format_rate": _format_rate(run, targets, room),
        **source.block_metric,
    }


def sft_config(settings: Sft, steps: int, shared: dict[str, Any]) -> SFTConfig:
    micro_batch, accumulated = loop.split_batch(settings.batch_size, settings.examples_per_pass)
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


def _format_rate(run: TrainingRun, targets: list[Target], max_tokens: int) -> float:
    """How often the saved model is well-formed, decoding greedily on a few of its training prompts."""
    source, prompter = run.source, run.source.prompter
    source.checkpoints["saved"] = Checkpoint(run.out / "model", None, run.tuning.vision, run.tuning.bits == 4, True)
    requests = [Request(target.prompt) for target in targets[:: max(1, len(targets) // PROBES)][:PROBES]]
    generations = local_engine(source, "saved").generate(requests, max_tokens, 0)
    return fmean(read(prompter.decode(each.ids), native=prompter.native).format_ok for each in generations)
