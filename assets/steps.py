"""The body of a stage's step."""

import contextlib
import functools
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dagster as dg

from ton_assets import previews
from ton_assets.executor import Run
from ton_pipeline.errors import TonError, advice_for
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.materialize import materialize
from ton_pipeline.runtime.plan import Node
from ton_pipeline.runtime.reporting import Reporter
from ton_pipeline.runtime.workers.supervisor import crash, end_with_parent, supervise


@contextlib.contextmanager
def step(root: Path) -> Iterator[None]:
    """Ends the step with its run, and gives a failure that the user can mend no traceback."""
    end_with_parent()
    try:
        yield
    except Exception as error:
        if (advice := advice_for(error, root)) is None:
            raise
        raise dg.Failure(advice, allow_retries=False) from None


def run_stage(context: dg.AssetExecutionContext, run: Run, node: Node) -> dg.MaterializeResult[Any]:
    if refusal := run.refused.get(node.experiment):
        raise TonError(refusal)
    project, worker = run.plan.project, functools.partial(_in_a_worker, context, run.file.parent)
    artifact, computed = materialize(project, node, Reporter(context.log), worker)
    if not computed:
        context.log.info("The store has this output already, so nothing was computed.")
    checks = []
    if node.stage.quality_check:  # it gates nothing, because Dagster skips a failed check on the next run
        quality, warn = node.stage.quality(node.params, artifact), dg.AssetCheckSeverity.WARN
        checks.append(
            dg.AssetCheckResult(passed=quality.passed, metadata=previews.rounded(quality.metrics), severity=warn)
        )
    return dg.MaterializeResult(
        data_version=dg.DataVersion(artifact.content),
        metadata={"computed": computed, **previews.metadata(project, node, artifact)},
        check_results=checks,
    )


def _in_a_worker(context: dg.AssetExecutionContext, scratch: Path, job: Job[Any]) -> Metrics:
    """The job and the messages are files of the project, which Ray's workers can reach too."""
    file = scratch / f"{os.getpid()}.job"
    file.write_bytes(pickle.dumps(job.quiet()))
    reader = dg.PipesFileMessageReader(str(file.with_suffix(".messages")))
    with dg.open_pipes_session(context, dg.PipesEnvContextInjector(), reader, {"job": str(file)}) as session:

        def finished() -> bool:
            failed = any("error" in message for message in session.get_custom_messages())
            return failed or session.message_handler.received_closed_message

        code = supervise(job, session.get_bootstrap_env_vars(), finished)
    result = {name: value for message in reversed(session.get_custom_messages()) for name, value in message.items()}
    if "metrics" in result:
        return dict(result["metrics"])
    raise TonError(result["error"]) if "error" in result else crash(job, code)
