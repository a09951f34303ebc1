"""What the declarations of the stages that train have in common."""

from pathlib import Path

from ton_pipeline.errors import TonError
from ton_pipeline.project import Project
from ton_pipeline.runtime.experiment.placement import Placement
from ton_pipeline.runtime.experiment.settings import Prompt
from ton_pipeline.runtime.footprint import Trained
from ton_pipeline.runtime.params import ModelFields, PromptedParams
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.store.tables import FLAG, INT, REAL, Table
from ton_pipeline.training.settings import SftKeys, Tuning, Validation

TRIAL_STEPS = 3
_METRICS = "loss reward kl skip_rate mean_tokens accuracy format_rate truncated_rate flat_group_rate"
TIMINGS = Table("timings", {"step": INT, "seconds": REAL}, incidental=True)
STEPS: Table = Table(
    "steps",
    {"step": INT, **dict.fromkeys(_METRICS.split(), REAL)},
    name="training_steps",
    description="One row for each optimizer step of SFT and GRPO.",
    labels=["experiment", "arm", "seed", "stage"],
    select=lambda artifact: f"FROM {STEPS.scan(artifact)} JOIN {TIMINGS.scan(artifact)} USING (step) ORDER BY step",
    added={"seconds": REAL},
)
_VALIDATED = ("utility", "accuracy", "skip_rate", "mean_tokens", "format_rate")
VALIDATIONS = Table(
    "validations",
    {"step": INT, "n": INT, **dict.fromkeys(_VALIDATED, REAL), "kept": FLAG},
    name="validation_steps",
    description="One row for each evaluation on the validation split during SFT and GRPO.",
    labels=STEPS.labels,
)


class TrainingParams(PromptedParams):
    tuning: Tuning
    seed: int

    @property
    def trained(self) -> Trained:
        tuning = self.tuning
        return Trained(tuning.rank if tuning.method == "lora" else 0, tuning.vision, tuning.bits == 4)


class ValidatedParams(TrainingParams):
    validation: Validation | None = None


class TrainingFields(ModelFields):
    prompt: Prompt
    tuning: Tuning
    seed: int


def training_fields(scope: Scope) -> TrainingFields:
    tuning = scope.keys(SftKeys).tuning
    if scope.keys(Placement).execution.strategy == "fsdp" and tuning.method == "lora":
        raise TonError("`execution.strategy: fsdp` is for `tuning.method: full`. LoRA has little to shard.")
    return {**scope.model(), "prompt": scope.settings.prompt, "tuning": tuning, "seed": scope.seed}


def tracker_folder(project: Project, asset: str, key: str) -> Path:
    return project.state / "trackers" / asset / key[:12]


def check_batch(key: str, size: int, placement: Placement) -> None:
    if size % (devices := placement.execution.devices):
        raise TonError(
            f"{key} is {size}, which does not divide among {devices} devices. "
            f"Make it {(size // devices + 1) * devices}, or change `execution.devices`."
        )
