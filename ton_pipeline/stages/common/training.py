"""What SFT and GRPO share: TRL's arguments, the order of examples, the step log and the run itself."""

import math
import random
import time
from collections.abc import Callable
from itertools import count, islice
from pathlib import Path
from typing import Any, NoReturn

import torch
from accelerate import PartialState
from transformers import PrinterCallback, TrainerCallback

from ton_pipeline.engines.loading import ModelSource, device
from ton_pipeline.errors import TonError
from ton_pipeline.modeling.optimizer import KahanAdamW
from ton_pipeline.modeling.sequences import Prompt
from ton_pipeline.runtime.job import Job
from ton_pipeline.runtime.store.tables import Record
from ton_pipeline.stages.common import ranks, sizing
from ton_pipeline.stages.common.resume import Checkpoints
from ton_pipeline.stages.common.steps import STEPS, TIMINGS, TrainingParams
from ton_pipeline.stages.common.weights import save_weights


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
    folder = job.project.state / "trackers" / job.asset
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


class StepLog(TrainerCallback):
    """Adds a record for each optimizer step to `records`, and reports it."""

    def __init__(self, job: Job[Any], describe: Callable[[int], Record], records: list[Record]) -> None:
        self.job, self.describe, self.records = job, describe, records

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.job.progress("steps", len(self.records), state.max_steps)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._since = time.monotonic()

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        logs, step = given["logs"], state.global_step
        if "loss" not in logs:
            return
        if not math.isfinite(logs["loss"]) or not math.isfinite(logs.get("grad_norm", 0)):
            self._stop("The loss or its gradient is", step)
        trained = [weight for weight in given["model"].parameters() if weight.requires_grad]
        if not ranks.whole(torch.nn.utils.get_total_norm(trained)).isfinite():
            self._stop("The weights are", step)
        logs.update(metrics := self.describe(step))  # for the trackers, whose turn comes next
        record = {"step": step, "loss": logs["loss"], "kl": logs.get("kl"), **metrics}
        self.records.append({**record, "seconds": time.monotonic() - self._since})
        shown = ("reward", "skip_rate") if "reward" in record else ("loss",)
        self.job.progress("steps", step, state.max_steps, ", ".join(f"{name} {record[name]:.2f}" for name in shown))

    def _stop(self, subject: str, step: int) -> NoReturn:
        """This callback comes before the one that saves checkpoints, so the last of those stays good."""
        raise TonError(f"{subject} not finite at step {step}. Lower `{self.job.stage.name}.learning_rate`.")


def train_and_save(
    trainer: Any, source: ModelSource, checkpoints: Checkpoints, describe: Callable[[int], Record]
) -> None:
    job, records = checkpoints.job, checkpoints.records["steps"]
    checkpoints.trainer = trainer
    trainer.remove_callback(PrinterCallback)
    trainer.callback_handler.callbacks.insert(0, StepLog(job, describe, records))
    trainer.add_callback(checkpoints)
    if any(weight.requires_grad and weight.dtype == torch.bfloat16 for weight in trainer.model.parameters()):
        args = trainer.args
        options = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        trainer.optimizer_cls_and_kwargs = KahanAdamW, options
    trainer.train()
    save_weights(trainer.model, job.out / "model")
    if ranks.own() == 0:
        source.prompter.processor.save_pretrained(job.out / "model")
        STEPS.write(job.out, records)
        TIMINGS.write(job.out, records)
