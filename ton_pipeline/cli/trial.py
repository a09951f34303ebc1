"""`ton run --trial`."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ton_assets.forkserver import start_forkserver
from ton_assets.launch import launch
from ton_pipeline.capacity.trial import (
    DISAGREEMENT,
    HELD_OUT_ROWS,
    Progress,
    Trial,
    draw_sample,
    resolvable_margin,
    scratch_project,
    shortened,
)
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
    """Shows progress and records its times. It drops warnings, which would be about the trial's own small size."""

    def __init__(self) -> None:
        super().__init__()
        self.progress: dict[str, dict[str, Progress]] = defaultdict(lambda: defaultdict(list))

    def event(self, asset: str, event: Event, at: float) -> None:
        if event.total is not None:
            self.progress[asset][event.text].append((at, event.done))
            super().event(asset, event, at)

    def finished(self, asset: str, at: float, *, computed: bool) -> None:
        self._hide(asset)


def run_trial(
    plan: Plan,
    nodes: list[Node],
    display: Display,
    held_out_rows: int = HELD_OUT_ROWS,
    edits: Mapping[str, Any] | None = None,
    read: Callable[[Trial], None] | None = None,
) -> None:
    """Runs the trial of each experiment and prints its projection. `read` sees its outputs before they are deleted."""
    project, datasets = plan.project, [node for node in nodes if not node.parents]
    start_forkserver(project)
    if missing := [dataset for dataset in datasets if not Outputs(project).find(dataset)]:
        with display:
            launch(plan, missing, display)
    for dataset in datasets:
        stored = Outputs(project).find(dataset)
        assert stored
        examples = read_examples(project, stored)
        own_nodes = [node for node in nodes if node.experiment == dataset.experiment]
        sample = draw_sample(own_nodes, examples, held_out_rows, only_timed=read is None)
        with running(project) as folder:
            scratch = scratch_project(project, folder / "trial", dataset, sample)
            trial = Trial(scratch, shortened(own_nodes, edits or {}), examples, sample)
            _print_projection(project, trial, _run(plan, trial))
            _print_resolution(dataset.experiment, examples)
            if read:
                read(trial)


def _run(plan: Plan, trial: Trial) -> dict[Node, float]:
    """Runs the shortened stages, and returns the projected seconds of the full ones."""
    nodes = list(trial.nodes.values())
    with _Stopwatch() as watch:
        launch(replace(plan, project=trial.scratch, nodes={"trial": nodes}, reports={}), nodes, watch)
    return trial.projected_seconds({asset: kinds.values() for asset, kinds in watch.progress.items()})


def _print_projection(project: Project, trial: Trial, seconds: dict[Node, float]) -> None:
    from ton_pipeline.capacity.estimate import Devices, known_estimates  # it loads torch

    found = known_estimates(trial.scratch, seconds, Devices.of_this_machine())
    estimated = {estimate.node: estimate.peak / 1e9 for estimate in found}
    measured = {node: trial.output(node).metrics["peak_gb"] for node in seconds}
    rows = [(node.asset, estimated.get(node), measured[node], seconds[node] / 3600) for node in seconds]
    hours = sum(seconds.values()) / 3600
    total = ("all", max(estimated.values(), default=None), max(measured.values(), default=None), hours)
    print_table(Result(["asset", "estimated GB", "measured GB", "projected hours"], [*rows, total]))
    print("The hours are on the high side: a barely trained model writes at length, and no cache was used.")
    outputs = Outputs(project)
    if done := sum(taken for node, taken in seconds.items() if outputs.find(node)):
        print(f"{done / 3600:.3f} of them are for stages that are stored already, and will not run again.")


def _print_resolution(experiment: str, examples: list[Example]) -> None:
    """How small a difference in accuracy the test split is large enough to show."""
    if subjects := {subject_of(example) for example in examples if example.split == "test"}:
        noun = "questions" if any(isinstance(subject, str) for subject in subjects) else "images"
        print(
            f"The {len(subjects)} test {noun} of {experiment} resolve a difference in accuracy of about "
            f"{100 * resolvable_margin(len(subjects)):.0f} points, if two models differ on {DISAGREEMENT:.0%}."
        )
