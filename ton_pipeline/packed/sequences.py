"""Prompts, and what every engine takes and returns. Nothing of a model's own generation config applies."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from torch import Tensor

Ids = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Prompt:
    message: str
    """The user's turn."""
    text: str
    """The chat template's output, with one placeholder for each image."""
    images: tuple[Path, ...]
    ids: Ids
    """With each placeholder expanded to the image's tokens."""
    grids: tuple[Tensor, ...]
    frame: tuple[float, float]
    """The width and height in whose units a point is written."""


@dataclass(frozen=True)
class Request:
    """One completion. Requests that hold the same `Prompt` object share its work."""

    prompt: Prompt
    seed: int = 0
    forced: Ids = ()
    """Tokens that the completion starts with. They count towards `max_tokens`."""
    banned: Ids = ()
    """Tokens that may not come right after `forced`."""
    score_only: bool = False
    """Only the log-probabilities of the forced tokens are wanted, so an engine may stop after them."""


@dataclass(frozen=True)
class Generation:
    ids: Ids
    """With the forced tokens, and with the end token unless it is truncated."""
    truncated: bool
    forced_log_probs: tuple[float, ...] = ()
    """How likely the model found each forced token."""
    log_probs: tuple[float, ...] = ()
    """Of the sampled tokens, from an engine whose numbers may differ from the trainer's."""


class Engine(Protocol):
    def generate(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Generation]:
        """Samples from the whole vocabulary but the image token. A temperature of 0 is greedy."""
