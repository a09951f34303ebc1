"""The parameters of the stages that train or sample."""

from ton_pipeline.errors import TonError
from ton_pipeline.runtime.experiment.placement import Placement
from ton_pipeline.runtime.experiment.settings import Prompt
from ton_pipeline.runtime.footprint import Trained
from ton_pipeline.runtime.params import ModelFields, PromptedParams
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.stages.keys import PipelineKeys
from ton_pipeline.training.settings import Tuning, Validation

TRIAL_STEPS = 3
VLLM_TEMPERATURES = 0.01, 2
"""The range in which vLLM samples. It refuses a higher temperature, and raises a lower one that is not 0."""


class TrainingParams(PromptedParams):
    tuning: Tuning
    seed: int
    validation: Validation | None = None

    @property
    def trained(self) -> Trained:
        tuning = self.tuning
        return Trained(tuning.rank if tuning.method == "lora" else 0, tuning.vision, tuning.bits == 4)


class TrainingFields(ModelFields):
    prompt: Prompt
    tuning: Tuning
    seed: int


def training_fields(scope: Scope) -> TrainingFields:
    tuning = scope.keys(PipelineKeys).tuning
    if scope.keys(Placement).execution.strategy == "fsdp" and tuning.method == "lora":
        raise TonError("`execution.strategy: fsdp` is for `tuning.method: full`. LoRA has little to shard.")
    return {**scope.model(), "prompt": scope.settings.prompt, "tuning": tuning, "seed": scope.seed}


def engine_for_sampling(scope: Scope, section: str, written: str, temperature: float) -> str:
    """The engine of a section that has a temperature. `auto` means vLLM only where vLLM takes that."""
    lowest, highest = VLLM_TEMPERATURES
    if temperature == 0 or lowest <= temperature <= highest:
        return str(scope.engine(section, written))
    if written in ("vllm", "server"):
        raise TonError(
            f"{section}.temperature is {temperature:g}, and vLLM samples at {lowest} to {highest} only. "
            f"Change it, or set `{section}.engine: transformers`."
        )
    return "transformers"


def check_batch(key: str, size: int, placement: Placement) -> None:
    if size % (devices := placement.execution.devices):
        raise TonError(
            f"{key} is {size}, which does not divide among {devices} devices. "
            f"Make it {(size // devices + 1) * devices}, or change `execution.devices`."
        )
