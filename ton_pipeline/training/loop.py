"""What SFT and GRPO share: TRL's arguments, the order of examples and the run itself."""

import random
from collections.abc import Callable
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from transformers import PrinterCallback

from ton_pipeline.capacity import sizing
from ton_pipeline.models.loading import ModelSource, device
from ton_pipeline.packed.sequences import Prompt
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.store.tables import Record
from ton_pipeline.training import ranks
from ton_pipeline.training.optimizer import KahanAdamW
from ton_pipeline.training.resume import Checkpoints
from ton_pipeline.training.step_log import StepLog
from ton_pipeline.training.tables import STEPS, TIMINGS, TrainingParams, tracker_folder
from ton_pipeline.training.validation import Validator
from ton_pipeline.training.weights import save_weights


def arguments(scratch: Path, seed: int, precision: str, *, sharded: bool = False) -> dict[str, Any]:
    cpu = device().type == "cpu"
    return {
        "output_dir": str(scratch),
        "seed": seed,
        "use_cpu": cpu,
        "bf16": precision == "bfloat16",
        "activation_checkpointing": not cpu,  # a CPU is short of time, a GPU of memory
        # Under FSDP, gradients that waited for the step's last pass would be whole on every rank.
        "accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": sharded}},
        "dataloader_pin_memory": False,
        "ddp_find_unused_parameters": False,
        "disable_tqdm": True,
        "logging_nan_inf_filter": False,
        "logging_steps": 1,
        "remove_unused_columns": False,
        "report_to": "none",
        "save_strategy": "no",
    }


def join(job: Job[TrainingParams]) -> dict[str, Any]:
    """Joins the other ranks, and returns TRL's arguments for this job."""
    PartialState(cpu=device().type == "cpu", timeout=ranks.PATIENCE)
    folder = tracker_folder(job.project, job.asset, job.key)
    shared = arguments(folder, job.params.seed, job.params.precision, sharded=shards(job))
    return shared | {"run_name": job.asset, "report_to": job.placement.report_to or "none"}


def shards(job: Job[Any]) -> bool:
    return job.placement.execution.strategy == "fsdp" and ranks.count() > 1


def split_batch(size: int, most: int) -> tuple[int, int]:
    """The largest micro-batch of at most `most` that divides a rank's share of the batch, and how many there are."""
    share = size // ranks.count()
    micro = max(n for n in range(1, min(share, most) + 1) if share % n == 0)
    return micro, share // micro


def micro_batch(job: Job[TrainingParams], source: ModelSource, prompts: list[Prompt], target_tokens: int = 0) -> int:
    """The experiment's, unless it leaves the size to a GPU. Then the most that fit on every rank."""
    card, footprint = sizing.card_bytes(), job.stage.footprint(job.params)
    assert footprint and footprint.steps
    if not card or not source.prompter.family or not footprint.steps.fit_micro_batch:
        return footprint.steps.micro_batch
    return min(ranks.gather(sizing.Sizing.on_this_gpu(job, source, prompts, target_tokens).micro_batch(card)))


def schedule(examples: int, steps: int, per_step: int, seed: int) -> list[int]:
    """The example at each place of the run. Epochs follow each other without a gap, so none drops its last rows."""
    epochs = (random.Random(f"{seed}/{epoch}").sample(range(examples), examples) for epoch in count())
    return list(islice((index for epoch in epochs for index in epoch), steps * per_step))


def train_and_save(
    trainer: Any,
    source: ModelSource,
    checkpoints: Checkpoints,
    describe: Callable[[int], Record],
    validator: Validator | None = None,
    end_state: Path | None = None,
) -> Metrics:
    """Returns what validation found."""
    job, records = checkpoints.job, checkpoints.records["steps"]
    checkpoints.trainer = trainer
    trainer.remove_callback(PrinterCallback)
    trainer.callback_handler.callbacks[:0] = filter(None, [StepLog(job, describe, checkpoints.records), validator])
    trainer.add_callback(checkpoints)
    if any(weight.requires_grad and weight.dtype == torch.bfloat16 for weight in trainer.model.parameters()):
        args = trainer.args
        options = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        trainer.optimizer_cls_and_kwargs = KahanAdamW, options
    trainer.train()
    if end_state:  # before the last validation, which a longer run would not make at this step
        checkpoints.save(len(records), end_state)
    validated = validator.finish(len(records)) if validator else {}
    save_weights(trainer.model, job.out / "model")
    if ranks.own() == 0:
        source.prompter.processor.save_pretrained(job.out / "model")
        STEPS.write(job.out, records)
        TIMINGS.write(job.out, records)
    return validated
