"""Generation on Ray Data and training on Ray Train. Every node sees the project at the same path."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

from ton_pipeline import machine
from ton_pipeline.errors import TonError, advice_for
from ton_pipeline.project import Project
from ton_pipeline.runtime.experiment.placement import Execution

RESTARTS = 3
"""Of training, after a lost worker. Each goes on from the last checkpoint."""


def environment(execution: Execution) -> dict[str, str]:
    """Ray swaps a loopback address for the machine's outward one, unless it is imported with its cluster mode off."""
    return {} if execution.address else {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def gpus_at(address: str) -> int:
    """How many GPUs the cluster has now. One that does not answer has none, and its stages will say why."""
    import ray

    try:
        with ray.init(address, logging_level="error", log_to_driver=False):
            return int(ray.cluster_resources().get("GPU", 0))
    except (ConnectionError, ValueError):
        return 0


@dataclass(frozen=True)
class Cluster:
    project: Project
    execution: Execution
    warn: Callable[[str], None]

    def generate(
        self,
        shards: list[Any],
        start: Callable[[], AbstractContextManager[Any]],
        work: Callable[[Any, Any], Any],
        gpus_each: int,
    ) -> Iterator[Any]:
        """Yields `work(engine, shard)` for each shard, in any order. Ray repeats a lost worker's shards elsewhere."""
        import ray
        from ray import cloudpickle

        workers = min(self.execution.devices, len(shards))
        gpus = self._connect(workers, gpus_each)
        root = self.project.root

        class Generate:
            def __init__(self) -> None:
                self.stack, self.engine = ExitStack(), None

            def __call__(self, batch: dict[str, Any]) -> dict[str, list[bytes]]:
                try:
                    self.engine = self.engine or self.stack.enter_context(start())
                    results = [work(self.engine, cloudpickle.loads(shard)) for shard in batch["shard"]]
                except Exception as error:
                    if (advice := advice_for(error, root)) is None:
                        raise
                    results = [TonError(advice)]
                return {"result": [cloudpickle.dumps(result) for result in results]}

        ray.data.DataContext.get_current().enable_progress_bars = False
        items = [{"shard": cloudpickle.dumps(shard)} for shard in shards]
        pool = ray.data.ActorPoolStrategy(
            min_size=1, initial_size=workers, max_size=workers, max_tasks_in_flight_per_actor=1
        )
        mapped = ray.data.from_items(items, override_num_blocks=len(items)).map_batches(
            Generate, batch_size=1, compute=pool, num_cpus=1, num_gpus=gpus, scheduling_strategy="SPREAD"
        )
        for batch in mapped.iter_batches(batch_size=None, prefetch_batches=0):
            for result in map(cloudpickle.loads, batch["result"]):
                if isinstance(result, TonError):
                    raise result
                yield result

    def train(self, work: Callable[[], None]) -> None:
        from ray.train import FailureConfig, RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        workers, scratch = self.execution.devices, self.project.cache / "ray"
        gpus, name = self._connect(workers, 1), uuid.uuid4().hex
        try:
            TorchTrainer(
                lambda: work(),  # Ray asks for a function's name, which a partial lacks
                scaling_config=ScalingConfig(num_workers=workers, use_gpu=bool(gpus)),
                run_config=RunConfig(name, str(scratch), failure_config=FailureConfig(max_failures=RESTARTS)),
            ).fit()
        finally:
            shutil.rmtree(scratch / name, ignore_errors=True)

    def _connect(self, workers: int, gpus_each: int) -> int:
        """Returns the GPUs for each worker, which is 0 on a cluster without any."""
        import ray

        address = self.execution.address
        if not ray.is_initialized():
            local: dict[str, Any] = {} if address else {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
            variables = machine.NO_TELEMETRY | machine.worker_environment()
            variables |= {name: os.environ[name] for name in ("HF_HOME", "HF_HUB_OFFLINE") if name in os.environ}
            try:
                ray.init(address or "local", runtime_env={"env_vars": variables}, **local)
            except (ConnectionError, ValueError) as error:
                raise TonError(f"execution.address: there is no Ray cluster at `{address}`: {error}") from error
        resources = ray.cluster_resources()
        kind, each = ("GPU", gpus_each) if "GPU" in resources else ("CPU", 1)
        if resources.get(kind, 0) < workers * each:
            self.warn(f"Waiting for {workers * each} {kind}s. The Ray cluster has {resources.get(kind, 0):.0f}.")
        return each if kind == "GPU" else 0
