"""Garbage collection for `ton gc`. An output goes only if each experiment that made it plans without it."""

import shutil
from collections.abc import Collection
from pathlib import Path

from ton_pipeline.runtime.inventory import Inventory
from ton_pipeline.runtime.ledger import write_owners
from ton_pipeline.runtime.plan import Node, Plan
from ton_pipeline.runtime.runs import leftovers
from ton_pipeline.runtime.store.artifacts import Artifact


class Garbage:
    """Finds the unused files. No run may be under way. An experiment in `forgotten` keeps only what it uses now."""

    def __init__(self, plan: Plan, forgotten: Collection[str] = ()) -> None:
        self._plan, self._inventory, self._forgotten = plan, Inventory(plan), forgotten
        self._outputs = self._inventory.outputs
        kept = [*plan.project.store.glob("*/*/"), *plan.project.checkpoint("").parent.glob("*")]
        self._places = [path for path in kept if path.stem in self._inventory.owners]
        self.protecting = self._protecting()
        """The experiments that keep all that they ever made, each with the reason."""
        self.unused = {kind: paths for kind, paths in self._unused().items() if paths}

    def remove(self, confirmed: Collection[Path]) -> None:
        for path in (path for paths in self.unused.values() for path in paths if path in confirmed):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        left = {path.stem: self._inventory.owners[path.stem] for path in self._places if path.exists()}
        owners = {key: [each for each in its if each.experiment not in self._forgotten] for key, its in left.items()}
        write_owners(self._plan.project, owners)

    def _protecting(self) -> dict[str, str]:
        """Those that cannot be planned, or have yet to read their data: nothing shows what they will use."""
        reasons = {name: f"`ton run {self._plan.file_of(name)}` has yet to read its data" for name in self._unread()}
        made = {owner.experiment for path in self._places for owner in self._inventory.owners[path.stem]}
        gone = {name: "it cannot be planned" for name in made if name not in self._plan.reports}
        reasons = gone | reasons | self._inventory.unplannable
        return {name: reasons[name] for name in sorted(made & reasons.keys()) if name not in self._forgotten}

    def _unread(self) -> set[str]:
        return {node.experiment for node in self._plan.all_nodes() if not node.parents and not self._outputs.find(node)}

    def _unused(self) -> dict[str, list[Path]]:
        project, owners, used = self._plan.project, self._inventory.owners, self._used()
        # Any experiment in doubt may have made an output whose owner is not known.
        in_doubt = bool({*self.protecting, *self._plan.broken, *self._unread()}.difference(self._forgotten))

        def kept(key: str) -> bool:
            if key in used:
                return True
            return any(owner.experiment in self.protecting for owner in owners[key]) if key in owners else in_doubt

        folders = {name: sorted(project.store.glob(f"{name}/*/")) for name in self._plan.stages}
        outputs = {name: [f for f in found if not f.suffix and not kept(f.name)] for name, found in folders.items()}
        stored = self._inventory.stored
        shared = {file for stage, each in stored if kept(each.key) for file in stage.shared_files(project, each)}
        checkpoints = [file for of in (project.checkpoint, project.end_state) for file in of("").parent.glob("*.pt")]
        return {
            **outputs,
            "images": [file for file in project.images.glob("*/[!.]*") if file not in shared],
            "checkpoints": [file for file in checkpoints if not kept(file.stem)],
            "leftovers": leftovers(project),
        }

    def _used(self) -> set[str]:
        outputs, keys = self._outputs, set[str]()
        for node in self._plan.all_nodes():
            if found := outputs.find(node):
                keys.add(found.key)
                continue
            if key := outputs.key(node):  # it names the checkpoint of unfinished training
                keys.add(key)
            keys.update(each.key for each in outputs.stored(node.stage.name) if self._may_return(node, each, keys))
        return keys

    def _may_return(self, node: Node, artifact: Artifact, used: set[str]) -> bool:
        """Whether the node may come to use it again, once the parents that it lacks are made with the same bytes."""
        if not self._outputs.is_pinned(node):
            return any(owner.asset == node.asset for owner in self._inventory.owners.get(artifact.key, ()))
        if not self._outputs.has_essentials(node, artifact) or node.parents.keys() != artifact.parents.keys():
            return False
        return all(self._may_match(parent, artifact.parents[name], used) for name, parent in node.parents.items())

    def _may_match(self, parent: Node, recorded: dict[str, str], used: set[str]) -> bool:
        """Whether a parent has the recorded content, or may get it. Training anew is not expected to repeat it."""
        if found := self._outputs.find(parent):
            return found.content == recorded["content"]
        return not parent.stage.trains or recorded["key"] in used
