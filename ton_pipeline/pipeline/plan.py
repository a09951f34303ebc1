"""The assets that experiment files ask for. Planning needs no network, no model and no Dagster."""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ton_pipeline import machine
from ton_pipeline.dataset.reading import watched_files
from ton_pipeline.errors import TonError
from ton_pipeline.experiment.loading import Experiment, load_experiments
from ton_pipeline.experiment.schema import Settings
from ton_pipeline.hashing import digest, file_digest
from ton_pipeline.pipeline.stages import STAGES
from ton_pipeline.plugins import is_plugin, plugin_file
from ton_pipeline.project import Project
from ton_pipeline.store.fingerprints import fingerprint


@dataclass(frozen=True, eq=False)
class Node:
    experiment: str
    arm: str | None
    """None for a stage that all arms share."""
    seed: int | None
    asset: str
    stage: str
    params: dict[str, Any]
    """Everything that the output depends on but its parents, in the shape of the experiment file."""
    parents: dict[str, "Node"] = field(default_factory=dict)
    placement: dict[str, Any] = field(default_factory=dict)

    @functools.cached_property
    def code_version(self) -> str:
        """It covers the ancestors too, because Dagster's staleness moves only one step at a time."""
        return digest(self.stage, self.params, [parent.code_version for parent in self.parents.values()])[:12]


@dataclass(frozen=True)
class Plan:
    project: Project
    nodes: dict[str, list[Node]]
    """For each file, its nodes with parents first."""
    broken: dict[str, str]
    """For each file that cannot be used, the reason."""

    def all_nodes(self) -> list[Node]:
        return [node for nodes in self.nodes.values() for node in nodes]

    @property
    def version(self) -> str:
        return digest({node.asset: [node.code_version, node.placement] for node in self.all_nodes()}, self.broken)[:12]


def plan_project(project: Project) -> Plan:
    """A broken file leaves the others usable."""
    plan = Plan(project, {}, {})
    for name, file in project.experiments().items():
        try:
            nodes = plan_file(project, file)
            for clash in {node.experiment for node in nodes} & {node.experiment for node in plan.all_nodes()}:
                raise TonError(f"{file.name}: another file defines the experiment `{clash}` too. Rename one.")
            plan.nodes[name] = nodes
        except TonError as error:
            plan.broken[name] = str(error)
    return plan


def plan_file(project: Project, file: Path) -> list[Node]:
    experiments = load_experiments(project, file)
    try:
        return [node for experiment in experiments for node in _Planner(project, experiment).nodes()]
    except TonError as error:
        raise TonError(f"{file.name}: {error}") from error


class _Planner:
    def __init__(self, project: Project, experiment: Experiment) -> None:
        self.project, self.experiment = project, experiment
        self._nodes: dict[str, Node] = {}
        self._weights = functools.cache(lambda folder: fingerprint(project, [folder]))

    def nodes(self) -> list[Node]:
        options = self.experiment.dataset
        sources = options.sources()
        params = {
            "dataset": options.as_written(),
            "data_files": [fingerprint(self.project, watched_files(source, self.project)) for source in sources],
        }
        dataset = self._add("dataset", params, {}, code=[name for s in sources for name in (s.source, s.kind)])
        for arm, settings in self.experiment.arms.items():
            thoughts = self._thoughts(arm, settings, dataset) if settings.sft else None
            for seed in settings.seeds:
                self._run(arm, seed, settings, dataset, thoughts)
        return list(self._nodes.values())

    def _thoughts(self, arm: str, settings: Settings, dataset: Node) -> Node:
        def params(of: Settings) -> dict[str, Any]:
            engine = of.thoughts.engine
            if engine == "auto":
                engine = "vllm" if of.thoughts.python else machine.best_engine()
            thoughts = of.thoughts.model_dump(exclude={"python"}) | {"engine": engine}
            return {**self._model(of), "prompt": {"coordinates": of.prompt.coordinates}, "thoughts": thoughts}

        owner = None if params(settings) == params(self.experiment.shared) else arm
        python = settings.thoughts.python
        placement = {"python": str(self.project.path(python))} if python else {}
        code = [settings.thoughts.template]
        return self._add("thoughts", params(settings), {"dataset": dataset}, code=code, arm=owner, placement=placement)

    def _run(self, arm: str, seed: int, settings: Settings, dataset: Node, thoughts: Node | None) -> None:
        add = functools.partial(self._add, arm=arm, seed=seed, several_seeds=len(settings.seeds) > 1)
        written = settings.model_dump(mode="json")
        model = {**self._model(settings), "prompt": written["prompt"]}
        training = {**model, "tuning": written["tuning"], "seed": seed}
        prompt, kinds = [settings.prompt.template], [source.kind for source in self.experiment.dataset.sources()]
        trained: dict[str, Node] = {}
        if thoughts:
            corpus = add("corpus", {"corpus": written["corpus"], "seed": seed}, {"thoughts": thoughts})
            trained["sft"] = add(
                "sft", {**training, "sft": written["sft"]}, {"dataset": dataset, "corpus": corpus}, prompt
            )
        if settings.grpo:
            params = {**training, "grpo": written["grpo"], "scoring": written["scoring"]}
            trained["grpo"] = add(
                "grpo", params, {"dataset": dataset, **trained}, [*prompt, *kinds, *settings.grpo.rewards]
            )
        evaluate = written["evaluate"] | {"checkpoints": settings.checkpoints()}
        parents = {
            "dataset": dataset,
            **{name: node for name, node in trained.items() if name in settings.checkpoints()},
        }
        predictions = add("predictions", {**model, "evaluate": evaluate}, parents, prompt)
        add("scores", {"scoring": written["scoring"]}, {"dataset": dataset, "predictions": predictions}, kinds)

    def _model(self, settings: Settings) -> dict[str, Any]:
        precision = machine.best_precision() if settings.precision == "auto" else settings.precision
        params = {"model": settings.model, "precision": precision, "image": settings.image.model_dump()}
        folder = self.project.path(settings.model)
        if folder.is_dir():
            return {**params, "model_files": self._weights(folder)}
        if settings.model[0] in "./~" or "\\" in settings.model or settings.model.count("/") > 1:
            raise TonError(f"model: there is no folder {folder}. Paths are relative to the project.")
        return {**params, "revision": settings.revision}

    def _add(
        self,
        stage: str,
        params: dict[str, Any],
        parents: dict[str, Node],
        code: list[str] | None = None,
        *,
        arm: str | None = None,
        seed: int | None = None,
        several_seeds: bool = False,
        placement: dict[str, Any] | None = None,
    ) -> Node:
        """`code` lists the names that the stage calls. Those that are a user's put their file in its key."""
        own = {name: file_digest(plugin_file(self.project, name)) for name in code or [] if is_plugin(name)}
        params = {**params, "version": STAGES[stage].version, **({"code": own} if own else {})}
        name = self.experiment.name
        asset = "/".join(filter(None, [name, arm, f"seed-{seed}" if several_seeds else None, stage]))
        return self._nodes.setdefault(asset, Node(name, arm, seed, asset, stage, params, parents, placement or {}))
