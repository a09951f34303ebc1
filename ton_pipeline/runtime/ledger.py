"""Two records beside the store: the assets that each output was made for, and each asset's last run."""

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
    """The output that an asset last had. It is used to explain staleness, and never to find an input."""

    key: str
    content: str
    parameters: dict[str, Any]
    parents: dict[str, dict[str, str]]
    code_version: str

    @property
    def model_folder(self) -> str | None:
        return self.parameters["model"] if "model_files" in self.parameters else None


@dataclass(frozen=True)
class Owner:
    """An asset that an output was made for."""

    experiment: str
    arm: str | None
    seed: int | None
    asset: str
    ancestors: Sequence[str] = ()
    """Its ancestors' keys. The manifest will not do: parents with the same bytes share a child, which names one."""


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
    run = LastRun(artifact.key, artifact.content, artifact.parameters, artifact.parents, code_version)
    write_json(_history(project) / f"{asset}.json", asdict(run))


def read_owners(project: Project) -> Owners:
    stored = read_json(_owners_file(project))
    if stored is None:
        return _owners_from(last_runs(project))
    return {
        key: [Owner(experiment, arm, seed, asset, tuple(ancestors)) for experiment, arm, seed, asset, ancestors in its]
        for key, its in stored.items()
    }


def claim(project: Project, key: str, owner: Owner) -> None:
    """Records an owner. Call it before the work, so that no output or checkpoint is ever without one."""
    with FileLock(project.state / "owners.lock"):
        owners = read_owners(project)
        if owner not in owners.setdefault(key, [])[-1:] or not _owners_file(project).exists():
            owners[key] = [*(each for each in owners[key] if each != owner), owner]
            write_owners(project, owners)


def write_owners(project: Project, owners: Owners) -> None:
    write_json(_owners_file(project), {key: list(map(astuple, its)) for key, its in owners.items() if its})


def _owners_from(runs: dict[str, LastRun]) -> Owners:
    """Rebuilds a list that is missing or damaged. Each asset owns its last output, and older outputs have no owner."""
    seeds = {_folder(asset): run.parameters["seed"] for asset, run in runs.items() if "seed" in run.parameters}
    owners: Owners = {}
    for asset, run in runs.items():
        experiment, _, rest = _folder(asset).partition("/")
        arm, _, seed_folder = rest.partition("/")
        seed = int(seed_folder.removeprefix("seed-")) if seed_folder else seeds.get(_folder(asset), 0)
        owner = Owner(experiment, arm or None, seed if arm else None, asset, _ancestors(asset, runs))
        owners.setdefault(run.key, []).append(owner)
    return owners


def _folder(asset: str) -> str:
    """An asset's name without its stage: `EXPERIMENT`, `EXPERIMENT/ARM` or `EXPERIMENT/ARM/seed-N`."""
    return asset.rpartition("/")[0]


def _ancestors(asset: str, runs: dict[str, LastRun]) -> tuple[str, ...]:
    keys: list[str] = []
    for parent in runs[asset].parents.values():
        beside = (other for other in runs if other != asset and asset.startswith(f"{_folder(other)}/"))
        found = next((other for other in beside if runs[other].content == parent["content"]), None)
        keys += [*_ancestors(found, runs), runs[found].key] if found else [parent["key"]]
    return tuple(dict.fromkeys(keys))


def _history(project: Project) -> Path:
    return project.state / "history"


def _owners_file(project: Project) -> Path:
    return project.store / "owners.json"
