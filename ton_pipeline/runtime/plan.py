"""The assets that experiment files ask for."""

import functools
from dataclasses import dataclass, field
from typing import Any

from ton_pipeline.hashing import digest
from ton_pipeline.project import Project
from ton_pipeline.runtime.experiment.placement import Placement
from ton_pipeline.runtime.experiment.settings import Report
from ton_pipeline.runtime.params import ModelParams, Params
from ton_pipeline.runtime.stage import DataCheck, Stage, Stages


@dataclass(frozen=True, eq=False)
class Node:
    experiment: str
    arm: str | None
    """None for a stage that all arms share."""
    seed: int | None
    asset: str
    stage: Stage[Any]
    params: Params
    parents: dict[str, "Node"]
    placement: Placement
    auto: dict[str, str]
    """What each key that says `auto` stands for."""
    absent: str | None
    checks: list[DataCheck] = field(default_factory=list)
    """Its own and its descendants'."""

    @property
    def uses_model(self) -> bool:
        return isinstance(self.params, ModelParams)

    @functools.cached_property
    def code_version(self) -> str:
        """It covers the ancestors too, because Dagster's staleness moves only one step at a time."""
        parents = [parent.code_version for parent in self.parents.values()]
        return digest(self.stage.name, self.params.keyed(), parents)[:12]

    def lineage(self) -> list["Node"]:
        """Its ancestors, with parents first, and then itself."""
        return list(dict.fromkeys([*(each for parent in self.parents.values() for each in parent.lineage()), self]))


@dataclass(frozen=True)
class Plan:
    project: Project
    stages: Stages
    nodes: dict[str, list[Node]] = field(default_factory=dict)
    """For each file, its nodes with parents first."""
    broken: dict[str, str] = field(default_factory=dict)
    """For each file that cannot be used, the reason."""
    reports: dict[str, Report] = field(default_factory=dict)
    """For each experiment, how its arms are compared."""

    def all_nodes(self) -> list[Node]:
        return [node for nodes in self.nodes.values() for node in nodes]

    def nodes_of(self, experiment: str) -> list[Node]:
        return [node for node in self.all_nodes() if node.experiment == experiment]

    def file_of(self, experiment: str) -> str | None:
        """The name by which it is run. An experiment that is one of a file's `parts` runs under the file's."""
        planned = (name for name, nodes in self.nodes.items() if any(node.experiment == experiment for node in nodes))
        broken = (name for name in self.broken if experiment == name or experiment.startswith(f"{name}-"))
        return next(planned, None) or max(broken, key=len, default=None)

    @property
    def version(self) -> str:
        assets = {node.asset: [node.code_version, node.placement.model_dump()] for node in self.all_nodes()}
        return digest(assets, self.broken, [report.model_dump() for report in self.reports.values()])[:12]
