"""The grpo stage: the model learns from rewards when to skip."""

from contextlib import ExitStack
from statistics import fmean
from typing import Any

from trl import GRPOConfig

from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.dataset.examples import training_examples
from ton_pipeline.errors import TonError
from ton_pipeline.execution import ranks
from ton_pipeline.experiment.schema import Grpo, Scoring, Tuning
from ton_pipeline.job import Figures, Job
from ton_pipeline.models import fit
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.prompts import wording_of
from ton_pipeline.store.files import read_json
from ton_pipeline.store.tables import Record, write_table
from ton_pipeline.training import setup, weights
from ton_pipeline.training.groups import Judge, Task
from ton_pipeline.training.grpo_trainer import PackedGrpoTrainer
from ton_pipeline.training.resume import Checkpoints
from ton_pipeline.training.sampling import sampler
from ton_pipeline.training.stock import stock_grpo_trainer


def run(job: Job) -> Figures:
    settings, tuning, source = job.section(Grpo), job.section(Tuning), ModelSource(job)
    shared, start = setup.join(job), "sft" if "sft" in job.inputs else "base"
    fit.refuse_later_failures(source)
    if settings.think_price is not None and not source.prompter.family:
        family = source.prompter.config.model_type
        raise TonError(f"`{family}` models cannot train on a price of thinking. Remove it, and `choice`, from the arm.")
    tasks, rejects = _tasks(source, settings)
    _refuse_hopeless(job, settings, len(tasks))
    if settings.think_price is not None and settings.max_tokens <= len(source.prompter.forcing.skip):
        raise TonError("grpo.max_tokens leaves no room for an answer after a skip. Raise it.")
    prompts = [task.prompt for task in tasks]
    settings.prompts_per_pass = setup.micro_batch("grpo", source, prompts, settings.prompts_per_pass)
    args = grpo_config(settings, shared)
    checkpoints, size = Checkpoints(job), settings.prompts_per_step
    order = setup.schedule(len(tasks), settings.steps, size, args.seed)[checkpoints.step * size :]
    scorer = Scorer(job.project, job.section(Scoring).tolerance)
    judge = Judge(settings, scorer, source.prompter, checkpoints.records["rollouts"])

    model = weights.trainable_model(source, start, tuning, args.seed)
    with ExitStack() as stack:
        if source.prompter.family:
            packed = source.packed(model, start, train_vision=tuning.vision)
            engine = stack.enter_context(sampler(source, start, model, packed, prompts))
            options = {
                "sharded": setup.shards(job),
                "routed": settings.think_price is not None,
                "trains_choice": _trains_choice(job),
            }
            trainer = PackedGrpoTrainer(model, packed, source.prompter, engine, tasks, order, args, judge, **options)
        else:
            trainer = stock_grpo_trainer(model, source.prompter, tasks, order, args, judge)
        setup.train_and_save(trainer, source, checkpoints, "grpo", judge.end_step)
    if ranks.own():
        return {}
    write_table(job.out, "rollouts", judge.rollouts)
    write_table(job.out, "rejects", rejects)
    engine_name = source.engine if source.prompter.family else "transformers"
    return {**_figures(job, checkpoints.records["steps"]), "engine": engine_name}


def grpo_config(settings: Grpo, shared: dict[str, Any]) -> GRPOConfig:
    """The paper's loss. TRL's defaults differ in `loss_type`, `beta` and the KL's bias correction."""
    per_pass, passes = setup.split_batch(settings.prompts_per_step, settings.prompts_per_pass)
    ours = {
        "max_steps": settings.steps,
        "per_device_train_batch_size": per_pass * settings.generations,
        "gradient_accumulation_steps": passes,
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


def _tasks(source: ModelSource, settings: Grpo) -> tuple[list[Task], list[Record]]:
    job, examples = source.job, training_examples(source.job)
    wording = wording_of(job)
    prompts = fit.training_prompts(source.prompter, examples, wording, settings.max_tokens)
    over = [example.example_id for example in examples if example.example_id not in prompts]
    if over:
        job.warn(f"{len(over)} examples have no room in the model's context, and stay out of GRPO. See `rejects`.")
    tasks = [Task(example, prompts[example.example_id]) for example in examples if example.example_id in prompts]
    return tasks, [{"source_row": name, "reason": "it has no room in the model's context"} for name in over]


def _figures(job: Job, steps: list[Record]) -> Figures:
    if fmean(step["flat_group_rate"] for step in steps) > 0.9:
        job.warn(
            "Over 90% of GRPO's groups had no reward spread, so it had little to learn from. The task may be too easy "
            "or too hard for this model, `grpo.temperature` too low, or `grpo.max_tokens` too short."
        )
    tenth = max(1, len(steps) // 10)
    names = ("reward", "accuracy", "skip_rate", "mean_tokens", "format_rate")
    figures = {name: fmean(step[name] for step in steps[-tenth:]) for name in names}
    chose = _chooses(fmean(step["skip_rate"] for step in steps[:tenth]))  # a control arm never did
    if chose and _trains_choice(job) and figures["format_rate"] > 0.5 and not _chooses(figures["skip_rate"]):
        job.warn(f"At the end of GRPO the model skips {figures['skip_rate']:.0%} of the time, so it no longer chooses.")
    return {"steps": len(steps), **figures}


def _trains_choice(job: Job) -> bool:
    """Where the choice stage follows, GRPO only improves the answers of each mode."""
    return not job.params.get("choice_follows")


def _chooses(skip_rate: float) -> bool:
    return 0.02 < skip_rate < 0.98


def _refuse_hopeless(job: Job, settings: Grpo, examples: int) -> None:
    if examples < settings.prompts_per_step:
        raise TonError(
            f"grpo.prompts_per_step is {settings.prompts_per_step}, but there are only {examples} training examples. "
            "Lower it or add examples."
        )
    if "sft" in job.inputs:
        rate = read_json(job.inputs["sft"] / "manifest.json")["figures"]["format_rate"]
        if rate < settings.min_format_rate:
            raise TonError(
                f"The SFT model is well-formed on {rate:.0%} of its probes, so GRPO would find no format to reward. "
                "Raise `sft.epochs` or `sft.learning_rate`, or set `grpo.min_format_rate: 0` to go on regardless."
            )
