"""Generation in shards that outlive the run, so that no example is generated twice."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ton_pipeline.engines.factory import RequestLimits, open_engine
from ton_pipeline.hashing import digest
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.packed.sequences import Engine
from ton_pipeline.runtime.experiment.placement import Placement
from ton_pipeline.runtime.store.files import read_json, write_json
from ton_pipeline.runtime.workers import ray_cluster

Shard = dict[str, Any]
Start = Callable[[ModelSource], AbstractContextManager[Engine]]
Work = Callable[[Engine, ModelSource, list[Any]], Sequence[Any]]
"""Gives a JSON result for each of some tasks. Ray's workers receive it pickled, as they do `Start`."""


@dataclass(frozen=True)
class ShardedRunner:
    """Works through many tasks with a model's engine, in this process or on Ray."""

    source: ModelSource
    placement: Placement
    progress: Callable[[str, int, int], None]

    def engine_at(self, checkpoint: str, limits: RequestLimits) -> Start:
        return functools.partial(open_engine, placement=self.placement, checkpoint=checkpoint, limits=limits)

    def run(
        self,
        label: str,
        folder: Path,
        tasks: Mapping[str, Any],
        start: Start,
        work: Work,
        size: int,
        is_final: Callable[[Any], bool] = lambda result: True,
    ) -> dict[str, Any]:
        """The result for each task's key. An engine starts only if the shards in `folder` lack a final one for some.

        The folder's name and a task's key must between them cover all that its result depends on.
        """
        results: dict[str, Any] = {}
        for file in sorted(folder.glob("*.json")):
            results |= {key: value for key, value in read_json(file, {}).items() if key in tasks and is_final(value)}
        missing = [key for key in tasks if key not in results]
        shards = [{key: tasks[key] for key in missing[at : at + size]} for at in range(0, len(missing), size)]
        self.progress(label, len(results), len(tasks))
        for done in self._computed(folder, shards, start, work) if shards else ():
            results |= done
            self.progress(label, len(results), len(tasks))
        return results

    def _computed(self, folder: Path, shards: list[Shard], start: Start, work: Work) -> Iterator[Shard]:
        source, placement = self.source, self.placement
        if placement.execution.backend == "ray" and source.params.engine != "server":
            quiet = replace(source, warn=lambda text: None)
            gpus = placement.vllm.tensor_parallel if source.params.engine == "vllm" else 1
            cluster = ray_cluster.Cluster(source.project, placement.execution, source.warn)
            compute = functools.partial(_compute, folder, work, quiet)
            yield from cluster.generate(shards, functools.partial(start, quiet), compute, gpus)
            return
        with start(source) as engine:
            yield from (_compute(folder, work, source, engine, shard) for shard in shards)


def _compute(folder: Path, work: Work, source: ModelSource, engine: Engine, shard: Shard) -> Shard:
    results = dict(zip(shard, work(engine, source, list(shard.values())), strict=True))
    write_json(folder / f"{digest(list(shard))}.json", results)
    return results
