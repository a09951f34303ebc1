"""Checkpoints to resume from: one file, which is replaced whole, under the key of the output that it leads to.

transformers' own would restore no weight of a fully tuned Qwen2.5-VL, and would take a half-written folder for whole.
This one also holds the step records and rollouts, and does not depend on the number of devices.
"""

import time
import zipfile
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, set_seed

from ton_pipeline.errors import TonError
from ton_pipeline.hashing import seed_of
from ton_pipeline.runtime.experiment.placement import Execution
from ton_pipeline.runtime.store.files import replacing
from ton_pipeline.training import ranks
from ton_pipeline.training.run import TrainingRun
from ton_pipeline.training.weights import whole_weights

WORK_PER_SAVE = 20
"""Unless the user sets an interval, saving takes at most a twentieth of the time, however large the model is."""


class Checkpoints(TrainerCallback):
    def __init__(self, run: TrainingRun, earlier: Path | None = None, batch_steps: int = 1) -> None:
        """`earlier` is where to start without a checkpoint of its own. None falls within a batch's `batch_steps`."""
        self._batch_steps = batch_steps
        self.run, self.file = run, run.project.checkpoint(run.key)
        self._saved = self._read(self.file) or self._read(earlier)
        self.step: int = self._saved.get("step", 0)
        """The steps that are done. The trainer is to be given the examples of the others only."""
        self.records: dict[str, list[Any]] = {"steps": [], "rollouts": [], "validations": []}
        self.records |= self._saved.get("records", {})
        self._best = {name: weight.clone() for name, weight in self._saved.get("best", {}).items()}
        self.trainer: Any = None
        self._interval = run.placement.execution.checkpoint_seconds

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._saved:
            self._restore(self._saved)
            self._saved = {}
            state.global_step = self.trainer._globalstep_last_logged = self.step
            self.run.warn(f"Going on from the checkpoint after step {self.step}.")
        self._since = time.monotonic()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Seeding each step leaves no random state to save."""
        set_seed(seed_of(args.seed, state.global_step, ranks.own()))

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        due = time.monotonic() - self._since >= self._interval and state.global_step % self._batch_steps == 0
        if state.global_step < state.max_steps and ranks.gather(due)[0]:
            start = time.monotonic()
            self.save(state.global_step, self.file)
            self._since = time.monotonic()
            if (asked := self.run.placement.execution.checkpoint_seconds) == Execution().checkpoint_seconds:
                self._interval = max(asked, WORK_PER_SAVE * (self._since - start))

    def remember_best(self) -> None:
        self._best = {name: ranks.whole(weight).to("cpu", copy=True) for name, weight in self._trained().items()}

    def restore_best(self) -> None:
        self._set_weights(self._best)

    def _read(self, file: Path | None) -> dict[str, Any]:
        if not file or not file.exists():
            return {}
        if not zipfile.is_zipfile(file):  # its index comes last, so a file that is cut short has none
            self.run.warn(f"The checkpoint {file} is damaged, so training starts from its first step.")
            return {}
        saved: dict[str, Any] = torch.load(file, weights_only=True, mmap=True)
        return saved

    def _trained(self) -> dict[str, torch.Tensor]:
        return {name: weight for name, weight in whole_weights(self.trainer.model).items() if weight.requires_grad}

    def save(self, step: int, file: Path) -> None:
        optimizer = self.trainer.optimizer.state_dict()
        moments = {n: {k: ranks.for_saving(v) for k, v in each.items()} for n, each in optimizer["state"].items()}
        saved = {
            "step": step,
            "records": self.records,
            "weights": {name: ranks.for_saving(weight) for name, weight in self._trained().items()},
            "best": self._best,
            "optimizer": optimizer | {"state": moments},
            "scheduler": self.trainer.lr_scheduler.state_dict(),
        }
        if ranks.own() == 0:
            with replacing(file, durable=True) as draft, draft.open("wb") as opened:
                torch.save(saved, opened)

    @torch.no_grad()
    def _set_weights(self, weights: dict[str, torch.Tensor]) -> None:
        for name, weight in self._trained().items():
            weight.copy_(ranks.placed_like(weights[name], weight))

    @torch.no_grad()
    def _restore(self, saved: dict[str, Any]) -> None:
        trained, optimizer = self._trained(), self.trainer.optimizer
        if trained.keys() != saved["weights"].keys():
            raise TonError(f"The checkpoint {self.file} has other weights than this model. Delete it to start afresh.")
        self._set_weights(saved["weights"])
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        moments = {
            number: {name: ranks.placed_like(value.clone(), weights[number]) for name, value in each.items()}
            for number, each in saved["optimizer"]["state"].items()
        }
        optimizer.load_state_dict(saved["optimizer"] | {"state": moments})
        self.trainer.lr_scheduler.load_state_dict(saved["scheduler"])
