"""What SFT and GRPO share: the trainable model, TRL's arguments, the step log and saving."""

import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import PrinterCallback, TrainerCallback, set_seed

from ton_pipeline.errors import TonError
from ton_pipeline.experiment.schema import Tuning
from ton_pipeline.job import Job
from ton_pipeline.models.loading import ModelSource, device
from ton_pipeline.store.tables import Record, write_table


def trainable_model(source: ModelSource, checkpoint: str, tuning: Tuning, seed: int) -> Any:
    """Whatever is trained is float32: bfloat16 would round most updates away."""
    set_seed(seed)
    lora, family = tuning.method == "lora", source.prompter.family
    model = source.load(checkpoint, dtype=source.dtype if lora else torch.float32, trainable=True)
    if lora and checkpoint == "base":
        targets = family.lora_targets if family else _decoder_layers(model)
        model = get_peft_model(model, LoraConfig(r=tuning.rank, lora_alpha=2 * tuning.rank, target_modules=targets))
    if not lora and not tuning.vision:
        for module in family.vision(model.model) if family else [model.get_encoder(modality="image")]:
            module.requires_grad_(False)
    return model


def _decoder_layers(model: Any) -> str:
    """A pattern for the linear layers of any language model."""
    decoder = model.get_decoder()
    prefix = next(name for name, module in model.named_modules() if module is decoder)
    leaves = {
        name.rsplit(".", 1)[-1] for name, module in decoder.named_modules() if isinstance(module, torch.nn.Linear)
    }
    return rf"{prefix}\..*\.({'|'.join(sorted(leaves))})"


def arguments(scratch: Path, seed: int, precision: str) -> dict[str, Any]:
    cpu = device().type == "cpu"
    return {
        "output_dir": str(scratch),
        "seed": seed,
        "use_cpu": cpu,
        "bf16": precision == "bfloat16",
        "activation_checkpointing": not cpu,  # a CPU is short of time, a GPU of memory
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
        "logging_nan_inf_filter": False,
        "logging_steps": 1,
        "remove_unused_columns": False,
        "report_to": "none",
        "save_strategy": "no",
    }


def split_batch(size: int, most: int) -> tuple[int, int]:
    """The largest pass of at most `most` that divides the batch, and how many passes that makes."""
    per_pass = max(n for n in range(1, min(size, most) + 1) if size % n == 0)
    return per_pass, size // per_pass


def schedule(examples: int, steps: int, per_step: int, seed: int) -> list[int]:
    """The example at each place of the run. Epochs follow each other without a gap, so none drops its last rows."""
    epochs = (random.Random(f"{seed}/{epoch}").sample(range(examples), examples) for epoch in count())
    return list(islice((index for epoch in epochs for index in epoch), steps * per_step))


class StepLog(TrainerCallback):
    """Collects a record for each optimizer step, and reports progress."""

    def __init__(self, job: Job, stage: str, describe: Callable[[int], Record]) -> None:
        self.job, self.stage, self.describe = job, stage, describe
        self.records: list[Record] = []
        self._since = time.monotonic()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.job.progress("steps", 0, state.max_steps)
        self._since = time.monotonic()

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        logs, step, now = given["logs"], state.global_step, time.monotonic()
        if "loss" not in logs:
            return
        if not math.isfinite(logs["loss"]) or not math.isfinite(logs.get("grad_norm", 0)):
            raise TonError(
                f"The loss or its gradient is not finite at step {step}. Lower `{self.stage}.learning_rate`."
            )
        record = {"step": step, "loss": logs["loss"], "kl": logs.get("kl"), **self.describe(step)}
        self.records.append({**record, "seconds": now - self._since})
        self._since = now
        shown = ("reward", "skip_rate") if "reward" in record else ("loss",)
        self.job.progress("steps", step, state.max_steps, ", ".join(f"{name} {record[name]:.2f}" for name in shown))


def train_and_save(trainer: Any, log: StepLog, source: ModelSource) -> None:
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(log)
    trainer.train()
    job, model = log.job, trainer.accelerator.unwrap_model(trainer.model)
    folder = job.out / "model"
    if hasattr(model, "peft_config"):
        model.peft_config["default"].base_model_name_or_path = job.params["model"]
        model.save_pretrained(folder, selected_adapters=["default"], save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)
    else:
        model.save_pretrained(folder)
    source.prompter.processor.save_pretrained(folder)
    write_table(job.out, "steps", log.records)
    write_table(job.out, "timings", log.records)


@contextmanager
def generating(model: Any) -> Iterator[None]:
    training = model.training
    try:
        model.eval()
        yield
    finally:
        model.train(training)
