"""Finds the stored output of each node of a plan. It goes by the node's key, and never takes the latest output."""

import functools

from ton_pipeline.hashing import digest
from ton_pipeline.project import Project
from ton_pipeline.runtime.ledger import Owner
from ton_pipeline.runtime.params import Params
from ton_pipeline.runtime.plan import Node
from ton_pipeline.runtime.store.artifacts import Artifact, Store
from ton_pipeline.runtime.store.pins import pinned


class Outputs:
    """A view of the store at one moment."""

    def __init__(self, project: Project) -> None:
        self.project, self.store = project, Store(project.store)
        self.find = functools.cache(self._find)
        self.stored = functools.cache(self.store.outputs_of)
        self._commits = functools.cache(functools.partial(pinned, project))

    def params(self, node: Node) -> Params:
        """The node's parameters, with the commit of each Hub name that has been used before."""
        return node.params.pinned(self._commits)

    def is_pinned(self, node: Node) -> bool:
        """Whether the commit of each of its Hub names is known."""
        return self.params(node) == node.params.pinned(lambda *name: self._commits(*name) or "unknown")

    def key(self, node: Node) -> str | None:
        """None while a parent is missing. Names of experiments and arms are no part of it, so they share work."""
        parents = {name: self.find(parent) for name, parent in node.parents.items()}
        contents = {name: parent.content for name, parent in parents.items() if parent}
        if len(contents) < len(parents):
            return None
        return digest(node.stage.name, self.params(node).keyed(), contents)

    def has_essentials(self, node: Node, stored: Artifact) -> bool:
        """Whether the output was made with the node's essential parameters."""
        params, essential = self.params(node), node.stage.essential
        return essential(params.keyed()) == essential(params.keyed(stored.parameters))

    def owner(self, node: Node) -> Owner:
        ancestors = tuple(found.key for each in node.lineage()[:-1] if (found := self.find(each)))
        return Owner(node.experiment, node.arm, node.seed, node.asset, ancestors)

    def _find(self, node: Node) -> Artifact | None:
        if (key := self.key(node)) is None:
            return None
        found = self.store.find(node.stage.name, key) or self._still_holding(node)
        return found if found and node.stage.is_whole(self.project, found) else None

    def _still_holding(self, node: Node) -> Artifact | None:
        """An output under another key, where the stage finds that the parameters which differ had no effect on it."""
        stage, keyed = node.stage, self.params(node).keyed()
        if stage.essential(keyed) == keyed:
            return None
        parents = {name: found for name, parent in node.parents.items() if (found := self.find(parent))}
        contents = {name: parent.content for name, parent in parents.items()}
        for stored in self.stored(stage.name):
            alike = stored.parent_contents == contents and self.has_essentials(node, stored)
            if alike and stage.still_holds(self.project, stored, parents):
                return stored
        return None
