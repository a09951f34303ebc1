"""Makes one asset's output, unless the store has it."""

import importlib
import threading
from collections.abc import Callable
from pathlib import Path

from ton_pipeline.dataset.reading import watched_files
from ton_pipeline.errors import TonError, advice_for
from ton_pipeline.execution.supervisor import run_in_worker
from ton_pipeline.experiment.dataset_keys import parse_dataset
from ton_pipeline.job import Event, Figures, Job
from ton_pipeline.pipeline.outputs import Outputs
from ton_pipeline.pipeline.plan import Node
from ton_pipeline.pipeline.stages import STAGES
from ton_pipeline.project import Project
from ton_pipeline.store.artifacts import Artifact
from ton_pipeline.store.fingerprints import fingerprint
from ton_pipeline.store.pins import pin


def materialize(
    project: Project,
    node: Node,
    report: Callable[[Event], None],
    *,
    isolate: bool = True,
    stop: threading.Event | None = None,
) -> tuple[Artifact, bool]:
    """The output, and whether it was computed now. With `isolate`, a stage that loads a model gets its own process."""
    outputs = Outputs(project)
    parents = {}
    for name, parent in node.parents.items():
        if (found := outputs.find(parent)) is None:
            raise TonError(f"{node.asset} needs {parent.asset}, which is stale or missing. Materialize that first.")
        parents[name] = found
    params, key, computed = outputs.params(node, pin), outputs.key(node), False
    assert key is not None

    def write(out: Path) -> Figures:
        nonlocal computed
        computed = True
        inputs = {name: parent.folder for name, parent in parents.items()}
        job, stage = Job(project, params, inputs, out, report, node.placement, key), STAGES[node.stage]
        if isolate and stage.uses_model:
            log = project.state / "logs" / f"{node.asset}.log"
            return run_in_worker(stage.module, job, log, trains=stage.trains, stop=stop or threading.Event())
        figures: Figures = importlib.import_module(stage.module).run(job)
        if node.stage == "dataset":
            _refuse_changed_data(project, node)
        return figures

    lineage = {
        "parameters": params,
        "parents": {name: {"key": parent.key, "content": parent.content} for name, parent in parents.items()},
    }
    try:
        artifact = outputs.store.build(node.stage, key, lineage, write)
        project.checkpoint(key).unlink(missing_ok=True)
        outputs.record_run(node, artifact)
    except Exception as error:
        if (advice := advice_for(error, project.root)) is None:
            raise
        raise TonError(advice) from error
    return artifact, computed


def _refuse_changed_data(project: Project, node: Node) -> None:
    """Otherwise new rows would be stored under the old files' key."""
    sources = parse_dataset(node.params["dataset"]).sources()
    if [fingerprint(project, watched_files(source, project)) for source in sources] != node.params["data_files"]:
        raise TonError("The data files changed while they were being read. Run again.")
