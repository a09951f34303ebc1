"""An example, as the stages after the dataset and users' functions see it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Example:
    example_id: str
    split: str
    images: tuple[Path, ...]
    question: str
    answer: str
    kind: str
    thought: str | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    """The source's own columns."""
