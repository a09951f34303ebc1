"""A few steps of each stage, in a store of their own, from which the whole run is projected."""

import copy
import math
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ton_pipeline.dataset.examples import Example, held_out, read_examples
from ton_pipeline.job import Event
from ton_pipeline.pipeline.materialize import materialize
from ton_pipeline.pipeline.plan import Node
from ton_pipeline.pipeline.stages import STAGES
from ton_pipeline.project import Project

STEPS, TRAINING_ROWS, HELD_OUT_ROWS = 3, 32, 8
DISAGREEMENT = 0.1
"""The share of examples on which two models are taken to differ."""


@dataclass(frozen=True)
class Projection:
    asset: str
    peak_gb: float
    hours: float


def trial(
    project: Project, nodes: list[Node], examples: list[Example], report: Callable[[str, Event], None]
) -> Iterator[Projection]:
    """`examples` are the whole dataset's. With no cache to draw on, every measured step does its full work."""
    with tempfile.TemporaryDirectory(prefix="trial-", dir=project.state) as scratch:
        apart = Project(project.root, str(Path(scratch).relative_to(project.root)))
        (apart.store).mkdir()
        if (pins := project.store / "pins.json").exists():
            shutil.copy(pins, apart.store)
        small: dict[Node, Node] = {}
        sample: list[Example] = []
        for node in nodes:
            parents = {name: small[parent] for name, parent in node.parents.items()}
            small[node] = replace(node, params=_shortened(node, nodes, examples), parents=parents)
            spans: dict[str, list[float]] = {}

            def timed(event: Event, node: Node = node, spans: dict[str, list[float]] = spans) -> None:
                if event.total is not None:  # a trial's warnings would be about its own small size
                    spans.setdefault(event.text, []).append(time.monotonic())
                    report(node.asset, event)

            artifact, computed = materialize(apart, small[node], timed)
            if node.stage == "dataset":
                sample = read_examples(apart, artifact.folder)
            if computed and STAGES[node.stage].uses_model:
                work = sum(times[-1] - times[0] for times in spans.values())
                factor = _units(node, examples) / max(1, _units(small[node], sample))
                seconds = artifact.manifest["seconds"] - work + work * factor
                yield Projection(node.asset, artifact.figures["peak_gb"], seconds / 3600)


def resolvable_margin(images: int) -> float:
    """Half the 95% interval of a paired difference in accuracy, with each image as one observation."""
    return 1.96 * math.sqrt(DISAGREEMENT / images)


def _shortened(node: Node, nodes: list[Node], examples: list[Example]) -> dict[str, object]:
    params = copy.deepcopy(node.params)
    if node.stage == "dataset":
        training = max([TRAINING_ROWS, *(n.params["grpo"]["prompts_per_step"] for n in nodes if n.stage == "grpo")])
        limits = {example.split: training if example.split == "train" else HELD_OUT_ROWS for example in examples}
        params["dataset"] |= {"limit": limits, "max_rejected": 1}
    elif node.stage == "thoughts":
        params["thoughts"]["max_rejected"] = 1
    elif node.stage == "predictions":
        params["evaluate"]["timed"] = 0
    elif node.stage in ("sft", "grpo"):
        params[node.stage] |= {"steps": STEPS} | ({"min_format_rate": 0} if node.stage == "grpo" else {})
    return params


def _units(node: Node, examples: list[Example]) -> float:
    """What the stage's time grows with."""
    training = [example for example in examples if example.split == "train"]
    if node.stage == "thoughts":
        return sum(not example.thought for example in training)
    if node.stage == "pass_rates":
        return len(training)
    if node.stage in ("gains", "choice"):
        return float(min(len(training), node.parents.get("gains", node).params["choice"]["examples"]))
    if node.stage == "predictions":
        return len(held_out(examples, node.params["evaluate"]["splits"]))
    settings = node.params[node.stage]
    return float(settings["steps"] or settings["epochs"] * len(training) / settings["batch_size"])
