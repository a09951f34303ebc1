"""The assets that experiment files ask for. Planning needs no network, no model and no Dagster."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ton_pipeline import machine
from ton_pipeline.errors import TonError
from ton_pipeline.experiment.loading import Experiment, load_experiments
from ton_pipeline.experiment.schema import MICRO_BATCH_KEYS, PRICES, Report, Settings
from ton_pipeline.hashing import digest, file_digest
from ton_pipeline.pipeline.dataset_params import dataset_params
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
    reports: dict[str, Report]
    """For each experiment, how its arms are compared."""

    def all_nodes(self) -> list[Node]:
        return [node for nodes in self.nodes.values() for node in nodes]

    @property
    def version(self) -> str:
        assets = {node.asset: [node.code_version, node.placement] for node in self.all_nodes()}
        return digest(assets, self.broken, [report.model_dump() for report in self.reports.values()])[:12]


def plan_project(
    project: Project, files: dict[str, Path] | None = None, adjust: Callable[[Experiment], Experiment] | None = None
) -> Plan:
    """A broken file leaves the others usable. `files` and `adjust` make a plan of what is not to be run."""
    plan = Plan(project, {}, {}, {})
    for name, file in (files or project.experiments()).items():
        try:
            experiments = [adjust(each) if adjust else each for each in load_experiments(project, file)]
            nodes = _nodes(project, file, experiments)
            for clash in {node.experiment for node in nodes} & {node.experiment for node in plan.all_nodes()}:
                raise TonError(f"{file.name}: another file defines the experiment `{clash}` too. Rename one.")
            plan.nodes[name] = nodes
            plan.reports.update((experiment.name, experiment.report) for experiment in experiments)
        except TonError as error:
            plan.broken[name] = str(error)
    return plan


def _nodes(project: Project, file: Path, experiments: list[Experiment]) -> list[Node]:
    try:
        return [node for experiment in experiments for node in _Planner(project, experiment).nodes()]
    except TonError as error:
        raise TonError(f"{file.name}: {error}") from error


class _Planner:
    def __init__(self, project: Project, experiment: Experiment) -> None:
        self.project, self.experiment = project, experiment
        self._nodes: dict[str, Node] = {}
        self._kinds = [source.kind for source in experiment.dataset.sources()]
        self._weights = functools.cache(lambda folder: fingerprint(project, [folder]))

    def nodes(self) -> list[Node]:
        options = self.experiment.dataset
        code = [name for source in options.sources() for name in (source.source, source.kind)]
        dataset = self._add("dataset", dataset_params(self.project, options, self._code("dataset", code)), {}, code)
        for arm, settings in self.experiment.arms.items():
            thoughts = self._thoughts(arm, settings, dataset) if settings.sft else None
            for seed in settings.seeds:
                self._run(arm, seed, settings, dataset, thoughts)
        return list(self._nodes.values())

    def _thoughts(self, arm: str, settings: Settings, dataset: Node) -> Node:
        def params(of: Settings) -> dict[str, Any]:
            thoughts = _with_engine(of, "thoughts") | ({"engine": "server"} if of.thoughts.teacher else {})
            scoring = {"scoring": of.scoring.model_dump()} if of.thoughts.verify else {}
            return {**self._base_model(of), "thoughts": thoughts, **scoring}

        owner = None if params(settings) == params(self.experiment.shared) else arm
        code = [settings.thoughts.template, *(self._kinds if settings.thoughts.verify else [])]
        node = self._add("thoughts", params(settings), {"dataset": dataset}, code, arm=owner, settings=settings)
        if (needs := _needs(settings)) not in node.placement.setdefault("later", []):
            node.placement["later"].append(needs)
        return node

    def _pass_rates(self, arm: str, settings: Settings, dataset: Node) -> Node:
        sampling = {"engine": _with_engine(settings, "evaluate")["engine"], "samples": settings.corpus.samples}
        params = {**self._base_model(settings), "pass_rates": sampling, "scoring": settings.scoring.model_dump()}
        return self._add("pass_rates", params, {"dataset": dataset}, self._kinds, arm=arm, settings=settings)

    def _run(self, arm: str, seed: int, settings: Settings, dataset: Node, thoughts: Node | None) -> None:
        add = functools.partial(self._add, arm=arm, seed=seed, settings=settings)
        written = settings.model_dump(mode="json")
        model = {**self._model(settings), "prompt": written["prompt"]}
        training = {**model, "tuning": written["tuning"], "seed": seed}
        prompt, kinds = [settings.prompt.template], self._kinds
        trained: dict[str, Node] = {}
        if thoughts:
            measured = {"pass_rates": self._pass_rates(arm, settings, dataset)} if settings.corpus.adaptive else {}
            dropout = {"corpus": settings.corpus.model_dump(exclude={"samples"}), "seed": seed}
            corpus = add("corpus", dropout, {"thoughts": thoughts, **measured})
            trained["sft"] = add(
                "sft", {**training, "sft": written["sft"]}, {"dataset": dataset, "corpus": corpus}, prompt
            )
        if settings.grpo:
            params = {**training, **_grpo_params(settings), "scoring": written["scoring"]}
            trained["grpo"] = add(
                "grpo", params, {"dataset": dataset, **trained}, [*prompt, *kinds, *settings.grpo.rewards]
            )
            trained["grpo"].placement["later"] = [] if thoughts else [_needs(settings)]
        if settings.choice:  # its model takes the place of GRPO's, under the same name
            trained["grpo"] = self._choice(add, settings, training, {"dataset": dataset, "grpo": trained["grpo"]})
        evaluate = _with_engine(settings, "evaluate") | {"checkpoints": settings.checkpoints()}
        parents: dict[str, Node] = {
            "dataset": dataset,
            **{name: node for name, node in trained.items() if name in evaluate["checkpoints"]},
        }
        predictions = add("predictions", {**model, "evaluate": evaluate}, parents, prompt)
        add("scores", {"scoring": written["scoring"]}, {"dataset": dataset, "predictions": predictions}, kinds)

    def _choice(
        self, add: Callable[..., Node], settings: Settings, training: dict[str, Any], parents: dict[str, Node]
    ) -> Node:
        """The prices enter only here, so changing one repeats neither GRPO nor the measuring of gains."""
        assert settings.grpo and settings.choice
        grpo, prompt = _with_engine(settings, "grpo"), [settings.prompt.template]
        measuring = {
            "grpo": {key: grpo[key] for key in ("engine", "max_tokens", "rewards")},
            "choice": {"examples": settings.choice.examples},
            "scoring": settings.scoring.model_dump(),
        }
        gains = add("gains", training | measuring, parents, [*prompt, *self._kinds, *settings.grpo.rewards])
        gains.placement["batch_size"] = settings.evaluate.batch_size
        prices = {"grpo": {key: grpo[key] for key in PRICES}}
        choice: Node = add("choice", training | prices, {**parents, "gains": gains}, prompt)
        choice.placement["execution"] |= {"devices": 1, "strategy": "ddp"}
        return choice

    def _base_model(self, settings: Settings) -> dict[str, Any]:
        return {**self._model(settings), "prompt": {"coordinates": settings.prompt.coordinates}}

    def _model(self, settings: Settings) -> dict[str, Any]:
        precision = machine.best_precision() if settings.precision == "auto" else settings.precision
        params: dict[str, Any] = {"model": settings.model, "precision": precision, "image": settings.image.model_dump()}
        params |= {"trust_remote_code": True} if settings.trust_remote_code else {}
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
        settings: Settings | None = None,
    ) -> Node:
        params = params | self._code(stage, code or [])
        name = self.experiment.name
        numbered = settings and seed is not None and len(settings.seeds) > 1
        asset = "/".join(filter(None, [name, arm, f"seed-{seed}" if numbered else None, stage]))
        placement: dict[str, Any] = {"asset": asset}
        if settings and STAGES[stage].uses_model:
            placement |= self._placement(settings)
        if settings and stage in MICRO_BATCH_KEYS:  # the default stays in the parameters, so no key depends on the card
            placement["fit_micro_batch"] = MICRO_BATCH_KEYS[stage] not in getattr(settings, stage).model_fields_set
        return self._nodes.setdefault(asset, Node(name, arm, seed, asset, stage, params, parents, placement))

    def _code(self, stage: str, names: list[str]) -> dict[str, Any]:
        """`names` are those that the stage calls. Those that are a user's put their file in its key."""
        own = {name: file_digest(plugin_file(self.project, name)) for name in names if is_plugin(name)}
        return {"version": STAGES[stage].version, **({"code": own} if own else {})}

    def _placement(self, settings: Settings) -> dict[str, Any]:
        placement = settings.model_dump(include={"execution", "vllm", "server", "report_to"})
        if settings.vllm.python:
            placement["vllm"]["python"] = str(self.project.path(settings.vllm.python))
        return placement


def _with_engine(settings: Settings, name: str) -> dict[str, Any]:
    section: dict[str, Any] = getattr(settings, name).model_dump(mode="json")
    best = "vllm" if settings.vllm.python else machine.best_engine()
    return section | ({"engine": best} if section["engine"] == "auto" else {})


def _grpo_params(settings: Settings) -> dict[str, Any]:
    """Where the choice stage follows, GRPO trains both modes and knows no price."""
    grpo = {key: value for key, value in _with_engine(settings, "grpo").items() if key not in PRICES[1:]}
    return {"grpo": grpo | {"think_price": 0.0}, "choice_follows": True} if settings.choice else {"grpo": grpo}


def _needs(settings: Settings) -> dict[str, Any]:
    """What an arm's first stage checks on behalf of its later ones."""
    price = settings.grpo and settings.grpo.price_key()
    fast_only = {
        "grpo.engine": settings.grpo and settings.grpo.engine in ("vllm", "server"),
        f"grpo.{price}": price,
        "execution.strategy": settings.execution.strategy == "fsdp",
    }
    return {
        "template": settings.prompt.template,
        "splits": settings.evaluate.splits,
        "evaluate_tokens": settings.evaluate.max_tokens,
        "grpo_tokens": settings.grpo and settings.grpo.max_tokens,
        "method": settings.tuning.method,
        "fast_only": next((key for key, used in fast_only.items() if used), None),
    }
