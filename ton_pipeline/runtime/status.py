"""Whether each asset is fresh, stale or missing, and why."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from ton_pipeline.runtime.ledger import LastRun, last_run
from ton_pipeline.runtime.outputs import Outputs
from ton_pipeline.runtime.params import Json
from ton_pipeline.runtime.plan import Node
from ton_pipeline.runtime.store.artifacts import Artifact

_HASHES = {
    "data_files": "the data files changed",
    "model_files": "the model's files changed",
    "version": "the stage's code changed ({stage})",
}


@dataclass(frozen=True)
class Status:
    asset: str
    state: Literal["fresh", "stale", "missing"]
    reason: str = ""


def status_of(node: Node, outputs: Outputs) -> Status:
    if outputs.find(node):
        return Status(node.asset, "fresh")
    last = last_run(outputs.project, node.asset)
    if last is None:
        return Status(node.asset, "missing", "it has not been run")
    if last.key == outputs.key(node) or not outputs.store.find(node.stage.name, last.key):
        return Status(node.asset, "missing", "its output was deleted or damaged")
    reasons = _causes(node, last.parameters, last.parents, outputs, set())
    return Status(node.asset, "stale", "; ".join(dict.fromkeys(reasons)))


def _causes(node: Node, parameters: Json, parents: Json, outputs: Outputs, seen: set[Node]) -> list[str]:
    """How a node differs from a stored output. A parent that differs is followed back to the keys that changed."""
    seen.add(node)
    causes = [node.absent] if node.absent else changes_since(node, parameters, outputs)
    for name, parent in node.parents.items():
        found, then = outputs.find(parent), parents.get(name)
        if parent in seen or (found and then and found.content == then["content"]):
            continue
        earlier = _earlier_output(parent, then, outputs) if then else None
        its = _causes(parent, earlier.parameters, earlier.parents, outputs, seen) if earlier else []
        causes += its or ([] if causes else [f"{parent.asset} {'changed' if found else 'is not fresh'}"])
    return causes + [f"it no longer starts from {name}" for name in parents if name not in node.parents]


def _earlier_output(parent: Node, then: Json, outputs: Outputs) -> LastRun | Artifact | None:
    """Parents with the same content share a child, which names only one. So the parent's own last run comes first."""
    last = last_run(outputs.project, parent.asset)
    return last if last and last.content == then["content"] else outputs.store.find(parent.stage.name, then["key"])


def is_recorded(node: Node, outputs: Outputs) -> bool:
    """Whether the node's output is stored and is also the one that Dagster last saw. A reverted edit breaks that."""
    found, last = outputs.find(node), last_run(outputs.project, node.asset)
    return bool(found and last and (last.content, last.code_version) == (found.content, node.code_version))


def changes_since(node: Node, parameters: Json, outputs: Outputs) -> list[str]:
    """Each key that differs from stored parameters, with both values."""
    params = outputs.params(node)
    return list(_changes(params.keyed(parameters), params.keyed(), node.stage.name))


def _changes(old: Json, new: Json, stage: str, prefix: str = "") -> Iterator[str]:
    for name in dict.fromkeys([*new, *old]):
        before, after, key = old.get(name), new.get(name), prefix + name
        if before == after:
            continue
        if key == "code":
            yield from (
                f"{own} changed" for own, content in (after or {}).items() if (before or {}).get(own) != content
            )
        elif key in _HASHES:
            yield _HASHES[key].format(stage=stage)
        elif isinstance(before, dict) and isinstance(after, dict):
            yield from _changes(before, after, stage, f"{key}.")
        else:
            yield f"{key} {json.dumps(before)} → {json.dumps(after)}"
