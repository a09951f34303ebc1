"""The training loop of SFT and GRPO: TRL's arguments, the order of examples, and saving the result."""

import random
from collections.abc import Callable
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from transformers import PrinterCallback

from ton_pipeline.models.loading import device
from ton_pipeline.runtime.store.tables import Record
from ton_pipeline.training import ranks
from ton_pipeline.training.optimizer import KahanAdamW
from ton_pipeline.training.resume import Checkpoints
from ton_pipeline.training.run import TrainingRun
from ton_pipeline.training.step_log import StepLog
from ton_pipeline.training.tables import STEPS, TIMINGS, tracker_folder
from ton_pipeline.training.validation import Validator
from ton_pipeline.training.weights import save_weights


def arguments(scratch: Path, seed: int, precision: str, *, sharded: bool = False) -> dict[str, Any]:
    """The arguments of TRL that SFT and GRPO share."""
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


def join(run: TrainingRun) -> dict[str, Any]:
    """Joins the other ranks, and returns TRL's arguments for this run."""
    PartialState(cpu=device().type == "cpu", timeout=ranks.PATIENCE)
    folder = tracker_folder(run.project, run.asset, run.key)
    shared = arguments(folder, run.seed, run.source.params.precision, sharded=run.sharded)
    return shared | {"run_name": run.asset, "report_to": run.placement.report_to or "none"}


def split_batch(size: int, most: int) -> tuple[int, int]:
    """The largest micro-batch of at most `most` that divides a rank's share of the batch, and how many there are."""
    share = size // ranks.count()
    micro = max(n for n in range(1, min(share, most) + 1) if share % n == 0)
    return micro, share // micro


def schedule(examples: int, steps: int, per_step: int, seed: int) -> list[int]:
    """The example at each place of the run. Epochs follow each other without a gap, so none drops its last rows."""
    epochs = (random.Random(f"{seed}/{epoch}").sample(range(examples), examples) for epoch in count())
    return list(islice((index for epoch in epochs for index in epoch), steps * per_step))


def train_and_save(
    trainer: Any,
    checkpoints: Checkpoints,
    describe: Callable[[int], Record],
    validator: Validator | None = None,
    end_state: Path | None = None,
) -> Record:
    """Runs the trainer, and writes the model and its tables. It returns the metrics of validation, if any."""
    run, records = checkpoints.run, checkpoints.records["steps"]
    checkpoints.trainer = trainer
    trainer.remove_callback(PrinterCallback)
    trainer.callback_handler.callbacks[:0] = filter(None, [StepLog(run, describe, checkpoints.records), validator])
    trainer.add_callback(checkpoints)
    if any(weight.requires_grad and weight.dtype == torch.bfloat16 for weight in trainer.model.parameters()):
        args = trainer.args
        options = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        trainer.optimizer_cls_and_kwargs = KahanAdamW, options
    trainer.train()
    if end_state:  # before the last validation, which a longer run would not make at this step
        checkpoints.save(len(records), end_state)
    validated = validator.finish(len(records)) if validator else {}
    save_weights(trainer.model, run.out / "model")
    if ranks.own() == 0:
        run.source.prompter.processor.save_pretrained(run.out / "model")
        STEPS.write(run.out, records)
        TIMINGS.write(run.out, records)
    return validated
