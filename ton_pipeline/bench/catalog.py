"""The workloads. Unless one says otherwise, it is SmolVLM-256M with LoRA, on images that no cache has seen."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Workload:
    task: Literal["grpo", "passes", "sft", "evaluate", "stops"]
    """`passes` is the forward and backward passes of GRPO alone, against the PrefixGrouper package.
    `stops` labels thoughts of ten paragraphs, against a loop that prompts transformers again at each."""
    side: int
    """Of the image, in pixels."""
    beta: float = 0.0
    thought_tokens: int = 0
    """Where set, half of each group are skips and half are distinct thoughts of this length."""
    distinct: bool = False
    """No two skips of a group are alike either, and every group has right and wrong answers."""
    qwen: bool = False
    """A small Qwen2.5-VL shape with random weights, fully tuned with its vision tower."""
    generations: int = 8
    groups: int = 4


WORKLOADS = {
    "grpo-image": Workload("grpo", 512, beta=0.04),
    "grpo-small": Workload("grpo", 256),
    "grpo-mixed": Workload("grpo", 256, beta=0.04, thought_tokens=256),
    "grpo-distinct": Workload("grpo", 256, beta=0.04, thought_tokens=256, distinct=True),
    "grpo-prefix-grouper": Workload("passes", 256, thought_tokens=256, distinct=True),
    "grpo-qwen": Workload("grpo", 686, beta=0.04, qwen=True),
    "sft": Workload("sft", 512),
    "evaluate": Workload("evaluate", 512),
    "stops": Workload("stops", 256),
}
