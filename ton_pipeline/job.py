"""What a stage is given. It sees only the parameters in its key, so none can be left out of the key by mistake."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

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


def engine_of(params: dict[str, Any]) -> str | None:
    """What generates a stage's text, if it generates any."""
    sections = ("thoughts", "pass_rates", "grpo", "evaluate")
    return next((params[name].get("engine") for name in sections if name in params), None)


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
    key: str = ""

    @property
    def engine(self) -> str | None:
        return engine_of(self.params)

    def section(self, schema: type[S]) -> S:
        return schema.model_validate(self.params[schema.__name__.lower()])

    def placed(self, schema: type[S]) -> S:
        return schema.model_validate(self.placement.get(schema.__name__.lower(), {}))

    def as_json(self) -> dict[str, Any]:
        return {
            "project": [str(self.project.root), self.project.state_name],
            "inputs": {name: str(folder) for name, folder in self.inputs.items()},
            "out": str(self.out),
            **{name: getattr(self, name) for name in ("params", "placement", "key")},
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any], report: Callable[[Event], None]) -> Self:
        root, state_name = fields["project"]
        inputs = {name: Path(folder) for name, folder in fields["inputs"].items()}
        paths: dict[str, Any] = {
            "project": Project(Path(root), state_name),
            "inputs": inputs,
            "out": Path(fields["out"]),
        }
        return cls(**fields | paths, report=report)

    def quiet(self) -> Self:
        """For loading a model a second time, which would repeat its warnings."""
        return replace(self, report=lambda event: None)

    def progress(self, text: str, done: int, total: int, detail: str = "") -> None:
        self.report(Event(text, done, total, detail))

    def warn(self, text: str) -> None:
        self.report(Event(text))
