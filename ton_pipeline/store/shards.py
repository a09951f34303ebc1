"""Generation in shards that outlive the run, so that no example is generated twice."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ton_pipeline.hashing import digest
from ton_pipeline.store.files import read_json, write_json

T = TypeVar("T")


def in_shards(
    folder: Path,
    items: Mapping[str, T],
    compute: Callable[[list[T]], Sequence[Any]],
    size: int,
    progress: Callable[[int, int], None],
) -> dict[str, Any]:
    """The JSON result for each item's key, computing only those that no shard in `folder` holds."""
    results: dict[str, Any] = {}
    for file in sorted(folder.glob("*.json")):
        results |= {key: value for key, value in read_json(file).items() if key in items}
    missing = [key for key in items if key not in results]
    for start in range(0, len(missing), size):
        progress(len(results), len(items))
        keys = missing[start : start + size]
        shard = dict(zip(keys, compute([items[key] for key in keys]), strict=True))
        write_json(folder / f"{digest(keys)}.json", shard)
        results |= shard
    progress(len(items), len(items))
    return results
