"""Prompts, and what every engine takes and returns. Nothing of a model's own generation config applies."""

from collections.abc import Callable, Sequence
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
class Cutoff:
    """Which tokens may be sampled. After the temperature they apply in this order, as in transformers."""

    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


@dataclass(frozen=True)
class Branching:
    """Greedy side completions, which leave a completion at set points and do not change it."""

    is_point: Callable[[Sequence[int]], bool]
    """Whether a branch leaves after these first tokens of the completion. It is never asked about all of them."""
    forced: Ids
    """What each branch starts with."""
    max_tokens: int
    """Of a branch, after `forced`."""
    end_ids: frozenset[int] = frozenset()
    """Tokens that end a branch, besides those that end any completion."""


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
    cutoff: Cutoff = Cutoff()
    branching: Branching | None = None
    """Only `PackedDecoder` takes it."""


@dataclass(frozen=True)
class Generation:
    ids: Ids
    """With the forced tokens, and with the end token unless it is truncated."""
    truncated: bool
    forced_log_probs: tuple[float, ...] = ()
    """How likely the model found each forced token."""
    log_probs: tuple[float, ...] = ()
    """Of the sampled tokens, from an engine whose numbers may differ from the trainer's."""
    branches: tuple[tuple[int, Ids], ...] = ()
    """For each branch in order: how many tokens of the completion came before it, and its own after the forced."""


class Engine(Protocol):
    def generate(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Generation]:
        """Samples within each request's cutoff, and never the image token. A temperature of 0 is greedy."""


def through_the_end(ids: Sequence[int], end_ids: frozenset[int]) -> Ids:
    """The tokens up to and with the first that ends a completion. Without one, all of them."""
    return tuple(ids[: next((index + 1 for index, token in enumerate(ids) if token in end_ids), None)])
