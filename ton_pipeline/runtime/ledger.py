"""Which assets each stored output was made for, and what each asset last stood for."""

import re
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from ton_pipeline.project import Project
from ton_pipeline.runtime.store.artifacts import Artifact
from ton_pipeline.runtime.store.files import read_json, write_json


@dataclass(frozen=True)
class LastRun:
    """It explains staleness, and never locates an input."""

    key: str
    content: str
    parameters: dict[str, Any]
    parents: dict[str, dict[str, str]]
    code_version: str
    pins_auto: bool = False
    """False in a record of release 0.1."""

    @property
    def model_folder(self) -> str | None:
        return self.parameters["model"] if "model_files" in self.parameters else None


@dataclass(frozen=True)
class Owner:
    experiment: str
    arm: str | None
    seed: int | None
    asset: str
    ancestors: Sequence[str] = ()
    """Their keys. Parents with the same bytes share a child, so its manifest names only the first of them."""


Owners = dict[str, list[Owner]]
"""By the output's key, with the latest last."""


def last_run(project: Project, asset: str) -> LastRun | None:
    record = read_json(_history(project) / f"{asset}.json")
    return LastRun(**record) if isinstance(record, dict) else None


def last_runs(project: Project, experiment: str = "") -> dict[str, LastRun]:
    files = sorted((_history(project) / experiment).rglob("*.json"))
    assets = (file.relative_to(_history(project)).with_suffix("").as_posix() for file in files)
    return {asset: run for asset in assets if (run := last_run(project, asset))}


def record_run(project: Project, asset: str, artifact: Artifact, code_version: str) -> None:
    run = LastRun(artifact.key, artifact.content, artifact.parameters, artifact.parents, code_version, pins_auto=True)
    write_json(_history(project) / f"{asset}.json", asdict(run))


def read_owners(project: Project) -> Owners:
    """Release 0.1 kept no such list. There each asset owns its last output, and older outputs have no owner."""
    if (stored := read_json(_owners_file(project))) is not None:
        return {
            key: [Owner(e, arm, seed, asset, tuple(keys)) for e, arm, seed, asset, keys in its]
            for key, its in stored.items()
        }
    owners: Owners = {}
    runs = last_runs(project)
    seeds = {
        asset.rpartition("/")[0]: run.parameters["seed"] for asset, run in runs.items() if "seed" in run.parameters
    }
    for asset, run in runs.items():
        experiment, *middle, _ = asset.split("/")
        named = re.fullmatch(r"seed-(\d+)", middle[1]) if len(middle) > 1 else None
        seed = int(named[1]) if named else seeds.get(asset.rpartition("/")[0], 0) if middle else None
        owners.setdefault(run.key, []).append(
            Owner(experiment, middle[0] if middle else None, seed, asset, _ancestors(asset, runs))
        )
    return owners


def claim(project: Project, key: str, owner: Owner) -> None:
    """It comes before the work, so that no output or checkpoint is ever without its owner."""
    with FileLock(project.state / "owners.lock"):
        owners = read_owners(project)
        if owner not in owners.setdefault(key, [])[-1:] or not _owners_file(project).exists():
            owners[key] = [*(each for each in owners[key] if each != owner), owner]
            write_owners(project, owners)


def write_owners(project: Project, owners: Owners) -> None:
    write_json(_owners_file(project), {key: list(map(astuple, its)) for key, its in owners.items() if its})


def _ancestors(asset: str, runs: dict[str, LastRun]) -> tuple[str, ...]:
    keys: list[str] = []
    for parent in runs[asset].parents.values():
        beside = (other for other in runs if other != asset and asset.startswith(other.rpartition("/")[0] + "/"))
        found = next((other for other in beside if runs[other].content == parent["content"]), None)
        keys += [*_ancestors(found, runs), runs[found].key] if found else [parent["key"]]
    return tuple(dict.fromkeys(keys))


def _history(project: Project) -> Path:
    return project.state / "history"


def _owners_file(project: Project) -> Path:
    return project.store / "owners.json"
