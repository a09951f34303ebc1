"""Runs GRPO, in which the model learns from rewards."""

import math
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

from trl import GRPOConfig

from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.data.examples import training_examples
from ton_pipeline.data.schema import REJECTS
from ton_pipeline.errors import TonError
from ton_pipeline.models.context import fitting_prompts
from ton_pipeline.packed.model import PackedModel
from ton_pipeline.runtime.store.tables import Record
from ton_pipeline.training import loop, ranks, weights
from ton_pipeline.training.grpo.groups import GroupRewards, RolloutLog, Task
from ton_pipeline.training.grpo.rollouts import rollout_engine
from ton_pipeline.training.grpo.settings import Grpo
from ton_pipeline.training.grpo.trainer import PackedGrpoTrainer
from ton_pipeline.training.resume import Checkpoints
from ton_pipeline.training.run import TrainingRun
from ton_pipeline.training.tables import ROLLOUTS
from ton_pipeline.training.validation import Validator, validation_tasks


def train_grpo(
    run: TrainingRun, settings: Grpo, scorer: Scorer, shorter_run: Path | None, *, both_modes: bool, is_control: bool
) -> Record:
    """Returns the stage's metrics.

    `shorter_run` is the end state of a finished run to continue. `both_modes` forces half of each group each way.
    `is_control` says that SFT taught only one form, so that the model is not expected to choose.
    """
    source, prompter, shared, size = run.source, run.source.prompter, loop.join(run), settings.prompts_per_step
    if both_modes and settings.max_tokens <= len(prompter.forcing.skip):
        raise TonError("grpo.max_tokens leaves no room for an answer after a skip. Raise it.")
    tasks, rejects = _tasks(run, settings)
    prompts = [task.prompt for task in tasks]
    per_pass = run.micro_batch(settings.prompts_per_pass, prompts)
    args = grpo_config(settings.model_copy(update={"prompts_per_pass": per_pass}), shared)
    checkpoints = Checkpoints(run, shorter_run, settings.iterations)
    batches, done = math.ceil(settings.steps / settings.iterations), checkpoints.step // settings.iterations
    order = loop.schedule(len(tasks), batches, size, run.seed)[done * size :]
    log = RolloutLog(checkpoints.records["rollouts"])
    rewards = GroupRewards(settings, scorer, prompter, log, both_modes=both_modes)

    model = weights.trainable_model(source, run.start, run.tuning, run.seed)
    runnable = source.runnable(model, run.start, train_vision=run.tuning.vision)
    packed = runnable if isinstance(runnable, PackedModel) else None
    held_out, validator = validation_tasks(run, settings.max_tokens), None
    with rollout_engine(run, model, packed, prompts + [task.prompt for task in held_out], settings) as engine:
        if held_out:
            # Each call to vLLM sends it the weights, so it gets only one.
            batch = size if source.engine == "transformers" else len(held_out)
            shares = {"think": 0.5, "skip": 0.5} if both_modes else {"auto": 1.0}
            validator = Validator(
                checkpoints, engine, held_out, rewards.reward, shares, settings.max_tokens, batch, from_the_start=True
            )
        trainer = PackedGrpoTrainer(model, runnable, prompter, engine, tasks, order, args, rewards, sharded=run.sharded)
        validated = loop.train_and_save(trainer, checkpoints, log.end_step, validator, _end_state(run, settings))
    if ranks.own():
        return {}
    ROLLOUTS.write(run.out, log.records)
    REJECTS.write(run.out, rejects)
    kept_steps = checkpoints.records["steps"][: max(1, validated.get("kept_step", settings.steps))]
    return {
        **_metrics(kept_steps, run.warn, should_choose=not both_modes and not is_control),
        "steps": settings.steps,
        **validated,
        "engine": source.engine,
        **source.block_metric,
    }


def grpo_config(settings: Grpo, shared: dict[str, Any]) -> GRPOConfig:
    """The paper's loss. TRL's defaults differ in `loss_type`, `beta` and the KL's bias correction."""
    micro_batch, accumulated = loop.split_batch(settings.prompts_per_step, settings.prompts_per_pass)
    ours = {
        "max_steps": settings.steps,
        "per_device_train_batch_size": micro_batch * settings.generations,
        "gradient_accumulation_steps": accumulated,
        "num_generations": settings.generations,
        "learning_rate": settings.learning_rate,
        "lr_scheduler_type": "constant",
        "loss_type": "grpo",
        "beta": settings.beta,
        "use_bias_correction_kl": False,
        "scale_rewards": "group" if settings.scale_rewards else "none",
        "max_completion_length": settings.max_tokens,
        "temperature": settings.temperature,
        "top_k": 0,
        "top_p": 1.0,
        "repetition_penalty": 1.0,
        "disable_dropout": True,
        "shuffle_dataset": False,
        # TRL's default multiplies over a completion's tokens, and so weighs a thought less than a skip.
        "vllm_importance_sampling_mode": "token_truncate",
    }
    return GRPOConfig(**shared | ours | settings.trl.model_dump(exclude_none=True))


def _end_state(run: TrainingRun, settings: Grpo) -> Path | None:
    """Where the run leaves its weights and optimizer, for a longer one. Those of full tuning would fill the disk."""
    constant = settings.trl.lr_scheduler_type in (None, "constant", "constant_with_warmup")
    return run.project.end_state(run.key) if constant and run.tuning.method == "lora" else None


def _tasks(run: TrainingRun, settings: Grpo) -> tuple[list[Task], list[Record]]:
    """The training examples that fit the model's context, and a reject for each other one."""
    examples = training_examples(run.examples)
    prompts = fitting_prompts(run.source.prompter, examples, run.wording, settings.max_tokens, "grpo")
    if len(prompts) < settings.prompts_per_step:
        raise TonError(
            f"grpo.prompts_per_step is {settings.prompts_per_step}, but there are only {len(prompts)} training "
            "examples. Lower it or add examples."
        )
    over = [example.example_id for example in examples if example.example_id not in prompts]
    if over:
        run.warn(f"{len(over)} examples have no room in the model's context, and stay out of GRPO. See `rejects`.")
    tasks = [Task(example, prompts[example.example_id]) for example in examples if example.example_id in prompts]
    return tasks, [{"source_row": name, "reason": "it has no room in the model's context"} for name in over]


def _metrics(steps: list[Record], warn: Callable[[str], None], *, should_choose: bool) -> Record:
    """The means over the last tenth of the steps. It warns of a run that had nothing to learn, or that collapsed."""
    if fmean(step["flat_group_rate"] for step in steps) > 0.9:
        warn(
            "Over 90% of GRPO's groups had no reward spread, so it had little to learn from. The task may be too easy "
            "or too hard for this model, `grpo.temperature` too low, or `grpo.max_tokens` too short."
        )
    tenth = max(1, len(steps) // 10)
    names = ("reward", "accuracy", "skip_rate", "mean_tokens", "format_rate")
    metrics = {name: fmean(step[name] for step in steps[-tenth:]) for name in names}
    first, last = fmean(step["skip_rate"] for step in steps[:tenth]), metrics["skip_rate"]
    if should_choose and not _chooses(last):
        if not _chooses(first):
            warn(
                f"The model skipped {first:.0%} of the time from GRPO's first step, so GRPO could not teach it when to "
                "skip. Unless this arm is a control, it needs SFT with a `corpus.dropout` between 0 and 1."
            )
        elif metrics["format_rate"] > 0.5:
            warn(f"At the end of GRPO the model skips {last:.0%} of the time, so it no longer chooses.")
    return metrics


def _chooses(skip_rate: float) -> bool:
    return 0.02 < skip_rate < 0.98
