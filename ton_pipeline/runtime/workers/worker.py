"""The entry point of a stage's own process. Dagster Pipes brings its job, and carries its progress and its result."""

import functools
import os
import pickle
import sys
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from dagster_pipes import (
    DAGSTER_PIPES_CONTEXT_ENV_VAR,
    DAGSTER_PIPES_MESSAGES_ENV_VAR,
    PipesContext,
    PipesMappingParamsLoader,
    open_dagster_pipes,
)

from ton_pipeline import machine
from ton_pipeline.errors import TonError, advice_for
from ton_pipeline.importing import import_for_good
from ton_pipeline.runtime.job import Job, run_here
from ton_pipeline.runtime.reporting import Reporter
from ton_pipeline.runtime.workers import ray_cluster
from ton_pipeline.runtime.workers.notices import fallbacks_to
from ton_pipeline.runtime.workers.supervisor import kill_tree


def work(variables: dict[str, str]) -> None:
    """Runs the stage as one of its ranks. The first reports, and any may fail it."""
    pipes, job = _open(variables)
    try:
        with fallbacks_to(job.warn):
            metrics = run_here(job)
    except Exception as error:
        if (advice := advice_for(error, job.project.root)) is None:
            raise
        pipes.report_custom_message({"error": advice})
    else:
        if _is_first():
            pipes.report_custom_message({"metrics": {**metrics, "peak_gb": round(machine.peak_bytes() / 1e9, 2)}})


def main() -> None:
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    variables = {name: os.environ[name] for name in (DAGSTER_PIPES_CONTEXT_ENV_VAR, DAGSTER_PIPES_MESSAGES_ENV_VAR)}
    pipes, job = _open(variables)
    if job.stage.trains and job.placement.execution.backend == "ray":
        try:
            cluster = ray_cluster.Cluster(job.project, job.placement.execution, job.warn)
            cluster.train(functools.partial(work, variables))
        except TonError as error:
            pipes.report_custom_message({"error": str(error)})
    else:
        import_for_good(["peft", "trl.trainer.grpo_trainer"] if job.stage.trains else ["peft"])
        work(variables)
    if _is_first():
        pipes.close()


def _open(variables: dict[str, str]) -> tuple[PipesContext, Job[Any]]:
    pipes = open_dagster_pipes(params_loader=PipesMappingParamsLoader(variables))
    job: Job[Any] = pickle.loads(Path(pipes.get_extra("job")).read_bytes())
    return pipes, replace(job, report=Reporter(pipes.log)) if _is_first() else job


def _is_first() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _end_with_supervisor() -> None:
    """Standard input closes when the supervisor dies, even by SIGKILL."""
    os.read(sys.stdin.fileno(), 1)
    kill_tree(os.getpid())


if __name__ == "__main__":
    from ton_pipeline.runtime.workers import worker  # under its own name, by which Ray's workers find `work`

    worker.main()
