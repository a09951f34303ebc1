"""What a stage is given. It sees only the parameters in its key, so none can be left out of the key by mistake."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from ton_pipeline.project import Project

S = TypeVar("S", bound=BaseModel)
Figures = dict[str, Any]


@dataclass(frozen=True)
class Event:
    """Progress on `text` when `total` is set, and otherwise a warning."""

    text: str
    done: int = 0
    total: int | None = None
    detail: str = ""


@dataclass(frozen=True)
class Job:
    project: Project
    params: dict[str, Any]
    inputs: dict[str, Path]
    """The output folder of each parent stage."""
    out: Path
    report: Callable[[Event], None]
    placement: dict[str, Any] = field(default_factory=dict)
    """Where the work runs, which changes no key."""

    def section(self, schema: type[S]) -> S:
        return schema.model_validate(self.params[schema.__name__.lower()])

    def progress(self, text: str, done: int, total: int, detail: str = "") -> None:
        self.report(Event(text, done, total, detail))

    def warn(self, text: str) -> None:
        self.report(Event(text))
