"""`ton run --trial`."""

import shutil
from collections import defaultdict
from dataclasses import replace

from ton_assets.launch import launch
from ton_pipeline.capacity.trial import DISAGREEMENT, resolvable_margin, shortened
from ton_pipeline.cli.printing import print_table
from ton_pipeline.cli.progress import Display
from ton_pipeline.data.examples import read_examples, subject_of
from ton_pipeline.example import Example
from ton_pipeline.project import Project
from ton_pipeline.results.warehouse.query import Result
from ton_pipeline.runtime.job import Event
from ton_pipeline.runtime.outputs import Outputs
from ton_pipeline.runtime.plan import Node, Plan
from ton_pipeline.runtime.runs import running


class _Stopwatch(Display):
    """Times each kind of work. It drops warnings, which would be about the trial's own small size."""

    def __init__(self) -> None:
        super().__init__()
        self.times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self.computed: set[str] = set()

    def event(self, asset: str, event: Event, at: float) -> None:
        if event.total is not None:
            self.times[asset][event.text].append(at)
            super().event(asset, event, at)

    def finished(self, asset: str, at: float, *, computed: bool) -> None:
        self.computed |= {asset} if computed else set()
        self._hide(asset)


def run_trial(plan: Plan, nodes: list[Node], display: Display) -> None:
    datasets = [node for node in nodes if not node.parents]
    with display:
        launch(plan, datasets, display)
    rows, margins = [], []
    for dataset in datasets:
        examples = _examples(plan.project, dataset)
        rows += _projections(plan, [node for node in nodes if node.experiment == dataset.experiment], examples)
        if subjects := {subject_of(example) for example in examples if example.split == "test"}:
            noun = "questions" if any(isinstance(subject, str) for subject in subjects) else "images"
            margins.append(
                f"The {len(subjects)} test {noun} of {dataset.experiment} resolve a difference in accuracy of about "
                f"{100 * resolvable_margin(len(subjects)):.0f} points, if two models differ on {DISAGREEMENT:.0%}."
            )
    total = ("all", max((row[1] for row in rows), default=None), sum(row[2] for row in rows))
    print_table(Result(["asset", "peak GB", "projected hours"], [*rows, total]))
    print("The hours are on the high side: a barely trained model writes at length, and no cache was used.")
    print(*margins, sep="\n")


def _projections(plan: Plan, nodes: list[Node], examples: list[Example]) -> list[tuple[str, float, float]]:
    """In a store of its own, with no cache to draw on, every measured step does its full work."""
    project, small, rows = plan.project, shortened(nodes, examples), []
    with running(project) as scratch, _Stopwatch() as watch:
        apart = Project(project.root, str(scratch.relative_to(project.root) / "trial"))
        apart.store.mkdir(parents=True)
        if (pins := project.store / "pins.json").exists():
            shutil.copy(pins, apart.store)
        launch(replace(plan, project=apart, nodes={"trial": [*small.values()]}, reports={}), [*small.values()], watch)
        sample, outputs = _examples(apart, small[nodes[0]]), Outputs(apart)
        for node, short in small.items():
            if node.uses_model and node.asset in watch.computed and (artifact := outputs.find(short)):
                work = sum(times[-1] - times[0] for times in watch.times[node.asset].values())
                factor = node.stage.work(node.params, examples) / max(1, node.stage.work(short.params, sample))
                seconds = artifact.manifest["seconds"] - work + work * factor
                rows.append((node.asset, artifact.metrics["peak_gb"], seconds / 3600))
    return rows


def _examples(project: Project, dataset: Node) -> list[Example]:
    found = Outputs(project).find(dataset)
    assert found
    return read_examples(project, found)
