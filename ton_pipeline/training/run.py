"""The inputs of one training stage: the model, the data, the settings and where to write."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from ton_pipeline.answers.prompts import Template
from ton_pipeline.example import Example
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.packed.sequences import Prompt
from ton_pipeline.project import Project
from ton_pipeline.runtime.experiment.placement import Placement
from ton_pipeline.training import ranks
from ton_pipeline.training.settings import Tuning, Validation


class GpuSizing(Protocol):
    """What fits a GPU that has `card` bytes."""

    def micro_batch(self, card: float) -> int: ...

    def vllm_share(self, card: float) -> float: ...


@dataclass(frozen=True)
class TrainingRun:
    source: ModelSource
    wording: Template
    examples: list[Example]
    """Of every split."""
    tuning: Tuning
    seed: int
    validation: Validation | None
    placement: Placement
    stage: str
    asset: str
    key: str
    """The store key of the output. It names the checkpoint to resume from."""
    out: Path
    progress: Callable[[str, int, int, str], None]
    warn: Callable[[str], None]
    gpu_sizing: Callable[[list[Prompt], int], GpuSizing]
    """From the prompts, and the tokens of the longest target."""

    @property
    def project(self) -> Project:
        return self.source.project

    @property
    def start(self) -> str:
        """The checkpoint that training starts from."""
        return "sft" if "sft" in self.source.checkpoints else "base"

    @property
    def sharded(self) -> bool:
        return self.placement.execution.strategy == "fsdp" and ranks.count() > 1

    def micro_batch(self, asked: int, prompts: list[Prompt], target_tokens: int = 0) -> int:
        """On a GPU, the size that suits every rank. Elsewhere the one that the experiment asks for."""
        if not (card := gpu_bytes()) or not self.source.prompter.family:
            return asked
        return min(ranks.gather(self.gpu_sizing(prompts, target_tokens).micro_batch(card)))


def gpu_bytes() -> int | None:
    """The memory of this process's GPU, if it has one."""
    return torch.cuda.mem_get_info()[1] if torch.cuda.is_available() else None
