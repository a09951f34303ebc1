"""A record of each optimizer step, and the curve so far in the stage's progress."""

import math
import time
from collections.abc import Callable
from statistics import fmean
from typing import Any, NoReturn

import torch
from transformers import TrainerCallback

from ton_pipeline.errors import TonError
from ton_pipeline.runtime.store.tables import Record
from ton_pipeline.training import live, ranks
from ton_pipeline.training.run import TrainingRun
from ton_pipeline.training.tables import STEPS

BARS, WIDTH = "▁▂▃▄▅▆▇█", 12


def sparkline(values: list[float]) -> str:
    size = math.ceil(len(values) / WIDTH)
    means = [fmean(values[start : start + size]) for start in range(0, len(values), size)]
    low, span = min(means), max(means) - min(means) or 1
    return "".join(BARS[round((len(BARS) - 1) * (mean - low) / span)] for mean in means)


class StepLog(TrainerCallback):
    def __init__(self, run: TrainingRun, describe: Callable[[int], Record], records: dict[str, list[Record]]) -> None:
        self.run, self.describe, self.records = run, describe, records

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if ranks.own() == 0:
            live.start(self.run, self.records)
        self.run.progress("steps", len(self.records["steps"]), state.max_steps, "")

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
        logs.update(metrics := self.describe(step))  # for the trackers, whose turn comes later
        record = {"step": step, "loss": logs["loss"], "kl": logs.get("kl"), **metrics}
        self.records["steps"].append(record := {**record, "seconds": time.monotonic() - self._since})
        if ranks.own() == 0:
            live.add(self.run, STEPS, record)
        self.run.progress("steps", step, state.max_steps, self._curves())

    def _curves(self) -> str:
        steps, validations = self.records["steps"], self.records["validations"]
        curve, *others = ("reward", "skip_rate") if "reward" in steps[-1] else ("loss",)
        parts = [f"{curve} {steps[-1][curve]:.2f} {sparkline([step[curve] for step in steps])}"]
        parts += [f"{name} {steps[-1][name]:.2f}" for name in others]
        return ", ".join([*parts, *(f"validation accuracy {last['accuracy']:.2f}" for last in validations[-1:])])

    def _stop(self, subject: str, step: int) -> NoReturn:
        """This callback comes before the one that saves checkpoints, so the last of those stays good."""
        raise TonError(f"{subject} not finite at step {step}. Lower `{self.run.stage}.learning_rate`.")
