"""Every output in the store, whose it is, and whether it is current. The warehouse and `ton gc` both go by this."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ton_pipeline.runtime.ledger import Owner, last_run, last_runs, read_owners
from ton_pipeline.runtime.outputs import Outputs
from ton_pipeline.runtime.params import Json
from ton_pipeline.runtime.plan import Plan
from ton_pipeline.runtime.stage import Stage
from ton_pipeline.runtime.status import changes_since, status_of
from ton_pipeline.runtime.store.artifacts import Artifact

GONE = "its experiment file is gone"
UNOWNED = "no experiment is known to have made it"


@dataclass(frozen=True)
class Entry:
    """A stored output, as one of its owners sees it."""

    stage: Stage[Any]
    artifact: Artifact
    owner: Owner | None
    lineage: list[Artifact]
    """Its ancestors that are still stored, with parents first, and then itself."""
    stale_reason: str | None
    """None for an output that its asset stands for now."""
    latest: bool
    """It is current, or it is the last of an experiment whose file is broken or whose data is away."""

    @property
    def parameters(self) -> Json:
        """Its own and its ancestors', in the shape of an experiment file."""
        merged: Json = {}
        for each in self.lineage:
            for name, value in each.parameters.items():
                merged[name] = merged.get(name, {}) | value if isinstance(value, dict) else value
        return merged


class Inventory:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.outputs, self.owners = plan, Outputs(plan.project), read_owners(plan.project)
        self._nodes = {node.asset: node for node in plan.all_nodes()}
        self.stored = [(stage, each) for name, stage in plan.stages.items() for each in self.outputs.stored(name)]
        self._by_key = {each.key: each for _, each in self.stored}

    @functools.cached_property
    def unplannable(self) -> dict[str, str]:
        """The experiments that have stored something and cannot be planned now, each with the reason."""
        reasons: dict[str, str] = {}
        for experiment in {owner.experiment for _, each in self.stored for owner in self.owners.get(each.key, ())}:
            if nodes := self.plan.nodes_of(experiment):
                absent = (node.absent for node in nodes if node.absent and not self.outputs.find(node))
                reason = next(absent, None)
            else:
                reason = self.plan.broken.get(self.plan.file_of(experiment) or "", GONE)
            reasons |= {experiment: reason} if reason else {}
        return dict(sorted(reasons.items()))

    @functools.cached_property
    def out_of_date(self) -> dict[str, str]:
        """The experiments that have a file, and results that are no longer current. Each has the first reason."""
        reasons = {name: reason for name, reason in self.unplannable.items() if reason != GONE}
        for node in self._nodes.values():
            if node.experiment in reasons or self.outputs.find(node):
                continue
            if last_run(self.plan.project, node.asset):
                reasons[node.experiment] = f"{status_of(node, self.outputs).reason} ({node.asset})"
        return reasons

    @functools.cached_property
    def entries(self) -> list[Entry]:
        """An entry for each output and owner. The current ones come first, in the plan's order."""
        current = {
            self.outputs.owner(node): (node.stage, found)
            for node in self._nodes.values()
            if (found := self.outputs.find(node))
        }
        entries, users = [], defaultdict[str, list[Owner]](list)
        for owner, (stage, artifact) in current.items():
            entries.append(Entry(stage, artifact, owner, self._lineage(artifact, owner), None, latest=True))
            users[artifact.key].append(owner)
        for stage, artifact in self.stored:
            entries += self._stale_entries(stage, artifact, users[artifact.key])
        return entries

    def _stale_entries(self, stage: Stage[Any], artifact: Artifact, users: list[Owner]) -> Iterator[Entry]:
        """An entry for each owner that the output was made for and that is not among its present `users`."""
        recorded = self.owners.get(artifact.key, [])
        makers = recorded if stage.level == "seed" else [replace(owner, seed=None) for owner in recorded]
        if not makers and not users:
            yield Entry(stage, artifact, None, self._lineage(artifact, None), UNOWNED, latest=False)
        newest = {owner.asset: owner for owner in [*makers, *users]}
        for owner in dict.fromkeys(makers):
            lineage, is_newest = self._lineage(artifact, owner), newest[owner.asset] == owner
            has_all_ancestors = len(lineage) > len(owner.ancestors)
            if owner not in users and (is_newest or has_all_ancestors):
                latest = is_newest and (owner.asset, artifact.key) in self._last_of_the_unplannable
                yield Entry(stage, artifact, owner, lineage, self._stale_reason(owner, lineage), latest)

    def _lineage(self, artifact: Artifact, owner: Owner | None) -> list[Artifact]:
        if owner:
            return [*(self._by_key[key] for key in owner.ancestors if key in self._by_key), artifact]
        parents = filter(None, (self._by_key.get(parent["key"]) for parent in artifact.parents.values()))
        return [*{each.key: each for parent in parents for each in self._lineage(parent, None)}.values(), artifact]

    def _stale_reason(self, owner: Owner, lineage: list[Artifact]) -> str:
        if owner.experiment in self.unplannable:
            return self.unplannable[owner.experiment]
        if (node := self._nodes.get(owner.asset)) is None:
            return f"the experiment no longer has {owner.asset}"
        then = {each.stage: each.parameters for each in lineage}
        changes = [
            change
            for each in node.lineage()
            if each.stage.name in then
            for change in changes_since(each, then[each.stage.name], self.outputs)
        ]
        return "; ".join(dict.fromkeys(changes)) or "an output that it was made from has changed or is missing"

    @functools.cached_property
    def _last_of_the_unplannable(self) -> set[tuple[str, str]]:
        """Each asset's last output, where that was made from the last outputs of its parents."""
        last: set[tuple[str, str]] = set()
        order = list(self.plan.stages)
        for experiment in (name for name, reason in self.unplannable.items() if reason != GONE):
            runs = {a: run for a, run in last_runs(self.plan.project, experiment).items() if a.split("/")[-1] in order}
            contents: set[str] = set()
            for asset in sorted(runs, key=lambda asset: order.index(asset.split("/")[-1])):
                if all(parent["content"] in contents for parent in runs[asset].parents.values()):
                    contents.add(runs[asset].content)
                    last.add((asset, runs[asset].key))
        return last
