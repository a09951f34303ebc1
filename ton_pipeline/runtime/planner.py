"""Asks each stage for its part in each arm. Planning needs no network, no model and no Dagster."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from ton_pipeline import machine
from ton_pipeline.errors import TonError
from ton_pipeline.plugins import is_plugin, plugin_digest
from ton_pipeline.project import Project
from ton_pipeline.runtime.auto import AutoValues
from ton_pipeline.runtime.experiment.loading import Experiment, load_experiments
from ton_pipeline.runtime.experiment.placement import Placement
from ton_pipeline.runtime.experiment.section import Section
from ton_pipeline.runtime.experiment.settings import Settings
from ton_pipeline.runtime.ledger import last_runs
from ton_pipeline.runtime.params import ModelFields, Params, edited
from ton_pipeline.runtime.plan import Node, Plan
from ton_pipeline.runtime.stage import Planned, SharedCode, Stage, Stages
from ton_pipeline.runtime.store.artifacts import Store
from ton_pipeline.runtime.store.fingerprints import fingerprint
from ton_pipeline.runtime.store.pins import read_pins

K = TypeVar("K", bound=Section)
P = TypeVar("P", bound=Params)


@dataclass(frozen=True)
class Scope:
    """One seed of one arm, as a stage sees it while it is planned."""

    project: Project
    experiment: Experiment
    arm: str
    seed: int
    settings: Settings
    auto: Callable[[str], str]
    """Gives the value of a key that says `auto`."""
    weights: Callable[[Path], str]
    folders: Collection[str]
    """The models that were folders when the experiment last ran. One that has moved must not pass for a Hub name."""
    nodes: dict[str, Node] = field(default_factory=dict)
    """The earlier stages that the arm has, by name."""

    def keys(self, kind: type[K]) -> K:
        assert isinstance(self.settings, kind)
        return self.settings

    def without_overrides(self) -> "Scope":
        return replace(self, settings=self.experiment.shared)

    def engine(self, section: str, written: str) -> Any:
        placement = self.keys(Placement)
        if written == "server" and not placement.server.url:
            raise TonError(f"`{section}` asks for a server. Give its address in `server.url`.")
        if written != "auto":
            return written
        return "vllm" if placement.vllm.python else self.auto(f"{section}.engine")

    def model(self) -> ModelFields:
        settings, folder = self.settings, self.project.path(self.settings.model)
        name, precision = settings.model, str(settings.precision)
        is_path = name[0] in "./~" or "\\" in name or name.count("/") > 1
        if not folder.is_dir() and (is_path or (name in self.folders and not settings.revision)):
            raise TonError(f"model: there is no folder {folder}. Paths are relative to the project.")
        return {
            "model": name,
            "revision": None if folder.is_dir() else settings.revision,
            "model_files": self.weights(folder) if folder.is_dir() else None,
            "trust_remote_code": settings.trust_remote_code,
            "precision": self.auto("precision") if precision == "auto" else precision,
            "image": settings.image,
        }

    def completed(self, stage: Stage[P], planned: Planned[P]) -> P:
        """The parameters with the stage's version and the code that it calls."""
        code = {}
        for called in planned.calls:
            if isinstance(called, SharedCode):
                code[called.name] = str(called.version)
            elif is_plugin(called):
                code[called] = plugin_digest(self.project, called)
        return planned.params.model_copy(update={"version": stage.version, "code": code})


def plan_project(
    project: Project, stages: Stages, files: dict[str, Path] | None = None, auto: Callable[[str], str] | None = None
) -> Plan:
    """Whatever a file holds, it leaves the others usable. `files` and `auto` make a plan of what is not to be run."""
    plan = Plan(project, stages)
    Store(project.store)  # these two refuse a newer or damaged store, which is no one file's fault
    read_pins(project)
    for name, file in (files or project.experiments()).items():
        try:
            experiments = load_experiments(project, file, stages)
            for stage in stages.values():
                experiments = [stage.with_needed_arms(project, each) for each in experiments]
            for clash in {each.name for each in experiments} & plan.reports.keys():
                raise TonError(f"another file defines the experiment `{clash}` too. Rename one.")
            plan.nodes[name] = [node for each in experiments for node in _nodes(project, stages, each, auto)]
            plan.reports.update((each.name, each.report) for each in experiments)
        except Exception as error:
            cause = str(error) if isinstance(error, TonError) else f"it cannot be used: {error}"
            plan.broken[name] = "\n".join(f"{file.name}: {line}" for line in cause.splitlines())
    return plan


def _nodes(project: Project, stages: Stages, experiment: Experiment, auto: Callable[[str], str] | None) -> list[Node]:
    nodes: dict[str, Node] = {}
    kept, weights = AutoValues(project, experiment.name), functools.cache(lambda folder: fingerprint(project, [folder]))
    folders = {run.model_folder for run in last_runs(project, experiment.name).values() if run.model_folder}

    def add(scope: Scope, stage: Stage[Any]) -> Node | None:
        resolved: dict[str, str] = {}

        def resolve(key: str) -> str:
            return resolved.setdefault(key, auto(key) if auto else kept.get(key, scope.arm) or machine.best_value(key))

        if (planned := stage.plan(replace(scope, auto=resolve))) is None:
            return None
        arm = None if planned.shared or stage.level == "experiment" else scope.arm
        seed = scope.seed if stage.level == "seed" else None
        numbered = seed is not None and len(scope.settings.seeds) > 1
        asset = "/".join(filter(None, [experiment.name, arm, f"seed-{seed}" if numbered else None, stage.name]))
        parents = {name: parent for name, parent in planned.parents.items() if parent}
        params, placement = scope.completed(stage, planned), _placement(scope, one_device=planned.one_device)
        node = Node(experiment.name, arm, seed, asset, stage, params, parents, placement, resolved, planned.absent)
        assert node.code_version  # parameters that cannot be hashed are this file's fault
        node = nodes.setdefault(asset, node)
        for each in node.lineage():
            if planned.check and each.uses_model and planned.check not in each.checks:
                each.checks.append(planned.check)
        return node

    for arm, settings in experiment.arms.items():
        for seed in settings.seeds:
            scope = Scope(project, experiment, arm, seed, settings, machine.best_value, weights, folders)
            for name, stage in stages.items():
                once = nodes.get(f"{experiment.name}/{name}") if stage.level == "experiment" else None
                if node := once or add(scope, stage):
                    scope.nodes[name] = node
    return list(nodes.values())


def _placement(scope: Scope, *, one_device: bool) -> Placement:
    own = scope.keys(Placement)
    placement = Placement(execution=own.execution, vllm=own.vllm, server=own.server, report_to=own.report_to)
    python = own.vllm.python and str(scope.project.path(own.vllm.python))
    alone = {"execution.devices": 1, "execution.strategy": "ddp"} if one_device else {}
    return edited(placement, {"vllm.python": python, **alone})
