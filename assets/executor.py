"""How every run is executed, wherever it was launched: on Dagster's multiprocess executor, from a pinned plan."""

import os
import pickle
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import dagster as dg
from dagster._core.executor import child_process_executor

from ton_assets.announcements import announce_warehouse
from ton_assets.forkserver import PRELOADED
from ton_assets.names import asset_key
from ton_pipeline.capacity.preflight import preflight
from ton_pipeline.errors import TonError
from ton_pipeline.results.publishing import publish
from ton_pipeline.runtime.outputs import Outputs
from ton_pipeline.runtime.plan import Plan
from ton_pipeline.runtime.runs import running
from ton_pipeline.runtime.workers.devices import side_by_side
from ton_pipeline.stages.baseline import refuse_a_wrong_baseline

PINNED = "TON_PINNED_RUN"
"""The variable that names the file of the run which a step's process belongs to."""


@dataclass(frozen=True)
class Run:
    """Each step's process builds the definitions anew. It builds them from this, so that no edit reaches a run."""

    plan: Plan
    file: Path
    """It lies in the run's scratch folder."""
    refused: dict[str, str]
    """For each experiment that cannot run here, the reason."""

    @classmethod
    def read(cls, file: str) -> Self:
        run: Self = pickle.loads(Path(file).read_bytes())
        return run


@contextmanager
def pinned(plan: Plan, refused: dict[str, str]) -> Iterator[Run]:
    with running(plan.project) as folder:
        run = Run(plan, folder / "run.pickle", refused)
        run.file.write_bytes(pickle.dumps(run))
        yield run


def executor_of(plan: Plan, *, is_pinned: bool) -> dg.ExecutorDefinition:
    @dg.executor(name="multiprocess")
    def executor(context: dg.InitExecutorContext) -> dg.Executor:
        selected = context.job.get_definition().asset_layer.executable_asset_keys
        nodes = [node for node in plan.all_nodes() if node.uses_model and asset_key(node) in selected]
        together = side_by_side(node.placement.execution for node in nodes)
        # Dagster waits this long for each step in turn. Its own 20 ms take time from a CPU that is training.
        child_process_executor.TICK = 0.5 / together
        config = {
            "max_concurrent": together,
            "retries": {"disabled": {}},
            "start_method": {"forkserver": {"preload_modules": PRELOADED}},
        }
        create, stock = dg.multiprocess_executor.executor_creation_fn, dg.multiprocess_executor
        assert create
        return _Executor(create(dg.InitExecutorContext(context.job, stock, config, context.instance)), plan, is_pinned)

    return executor


class _Executor(dg.Executor):
    """Checks before the first step, and publishes after the last, whether the run is whole, partial or failed."""

    def __init__(self, steps: dg.Executor, plan: Plan, is_pinned: bool) -> None:
        self._steps, self._plan, self._is_pinned = steps, plan, is_pinned

    @property
    def retries(self) -> Any:
        return self._steps.retries

    def execute(self, plan_context: Any, execution_plan: Any) -> Iterator[dg.DagsterEvent]:
        with ExitStack() as stack:
            if not self._is_pinned:
                run = stack.enter_context(pinned(self._plan, self._refusals(plan_context)))
                os.environ[PINNED] = str(run.file)
                stack.callback(os.environ.pop, PINNED)
            if not self._plan.project.is_scratch:
                stack.callback(self._publish, plan_context.instance)
            yield from self._steps.execute(plan_context, execution_plan)

    def _refusals(self, context: Any) -> dict[str, str]:
        plan, outputs, refused = self._plan, Outputs(self._plan.project), {}
        selected = context.job.get_definition().asset_layer.executable_asset_keys
        for experiment in plan.reports:
            nodes = [node for node in plan.nodes_of(experiment) if asset_key(node) in selected]
            pending = [node for node in nodes if not outputs.find(node)]
            try:
                for warning in preflight(plan.project, pending):
                    context.log.warning(warning)
                if any(node.uses_model for node in pending):
                    refuse_a_wrong_baseline(plan, experiment)
            except TonError as error:
                refused[experiment] = str(error)
        return refused

    def _publish(self, instance: dg.DagsterInstance) -> None:
        publish(self._plan.project)
        announce_warehouse(self._plan.project, instance)
