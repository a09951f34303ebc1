"""Greedy evaluation on the validation split while a stage trains, and the weights that did best there."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from transformers import TrainerCallback

from ton_pipeline.answers.rewards import Reward
from ton_pipeline.engines.completions import predict
from ton_pipeline.errors import TonError
from ton_pipeline.packed.sequences import Engine
from ton_pipeline.runtime.store.tables import Record
from ton_pipeline.training import live, ranks
from ton_pipeline.training.grpo.groups import Task
from ton_pipeline.training.resume import Checkpoints
from ton_pipeline.training.run import TrainingRun
from ton_pipeline.training.tables import VALIDATIONS


def validation_tasks(run: TrainingRun, max_tokens: int) -> list[Task]:
    """The rows to validate on: the same for every arm and seed, and none where the experiment asks for none."""
    if not run.validation:
        return []
    prompter = run.source.prompter
    examples = [each for each in run.examples if each.split == "validation" and each.answer]
    sample = sorted(examples, key=lambda each: each.example_id)[: run.validation.examples]
    tasks = [Task(each, prompter.prompt(each, run.wording)) for each in sorted(sample, key=lambda each: each.images)]
    if not (tasks := [task for task in tasks if len(task.prompt.ids) + max_tokens <= prompter.context]):
        cause = "The split `validation` has no rows with a gold that fit the model"
        remedy = "Set `dataset.fractions.validation` to make that split from the training rows."
        if run.validation.keep == "best":
            raise TonError(f"validation.keep: {cause}, so there is no best step to keep. {remedy}")
        run.warn(f"{cause}, so this stage is not validated. {remedy}")
    return tasks


@dataclass(eq=False)
class Validator(TrainerCallback):
    """A callback that validates every few steps.

    It draws no random number and changes no weight until `finish`, so training takes the same steps without it.
    """

    checkpoints: Checkpoints
    engine: Engine
    tasks: list[Task]
    reward: Reward
    shares: dict[str, float]
    """The utility is the mean reward, with each of these modes weighted by its share."""
    max_tokens: int
    batch_size: int
    from_the_start: bool = False
    """The model before the first step competes too."""

    def __post_init__(self) -> None:
        self._run, self._records = self.checkpoints.run, self.checkpoints.records["validations"]
        assert self._run.validation
        self._settings = self._run.validation

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.from_the_start and not self._records:
            self._validate(0)

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if "loss" in given["logs"] and state.global_step % self._settings.every == 0:
            given["logs"].update({f"eval_{name}": value for name, value in self._validate(state.global_step).items()})

    def finish(self, steps: int) -> Record:
        """Validates the last step, and leaves the model with the weights that are to be kept."""
        if steps % self._settings.every:
            self._validate(steps)
        kept = self._best() if self._settings.keep == "best" else self._records[-1]
        if kept["step"] != steps:
            self.checkpoints.restore_best()
        if ranks.own() == 0:
            VALIDATIONS.write(self._run.out, [record | {"kept": record is kept} for record in self._records])
        chosen = {"kept_step": kept["step"]} if self._settings.keep == "best" else {}
        return {"validation_utility": kept["utility"], "validation_accuracy": kept["accuracy"], **chosen}

    def _best(self) -> Record:
        """Of equals, the one that has trained longest."""
        best: Record = max(self._records, key=lambda record: (record["utility"], record["step"]))
        return best

    def _validate(self, step: int) -> Record:
        # vLLM's engines need as many requests from each rank, so the last ranks may repeat the first tasks.
        share = math.ceil(len(self.tasks) / ranks.count())
        own = [self.tasks[(ranks.own() * share + n) % len(self.tasks)] for n in range(share)]
        trainer, results = self.checkpoints.trainer, []
        trainer.model.eval()
        with trainer.accelerator.autocast():
            for start in range(0, share, self.batch_size):
                results += self._results(own[start : start + self.batch_size])
        trainer.model.train()
        results = [result for each in ranks.gather(results) for result in each][: len(self.tasks)]
        metrics = {name: fmean(result[name] for result in results) for name in results[0]}
        self._records.append(record := {"step": step, "n": len(results), **metrics})
        if self._settings.keep == "best" and self._best() is record:
            self.checkpoints.remember_best()
        if ranks.own() == 0:
            live.add(self._run, VALIDATIONS, record)
        return metrics

    def _results(self, tasks: list[Task]) -> list[Record]:
        modes = dict.fromkeys(["auto", *(mode for mode, share in self.shares.items() if share)])
        asked, results = [dict.fromkeys(modes, task.prompt) for task in tasks], []
        replies = predict(self.engine, self._run.source.prompter, asked, self.max_tokens)
        for task, reply in zip(tasks, replies, strict=True):
            scored = {mode: self.reward(task.example, reply[mode]["completion"], task.prompt.frame) for mode in modes}
            results.append(
                {
                    "utility": sum(self.shares.get(mode, 0) * scored[mode]["reward"] for mode in modes),
                    "accuracy": scored["auto"]["correct"],
                    "skip_rate": scored["auto"]["skipped"],
                    "mean_tokens": reply["auto"]["completion_tokens"],
                    "format_rate": scored["auto"]["format_ok"],
                }
            )
        return results
