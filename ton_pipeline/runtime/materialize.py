"""Makes one asset's output, unless the store has it."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ton_pipeline.errors import TonError, advice_for
from ton_pipeline.project import Project
from ton_pipeline.runtime import ledger
from ton_pipeline.runtime.auto import AutoValues
from ton_pipeline.runtime.job import Event, Job, Metrics, run_here
from ton_pipeline.runtime.outputs import Outputs
from ton_pipeline.runtime.plan import Node
from ton_pipeline.runtime.store.artifacts import Artifact
from ton_pipeline.runtime.store.pins import pin

Worker = Callable[[Job[Any]], Metrics]


def materialize(
    project: Project, node: Node, report: Callable[[Event], None], worker: Worker = run_here
) -> tuple[Artifact, bool]:
    """The output, and whether it was computed now. `worker` runs a stage that loads a model."""
    try:
        return _materialize(project, node, report, worker if node.uses_model else run_here)
    except Exception as error:
        if (advice := advice_for(error, project.root)) is None:
            raise
        raise TonError(advice) from error


def _materialize(project: Project, node: Node, report: Callable[[Event], None], run: Worker) -> tuple[Artifact, bool]:
    commits = functools.partial(pin, project)
    params, outputs, inputs = node.params.pinned(commits), Outputs(project), {}
    for name, parent in node.parents.items():
        if (found := outputs.find(parent)) is None:
            raise TonError(f"{node.asset} needs {parent.asset}, which is stale or missing. Materialize that first.")
        inputs[name] = found
    artifact, computed = outputs.find(node), False
    key = artifact.key if artifact else str(outputs.key(node))
    ledger.claim(project, key, outputs.owner(node))
    AutoValues(project, node.experiment).keep(node.auto)

    def write(out: Path) -> Metrics:
        nonlocal computed
        computed = True
        checks = [check.pinned(commits) for check in node.checks]
        return run(Job(project, node.stage, params, inputs, out, report, node.placement, key, node.asset, checks))

    artifact = artifact or outputs.store.build(
        node.stage.name,
        key,
        params.as_json(),
        inputs,
        write,
        is_whole=functools.partial(node.stage.is_whole, project),
        incidental=[table.file_name for table in node.stage.tables if table.incidental],
        predecessor=_by_other_code(outputs, node),
    )
    project.checkpoint(key).unlink(missing_ok=True)
    ledger.record_run(project, node.asset, artifact, node.code_version)
    return artifact, computed


def _by_other_code(outputs: Outputs, node: Node) -> Artifact | None:
    """The asset's last output, if another version of the code made it."""
    last, now = ledger.last_run(outputs.project, node.asset), node.params.as_json()
    if last and any(last.parameters.get(name) != now.get(name) for name in ("version", "code")):
        return outputs.store.find(node.stage.name, last.key)
    return None
