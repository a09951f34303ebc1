"""Stage outputs, each in a folder named by the hash of all that made it."""

import shutil
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock

from ton_pipeline.hashing import digest, file_digest
from ton_pipeline.project import Project
from ton_pipeline.runtime.store.equality import same_data
from ton_pipeline.runtime.store.files import flush, has_files, read_json, write_json
from ton_pipeline.runtime.store.migration import FORMAT, FORMAT_FILE, ensure_current

LIBRARIES = ("ton-pipeline", "torch", "transformers", "trl", "peft")


@dataclass(frozen=True)
class Artifact:
    """One output of a stage: its folder, and the manifest that says what made it."""

    folder: Path
    manifest: dict[str, Any]

    @property
    def key(self) -> str:
        return str(self.manifest["key"])

    @property
    def content(self) -> str:
        """The hash of the output's bytes, or of those of the predecessor that it equals. Children's keys hold it."""
        return str(self.manifest["content"])

    @property
    def stage(self) -> str:
        return str(self.manifest["stage"])

    @property
    def parameters(self) -> dict[str, Any]:
        return dict(self.manifest["parameters"])

    @property
    def parents(self) -> dict[str, dict[str, str]]:
        """The `key` and the `content` of each."""
        return dict(self.manifest["parents"])

    @property
    def parent_contents(self) -> dict[str, str]:
        return {name: parent["content"] for name, parent in self.parents.items()}

    @property
    def metrics(self) -> dict[str, Any]:
        return dict(self.manifest["figures"])


@dataclass(frozen=True)
class Store:
    """A project's outputs. Opening it upgrades an older store, and refuses a newer one."""

    root: Path

    def __post_init__(self) -> None:
        state = self.root.parent
        ensure_current(Project(state.parent, state.name))

    def find(self, stage: str, key: str) -> Artifact | None:
        """The output, unless any of its files is gone or cut short."""
        folder = self.root / stage / key
        manifest = read_json(folder / "manifest.json")
        return Artifact(folder, manifest) if manifest and has_files(folder, manifest["files"]) else None

    def outputs_of(self, stage: str) -> list[Artifact]:
        """The stage's undamaged outputs, oldest first."""
        found = (self.find(stage, folder.name) for folder in self.root.glob(f"{stage}/*/") if not folder.suffix)
        return sorted(filter(None, found), key=lambda each: (each.manifest["created"], each.key))

    def build(
        self,
        stage: str,
        key: str,
        parameters: dict[str, Any],
        parents: dict[str, Artifact],
        write: Callable[[Path], dict[str, Any]],
        *,
        is_whole: Callable[[Artifact], bool],
        incidental: Collection[str],
        predecessor: Artifact | None = None,
    ) -> Artifact:
        """Runs `write` in a draft folder and publishes it with one rename. Of two callers, one does the work.

        An output that holds the same data as its `predecessor` takes over its content hash, and so its children.
        """
        folder = self.root / stage / key
        draft = folder.with_name(f"{key}.draft")
        folder.parent.mkdir(parents=True, exist_ok=True)
        if read_json(self.root / FORMAT_FILE) is None:
            write_json(self.root / FORMAT_FILE, FORMAT)
        with FileLock(folder.with_name(f"{key}.lock")):
            if (found := self.find(stage, key)) and is_whole(found):
                return found
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            try:
                start = time.monotonic()
                metrics = write(draft)
                manifest: dict[str, Any] = {
                    "format": FORMAT,
                    "stage": stage,
                    "key": key,
                    "parameters": parameters,
                    "parents": {name: {"key": each.key, "content": each.content} for name, each in parents.items()},
                    "figures": metrics,
                    "seconds": round(time.monotonic() - start, 2),
                    **_describe(draft, incidental),
                }
                if predecessor and same_data(draft, predecessor.folder, incidental):
                    manifest["content"] = predecessor.content
                for name in manifest["files"]:
                    flush(draft / name)
                write_json(draft / "manifest.json", manifest)
                shutil.rmtree(folder, ignore_errors=True)
                draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        return Artifact(folder, manifest)


def _describe(folder: Path, incidental: Collection[str]) -> dict[str, Any]:
    files = {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}
    return {
        "content": digest({name: file_digest(file) for name, file in files.items() if name not in incidental}),
        "files": {name: file.stat().st_size for name, file in files.items()},
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "libraries": {name: metadata.version(name) for name in LIBRARIES},
    }
