"""A stage's declaration of what it holds in memory. `ton estimate` turns that into bytes."""

from dataclasses import dataclass

SKIP_TOKENS = 32


@dataclass(frozen=True)
class Trained:
    rank: int
    """Of the adapter, or 0 where whole weights are tuned."""
    vision: bool
    four_bit: bool = False


@dataclass(frozen=True)
class Steps:
    """The optimizer steps of a stage that has them."""

    micro_batch_key: str
    micro_batch: int
    fit_micro_batch: bool
    """The experiment names no size, so on a GPU it is what fits."""
    checkpointing: bool | None
    reference: bool = False


@dataclass(frozen=True)
class Footprint:
    section: str
    """The section of the experiment file whose `engine` and `max_tokens` apply."""
    prompts: int
    """In a step, or decoded together."""
    completions: tuple[int, ...] = ()
    """The most tokens of each completion of a prompt. It is empty where the data decides."""
    max_tokens: int | None = None
    trained: Trained | None = None
    steps: Steps | None = None
    probed: int = 0
    """The examples whose activations it keeps."""
