"""A trial: the real stages, shortened, on a small sample of the dataset. The whole run is projected from it."""

import math
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from ton_pipeline.choosing.sample import sample_of
from ton_pipeline.data.examples import subject_of
from ton_pipeline.data.schema import EXAMPLES
from ton_pipeline.errors import TonError
from ton_pipeline.example import Example
from ton_pipeline.project import Project
from ton_pipeline.runtime.outputs import Outputs
from ton_pipeline.runtime.params import edited
from ton_pipeline.runtime.plan import Node
from ton_pipeline.runtime.store.artifacts import Artifact

TRAINING_ROWS, VALIDATION_ROWS, HELD_OUT_ROWS = 32, 32, 8
HELD_OUT = "held_out"
"""The split of the sample that a trial evaluates on."""
DISAGREEMENT = 0.1
"""The share of examples on which two models are assumed to differ."""

Progress = list[tuple[float, int]]
"""A stage's reports on one kind of work: the time of each, and how many items were done by then."""


@dataclass(frozen=True)
class Trial:
    """The trial of one experiment."""

    scratch: Project
    """The project with a store and a cache of its own, so that the trial neither uses nor changes the user's."""
    nodes: dict[Node, Node]
    """The shortened node for each of the experiment's, with parents first."""
    examples: list[Example]
    """The whole dataset."""
    sample: list[Example]

    def output(self, node: Node) -> Artifact:
        """What the trial made in place of this node's output."""
        found = Outputs(self.scratch).find(self.nodes[node])
        assert found
        return found

    def projected_seconds(self, progress: Mapping[str, Iterable[Progress]]) -> dict[Node, float]:
        """The full time of each stage that loads a model, from the `progress` of each asset that the trial computed.

        Only the time between a stage's progress reports is scaled up. The rest, such as loading, is paid once.
        """
        # Arms that differ only in their steps share an output in the trial, so each looks up its time by that output.
        growing = {
            self.output(node).key: sum(map(working_seconds, progress[node.asset]))
            for node in self.nodes
            if node.asset in progress
        }
        seconds = {}
        for node in distinct(node for node in self.nodes if node.uses_model):
            output = self.output(node)
            whole_work = node.stage.work(node.params, self.examples)
            trial_work = node.stage.work(self.nodes[node].params, self.sample)
            repeats = whole_work / trial_work if trial_work else 1
            seconds[node] = output.manifest["seconds"] + growing.get(output.key, 0) * (repeats - 1)
        return seconds


def distinct(nodes: Iterable[Node]) -> list[Node]:
    """The first of each set of nodes that a run computes once, as it does a stage that several arms share."""
    first: dict[str, Node] = {}
    for node in nodes:
        first.setdefault(node.code_version, node)
    return list(first.values())


def working_seconds(progress: Progress) -> float:
    """The time of all the items at the steady pace. A slow first step is warm-up, and does not count towards it."""
    end, total = progress[-1]
    paces = [(end - start) / (total - done) for start, done in progress[:2] if done < total]
    return total * min(paces, default=0)


def shortened(nodes: list[Node], edits: Mapping[str, Any]) -> dict[Node, Node]:
    """Each node with its stage's `trial_edits` and these `edits`. It evaluates on `HELD_OUT`, and tells no tracker."""
    short: dict[Node, Node] = {}
    for node in nodes:
        own_edits = {
            **node.stage.trial_edits(node.params),
            "evaluate.splits": [HELD_OUT],
            "splits": [HELD_OUT],
            **edits,
        }
        short[node] = replace(
            node,
            params=edited(node.params, own_edits),
            parents={name: short[parent] for name, parent in node.parents.items()},
            placement=edited(node.placement, {"report_to": []}),
            checks=[edited(check, {"splits": [HELD_OUT]}) for check in node.checks],
        )
    return short


def draw_sample(nodes: list[Node], examples: list[Example], held_out_rows: int, *, only_timed: bool) -> list[Example]:
    """A few rows of `train` and `validation`, and as `HELD_OUT` more of them, on other images or questions.

    If none is left to hold out, a trial that is `only_timed` takes any rows, since nobody sees its answers.
    """
    shuffled = sample_of(examples, len(examples), seed=0)
    train = [example for example in shuffled if example.split == "train"]
    validation = [example for example in shuffled if example.split == "validation"]
    training_rows = min(max(TRAINING_ROWS, _largest_step(nodes)), math.ceil(len(train) / 2))
    taken = train[:training_rows] + validation[:VALIDATION_ROWS]

    seen = {subject_of(example) for example in taken}
    unseen = [example for example in train + validation if subject_of(example) not in seen]
    if not only_timed and not (unseen := [example for example in unseen if example.answer]):
        raise TonError(
            "The probe never sees the test split, and there are too few other rows with a gold. Add some to `train`, "
            "or use `ton run --trial`, which needs none."
        )
    return taken + [replace(example, split=HELD_OUT) for example in (unseen or shuffled)[:held_out_rows]]


def _largest_step(nodes: list[Node]) -> int:
    """The most prompts that a training step samples completions for. Repeating one would make the step cheaper."""
    footprints = (node.stage.footprint(node.params) for node in nodes)
    return max((each.prompts for each in footprints if each and each.steps and each.completions), default=0)


def scratch_project(project: Project, folder: Path, dataset: Node, sample: list[Example]) -> Project:
    """A project in `folder`, whose store has the sample as the output of `dataset`, and nothing else."""
    scratch = Project(project.root, str(folder.relative_to(project.root)))
    scratch.store.mkdir(parents=True)
    scratch.images.symlink_to(project.images, target_is_directory=True)
    logs = project.state / "logs" / "trial"  # an error names its stage's log, so that must outlive the folder
    logs.mkdir(parents=True, exist_ok=True)
    (scratch.state / "logs").symlink_to(logs, target_is_directory=True)
    if (pins := project.store / "pins.json").exists():
        shutil.copy(pins, scratch.store)
    whole = Outputs(project).find(dataset)
    assert whole

    def write(out: Path) -> dict[str, Any]:
        shutil.copytree(whole.folder, out, ignore=shutil.ignore_patterns("manifest.json"), dirs_exist_ok=True)
        table = EXAMPLES.open(whole).read()
        row_of = {example_id: row for row, example_id in enumerate(table["example_id"].to_pylist())}
        table = table.take([row_of[example.example_id] for example in sample])
        splits = pa.array([example.split for example in sample])
        EXAMPLES.write(out, table.set_column(table.column_names.index("split"), "split", splits))
        return whole.metrics

    outputs = Outputs(scratch)
    key = str(outputs.key(dataset))
    outputs.store.build(whole.stage, key, whole.parameters, {}, write, is_whole=lambda _: True, incidental=())
    return scratch


def resolvable_margin(subjects: int) -> float:
    """Half the 95% interval of a paired difference in accuracy, on that many independent images or questions."""
    return 1.96 * math.sqrt(DISAGREEMENT / subjects)
