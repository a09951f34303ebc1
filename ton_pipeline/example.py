"""An example, as the stages after the dataset and users' functions see it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple


class Turn(NamedTuple):
    """A message of a conversation. Its role is `system`, `user` or `assistant`."""

    role: str
    text: str
    images: int = 0
    """How many of the example's images it shows. The turns take them in order, and the question gets the rest."""


@dataclass(frozen=True)
class Example:
    example_id: str
    split: str
    images: tuple[Path, ...]
    question: str
    answer: str
    """The gold. It is empty where the row has none, which `dataset.golds: optional` allows."""
    kind: str
    thought: str | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    """The source's own columns."""
    history: tuple[Turn, ...] = ()
    """What comes before the question: the row's own system prompt, and earlier turns."""
