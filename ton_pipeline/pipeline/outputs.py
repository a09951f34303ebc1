"""Where a plan's outputs are in the store. They are found by key, never as "the latest"."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ton_pipeline.experiment.dataset_keys import parse_dataset
from ton_pipeline.hashing import digest
from ton_pipeline.pipeline.plan import Node
from ton_pipeline.project import Project
from ton_pipeline.store.artifacts import Artifact, Store
from ton_pipeline.store.files import read_json, write_json
from ton_pipeline.store.pins import RepoType, pinned

Pins = Callable[[Project, RepoType, str, str | None], str | None]


class Outputs:
    """A view of the store at one moment."""

    def __init__(self, project: Project) -> None:
        self.project, self.store = project, Store(project.store)
        self._found: dict[Node, Artifact | None] = {}

    def find(self, node: Node) -> Artifact | None:
        if node not in self._found:
            key = self.key(node)
            self._found[node] = self.store.find(node.stage, key) if key else None
        return self._found[node]

    def key(self, node: Node) -> str | None:
        """None while a parent is missing. Names of experiments and arms are no part of it, so they share work."""
        parents = {name: self.find(parent) for name, parent in node.parents.items()}
        contents = {name: parent.content for name, parent in parents.items() if parent}
        return digest(node.stage, self.params(node), contents) if len(contents) == len(parents) else None

    def params(self, node: Node, pins: Pins = pinned) -> dict[str, Any]:
        """The node's parameters, with the commit of each Hub name."""
        params = dict(node.params)
        if "revision" in params:
            params["commit"] = pins(self.project, "model", params["model"], params.pop("revision"))
        if node.stage == "dataset":
            repos = filter(None, (source.hub_repo() for source in parse_dataset(params["dataset"]).sources()))
            params["commits"] = {f"{name}@{rev}": pins(self.project, "dataset", name, rev) for name, rev in repos}
        return params

    def last_run(self, node: Node) -> dict[str, Any] | None:
        """What the asset last stood for. It explains staleness, and never locates an input."""
        record: dict[str, Any] | None = read_json(self._history(node))
        return record

    def record_run(self, node: Node, artifact: Artifact) -> None:
        lineage = {name: artifact.manifest[name] for name in ("key", "content", "parameters", "parents")}
        write_json(self._history(node), {**lineage, "code_version": node.code_version})

    def _history(self, node: Node) -> Path:
        return self.project.state / "history" / f"{node.asset}.json"
