"""The grpo stage: the model learns from rewards when to skip."""

import math
from statistics import fmean
from typing import Any

from trl import GRPOConfig

from ton_pipeline.answers.rewards import Reward
from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.data.examples import training_examples
from ton_pipeline.data.schema import REJECTS
from ton_pipeline.errors import TonError
from ton_pipeline.models.context import training_prompts
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.packed.model import PackedModel
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.params import edited
from ton_pipeline.runtime.store.tables import Record
from ton_pipeline.stages.grpo import ROLLOUTS, GrpoParams
from ton_pipeline.stages.inputs import model_of, scorer_of, wording_of
from ton_pipeline.training import loop as training
from ton_pipeline.training import ranks, weights
from ton_pipeline.training.grpo.extend import end_state, shorter_run
from ton_pipeline.training.grpo.groups import GroupRewards, RolloutLog, Task
from ton_pipeline.training.grpo.rollouts import sampler
from ton_pipeline.training.grpo.settings import Grpo
from ton_pipeline.training.grpo.trainer import PackedGrpoTrainer
from ton_pipeline.training.resume import Checkpoints
from ton_pipeline.training.validation import Objective, Validator, validation_tasks


def run(job: Job[GrpoParams]) -> Metrics:
    settings, tuning, source = job.params.grpo, job.params.tuning, model_of(job)
    shared, start = training.join(job), "sft" if "sft" in job.inputs else "base"
    tasks, rejects = _tasks(job, source)
    _refuse_hopeless(job, settings, len(tasks))
    if settings.think_price is not None and settings.max_tokens <= len(source.prompter.forcing.skip):
        raise TonError("grpo.max_tokens leaves no room for an answer after a skip. Raise it.")
    prompts = [task.prompt for task in tasks]
    settings = edited(settings, {"prompts_per_pass": training.micro_batch(job, source, prompts)})
    args = grpo_config(settings, shared)
    checkpoints, size = Checkpoints(job, shorter_run(job), settings.iterations), settings.prompts_per_step
    batches, done = math.ceil(settings.steps / settings.iterations), checkpoints.step // settings.iterations
    order = training.schedule(len(tasks), batches, size, args.seed)[done * size :]
    scorer = scorer_of(source, job.params.scoring)
    log = RolloutLog(checkpoints.records["rollouts"])
    rewards = GroupRewards(settings, scorer, source.prompter, log)

    model = weights.trainable_model(source, start, tuning, args.seed)
    runnable = source.runnable(model, start, train_vision=tuning.vision)
    packed = runnable if isinstance(runnable, PackedModel) else None
    held_out, validator = validation_tasks(job, source.prompter, settings.max_tokens), None
    with sampler(job, source, start, model, packed, prompts + [task.prompt for task in held_out]) as engine:
        if held_out:  # each call to vLLM sends it the weights, so it gets only one
            batch = size if source.engine == "transformers" or not packed else len(held_out)
            asked = held_out, _objective(job.params, scorer), settings.max_tokens, batch
            validator = Validator(checkpoints, source.prompter, engine, *asked, from_the_start=True)
        options = {
            "sharded": training.shards(job),
            "routed": settings.think_price is not None,
            "trains_choice": not job.params.choice_follows,
        }
        trainer = PackedGrpoTrainer(model, runnable, source.prompter, engine, tasks, order, args, rewards, **options)
        validated = training.train_and_save(trainer, source, checkpoints, log.end_step, validator, end_state(job))
    if ranks.own():
        return {}
    ROLLOUTS.write(job.out, log.records)
    REJECTS.write(job.out, rejects)
    engine_name = source.engine if source.prompter.family else "transformers"
    taken = checkpoints.records["steps"][: max(1, validated.get("kept_step", settings.steps))]
    return {**_metrics(job, taken), "steps": settings.steps, **validated, "engine": engine_name, **source.block_metric}


def _objective(params: GrpoParams, scorer: Scorer) -> Objective:
    shares = {"think": 0.5, "skip": 0.5} if params.choice_follows else {"auto": 1.0}
    return Objective(Reward(params.grpo, scorer), shares, params.grpo.think_price or 0)


def grpo_config(settings: Grpo, shared: dict[str, Any]) -> GRPOConfig:
    """The paper's loss. TRL's defaults differ in `loss_type`, `beta` and the KL's bias correction."""
    micro_batch, accumulated = training.split_batch(settings.prompts_per_step, settings.prompts_per_pass)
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


def _tasks(job: Job[GrpoParams], source: ModelSource) -> tuple[list[Task], list[Record]]:
    examples = training_examples(job)
    prompts = training_prompts(source.prompter, examples, wording_of(job), job.params.grpo.max_tokens)
    over = [example.example_id for example in examples if example.example_id not in prompts]
    if over:
        job.warn(f"{len(over)} examples have no room in the model's context, and stay out of GRPO. See `rejects`.")
    tasks = [Task(example, prompts[example.example_id]) for example in examples if example.example_id in prompts]
    return tasks, [{"source_row": name, "reason": "it has no room in the model's context"} for name in over]


def _metrics(job: Job[GrpoParams], steps: list[Record]) -> Metrics:
    if fmean(step["flat_group_rate"] for step in steps) > 0.9:
        job.warn(
            "Over 90% of GRPO's groups had no reward spread, so it had little to learn from. The task may be too easy "
            "or too hard for this model, `grpo.temperature` too low, or `grpo.max_tokens` too short."
        )
    tenth = max(1, len(steps) // 10)
    names = ("reward", "accuracy", "skip_rate", "mean_tokens", "format_rate")
    metrics = {name: fmean(step[name] for step in steps[-tenth:]) for name in names}
    first, last = fmean(step["skip_rate"] for step in steps[:tenth]), metrics["skip_rate"]
    if not job.params.choice_follows and not _chooses(last):
        if not _chooses(first):
            job.warn(
                f"The model skipped {first:.0%} of the time from GRPO's first step, so GRPO could not teach it when to "
                "skip. Unless this arm is a control, it needs SFT with a `corpus.dropout` between 0 and 1."
            )
        elif metrics["format_rate"] > 0.5:
            job.warn(f"At the end of GRPO the model skips {last:.0%} of the time, so it no longer chooses.")
    return metrics


def _chooses(skip_rate: float) -> bool:
    return 0.02 < skip_rate < 0.98


def _refuse_hopeless(job: Job[GrpoParams], settings: Grpo, examples: int) -> None:
    if examples < settings.prompts_per_step:
        raise TonError(
            f"grpo.prompts_per_step is {settings.prompts_per_step}, but there are only {examples} training examples. "
            "Lower it or add examples."
        )
    if "sft" in job.inputs:
        rate = job.inputs["sft"].metrics["format_rate"]
        if rate < settings.min_format_rate:
            raise TonError(
                f"The SFT model is well-formed on {rate:.0%} of its probes, so GRPO would find no format to reward. "
                "Raise `sft.epochs` or `sft.learning_rate`, or set `grpo.min_format_rate: 0` to go on regardless."
            )
