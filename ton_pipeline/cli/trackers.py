"""Curves for the trackers in `report_to`, of stages that had finished before those were named."""

import shlex
from pathlib import Path

from ton_pipeline.runtime.outputs import Outputs
from ton_pipeline.runtime.plan import Node
from ton_pipeline.runtime.store.artifacts import Artifact
from ton_pipeline.training.tables import STEPS, VALIDATIONS, tracker_folder


def fill_trackers(outputs: Outputs, nodes: list[Node], computed: list[Node]) -> list[str]:
    """Returns the lines that say where the curves are, and where they are not."""
    lines, project = [], outputs.project
    for node in nodes:
        if STEPS not in node.stage.tables or not node.placement.report_to or not (found := outputs.find(node)):
            continue
        if node not in computed and (others := sorted(set(node.placement.report_to) - {"tensorboard"})):
            lines.append(f"Finished stages are not sent to {', '.join(others)}. `training_steps` has their curves.")
        if "tensorboard" in node.placement.report_to:
            lines.append(
                _tensorboard(found, tracker_folder(project, node.asset, found.key), project.state / "trackers")
            )
    return list(dict.fromkeys(lines))


def _tensorboard(artifact: Artifact, folder: Path, root: Path) -> str:
    if not any(folder.rglob("events.out.tfevents.*")):
        try:
            from tensorboard.summary import Writer
        except ImportError:
            return "report_to: `tensorboard` is not installed. Use `uv run --with tensorboard ton ...`."
        writer = Writer(str(folder))
        for group, table in {"train": STEPS, "eval": VALIDATIONS}.items():
            for record in table.read(artifact) if table.file_name in artifact.manifest["files"] else ():
                for name, value in record.items():
                    if isinstance(value, float):
                        writer.add_scalar(f"{group}/{name}", value, record["step"])
        writer.close()
    return f"Curves: tensorboard --logdir {shlex.quote(str(root))}"
