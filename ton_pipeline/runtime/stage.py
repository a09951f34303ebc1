"""The base class of a pipeline stage. Each module of `ton_pipeline.stages` defines one, as `STAGE`."""

import importlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar

from ton_pipeline.example import Example
from ton_pipeline.project import Project
from ton_pipeline.runtime.experiment.placement import Placement
from ton_pipeline.runtime.experiment.section import Section
from ton_pipeline.runtime.footprint import Footprint
from ton_pipeline.runtime.params import Json, Params, PromptedParams
from ton_pipeline.runtime.store.artifacts import Artifact
from ton_pipeline.runtime.store.tables import Table

if TYPE_CHECKING:
    from ton_pipeline.runtime.experiment.loading import Experiment
    from ton_pipeline.runtime.job import Job, Metrics
    from ton_pipeline.runtime.plan import Node
    from ton_pipeline.runtime.planner import Scope

P = TypeVar("P", bound=Params)


class DataCheck(PromptedParams):
    """A check that needs the data and the tokenizer. The first worker on the way to its stage makes it."""

    def run(self, job: "Job[Any]") -> None:
        raise NotImplementedError


class SharedCode(NamedTuple):
    """Code that several stages call. Raising its version makes them all stale."""

    name: str
    version: int


@dataclass(frozen=True)
class Planned(Generic[P]):
    """A stage's part in one arm."""

    params: P
    parents: "Mapping[str, Node | None]" = field(default_factory=dict)
    """Those that are None are left out."""
    calls: Sequence[str | SharedCode] = ()
    """What it calls by name. A user's function puts its file in the key, and shared code its version."""
    shared: bool = False
    """One output serves all arms that say so."""
    one_device: bool = False
    absent: str | None = None
    """Which of the user's files are not there, if any."""
    check: DataCheck | None = None


@dataclass(frozen=True)
class Preview:
    """What the UI shows of an output."""

    table: Table
    columns: Sequence[str]
    parent: str | None = None
    """The parent that holds the table, if the output does not."""
    curves: Sequence[str] = ()


@dataclass(frozen=True)
class Quality:
    """A check that the UI shows beside the asset. It gates nothing."""

    passed: bool
    metrics: dict[str, Any]


class Stage(Generic[P]):
    """A subclass's docstring describes its asset. A declaration imports no torch, so that planning stays quick."""

    version: int = 1
    """Raise it with any change of code that changes the stage's output. That makes stored outputs stale."""
    level: Literal["experiment", "arm", "seed"] = "seed"
    """There is an output for each of these."""
    keys: type[Section] | None = None
    """The top-level keys that it adds to experiment files."""
    trains: bool = False
    tables: Sequence[Table] = ()
    preview: Preview | None = None
    quality_check: tuple[str, str] | None = None
    """The name and the description of what `quality` checks."""

    @property
    def name(self) -> str:
        return type(self).__module__.rpartition(".")[2]

    def with_needed_arms(self, project: Project, experiment: "Experiment") -> "Experiment":
        """The experiment with any arm that this stage's results need and that its file lacks."""
        return experiment

    def plan(self, scope: "Scope") -> Planned[P] | None:
        """None where the arm has no such stage."""
        raise NotImplementedError

    def run(self, job: "Job[P]") -> "Metrics":
        """Writes the output into `job.out`. It imports torch itself, if it needs it."""
        raise NotImplementedError

    def check(self, params: P, placement: Placement) -> None:
        """Raises, before any work, for settings that cannot run on these devices."""

    def essential(self, parameters: Json) -> Json:
        """The parameters that always matter. Whether a change of the others does is for `still_holds` to say."""
        return parameters

    def still_holds(self, project: Project, stored: Artifact, parents: Mapping[str, Artifact]) -> bool:
        """Whether an output with the same parents and essential parameters is what the stage would make now."""
        return False

    def footprint(self, params: P) -> Footprint | None:
        """What it holds in memory, if it loads the model."""
        return None

    def quality(self, params: P, artifact: Artifact) -> Quality:
        raise NotImplementedError

    def trial_edits(self, params: P) -> dict[str, Any]:
        """The keys that shorten it for `ton run --trial`."""
        return {}

    def work(self, params: P, examples: list[Example]) -> float:
        """What its time grows with."""
        return sum(example.split == "train" for example in examples)

    def shared_files(self, project: Project, artifact: Artifact) -> Iterable[Path]:
        """The output's files that lie outside its folder, because outputs share them."""
        return ()

    def is_whole(self, project: Project, artifact: Artifact) -> bool:
        """Whether its shared files are all there."""
        return True


Stages = Mapping[str, Stage[Any]]


def load_stages(package: str, names: Sequence[str]) -> Stages:
    return {name: importlib.import_module(f"{package}.{name}").STAGE for name in names}
