"""`ton run --trial`."""

import functools

from ton_pipeline.cli.printing import print_table
from ton_pipeline.cli.progress import Display
from ton_pipeline.dataset.examples import read_examples
from ton_pipeline.pipeline.materialize import materialize
from ton_pipeline.pipeline.plan import Node
from ton_pipeline.pipeline.preflight import preflight
from ton_pipeline.pipeline.trial import DISAGREEMENT, resolvable_margin, trial
from ton_pipeline.project import Project
from ton_pipeline.warehouse.query import Result


def run_trial(project: Project, nodes: list[Node], display: Display) -> None:
    for warning in preflight(project, nodes):
        display.warn(warning)
    rows, margins = [], []
    with display:
        for dataset in (node for node in nodes if node.stage == "dataset"):
            whole, _ = materialize(project, dataset, functools.partial(display.event, dataset.asset))
            examples = read_examples(project, whole.folder)
            own = [node for node in nodes if node.experiment == dataset.experiment]
            rows += [(each.asset, each.peak_gb, each.hours) for each in trial(project, own, examples, display.event)]
            if images := len({example.images for example in examples if example.split == "test"}):
                margins.append(
                    f"The {images} test images of {dataset.experiment} resolve a difference in accuracy of about "
                    f"{100 * resolvable_margin(images):.0f} points, if two models differ on {DISAGREEMENT:.0%}."
                )
    total = ("all", max((row[1] for row in rows), default=None), sum(row[2] for row in rows))
    print_table(Result(["asset", "peak GB", "projected hours"], [*rows, total]))
    print("The hours are on the high side: a barely trained model writes at length, and no cache was used.")
    print(*margins, sep="\n")
