"""A job: a stage's parameters and inputs. It holds only what the store key hashes, so no key can miss a setting."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from ton_pipeline.hashing import digest
from ton_pipeline.project import Project
from ton_pipeline.runtime.experiment.placement import Placement
from ton_pipeline.runtime.params import Params
from ton_pipeline.runtime.stage import DataCheck, Stage
from ton_pipeline.runtime.store.artifacts import Artifact
from ton_pipeline.runtime.store.files import write_json

P_co = TypeVar("P_co", bound=Params, covariant=True)
Metrics = dict[str, Any]


@dataclass(frozen=True)
class Event:
    """Progress on `text` when `total` is set, and otherwise a warning."""

    text: str
    done: int = 0
    total: int | None = None
    detail: str = ""

    def __str__(self) -> str:
        return self.text if self.total is None else f"{self.text} {self.done}/{self.total} {self.detail}".strip()

    @classmethod
    def of_progress(cls, line: str) -> Self | None:
        found = re.fullmatch(r"(.+?) (\d+)/(\d+) ?(.*)", line)
        return cls(found[1], int(found[2]), int(found[3]), found[4]) if found else None


def ignore(event: Event) -> None:
    pass


@dataclass(frozen=True)
class Job(Generic[P_co]):
    project: Project
    stage: Stage[Any]
    params: P_co
    inputs: dict[str, Artifact]
    """The output of each parent."""
    out: Path
    report: Callable[[Event], None] = ignore
    placement: Placement = field(default_factory=Placement)
    key: str = ""
    asset: str = ""
    checks: Sequence[DataCheck] = ()

    def quiet(self) -> Self:
        """For another process, or for loading a model a second time, which would repeat its warnings."""
        return replace(self, report=ignore)

    def progress(self, text: str, done: int, total: int, detail: str = "") -> None:
        self.report(Event(text, done, total, detail))

    def warn(self, text: str) -> None:
        self.report(Event(text))


def run_here(job: Job[Any]) -> Metrics:
    """Makes the checks that no earlier worker has passed on this data, and then runs the stage."""
    data = [artifact.content for artifact in job.inputs.values() if not artifact.parents]
    for check in job.checks:
        if not (passed := job.project.cache / "checks" / digest(check.as_json(), data)).exists():
            check.run(job)
            write_json(passed, True)
    return job.stage.run(job)
