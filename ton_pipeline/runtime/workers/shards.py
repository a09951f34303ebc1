"""Generation in shards that outlive the run, so that no example is generated twice."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ton_pipeline.hashing import digest
from ton_pipeline.runtime.job import Job
from ton_pipeline.runtime.store.files import read_json, write_json

Shard = dict[str, Any]
Compute = Callable[[list[Any]], Sequence[Any]]
Start = Callable[[Job[Any]], AbstractContextManager[Compute]]
"""Starts an engine. Ray's workers receive it pickled."""


def in_shards(
    job: Job[Any],
    label: str,
    folder: Path,
    items: Mapping[str, Any],
    start: Start,
    size: int,
    is_final: Callable[[Any], bool] = lambda result: True,
) -> dict[str, Any]:
    """The JSON result for each item's key. An engine starts only if no shard in `folder` has a final one for some.

    The folder's name and an item's key must between them cover all that its result depends on.
    """
    results: dict[str, Any] = {}
    for file in sorted(folder.glob("*.json")):
        results |= {key: value for key, value in read_json(file, {}).items() if key in items and is_final(value)}
    missing = [key for key in items if key not in results]
    shards = [{key: items[key] for key in missing[at : at + size]} for at in range(0, len(missing), size)]
    for done in _computed(job, folder, shards, start) if shards else [{}]:
        results |= done
        job.progress(label, len(results), len(items))
    return results


def compute_shard(folder: Path, shard: Shard, compute: Compute) -> Shard:
    results = dict(zip(shard, compute(list(shard.values())), strict=True))
    write_json(folder / f"{digest(list(shard))}.json", results)
    return results


def _computed(job: Job[Any], folder: Path, shards: list[Shard], start: Start) -> Iterator[Shard]:
    if job.placement.execution.backend == "ray" and job.params.engine != "server":
        from ton_pipeline.runtime.workers import ray_cluster

        yield {}
        yield from ray_cluster.generate(
            job, shards, start, lambda shard, compute: compute_shard(folder, shard, compute)
        )
        return
    with start(job) as compute:
        yield {}
        yield from (compute_shard(folder, shard, compute) for shard in shards)
