"""Checks a store's format, and upgrades format 1 to format 2. No other module knows how format 1 differed.

Two versions wrote format 1. The stores of the earlier one lack what the steps of `_prepare` add. An output's `content`
is never changed, because its children's keys hash it.

The upgrade first writes every new file into a staging folder, with a list of the outputs to rename. Writing the new
format number commits it, and from then on older versions refuse the store. What is left is only renames, which whoever
opens the store next repeats if this process is killed.
"""

import copy
import re
import shutil
from collections import Counter, defaultdict
from importlib import metadata
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from ton_pipeline.errors import TonError
from ton_pipeline.hashing import digest
from ton_pipeline.project import Project
from ton_pipeline.runtime.store.files import flush, has_files, is_locked, read_json, write_json
from ton_pipeline.runtime.store.pins import auto_entry, kind_entry, read_pins

FORMAT, FORMAT_FILE = 2, "format.json"
Json = dict[str, Any]
Files = dict[Path, Json]

_MEMORY_DEFAULTS = {
    "sft.examples_per_pass": 8,
    "sft.trl.activation_checkpointing": None,
    "grpo.prompts_per_pass": 1,
    "grpo.trl.activation_checkpointing": None,
    "evaluate.batch_size": 32,
}
_ANSWER = re.compile(r"<(?:answer|action)>\s*(.*?)\s*</a", re.DOTALL | re.ASCII)


def ensure_current(project: Project) -> None:
    """Upgrades an older store, and refuses a newer one, in which every output could look unused to `ton gc`."""
    # The format is read first: an upgrade makes its staging folder before it writes the format.
    if _format(project) == FORMAT and not _staging(project).exists():
        return
    with FileLock(project.state / "runs.lock"):  # it also keeps an older version from starting a run
        if _format(project) < FORMAT:
            _refuse_during_a_run(project)
            _prepare(project)
            write_json(project.store / FORMAT_FILE, FORMAT)
        if _staging(project).exists():  # unless another process finished while this one waited
            _apply(project)


def _format(project: Project) -> int:
    found: int | None = read_json(project.store / FORMAT_FILE)
    if found is None:  # the store is new, or the file is damaged
        manifests = filter(None, map(read_json, project.store.glob("*/*/manifest.json")))
        found = max((manifest["format"] for manifest in manifests), default=FORMAT)
    if found > FORMAT:
        raise TonError(
            f"{project.store} has store format {found}, and ton-pipeline {metadata.version('ton-pipeline')} "
            f"reads up to {FORMAT}. Upgrade ton-pipeline."
        )
    return found


def _staging(project: Project) -> Path:
    return project.state / "migration"


def _staged(project: Project, file: Path) -> Path:
    """Where a file's new version waits."""
    return _staging(project) / "files" / file.relative_to(project.state)


def _refuse_during_a_run(project: Project) -> None:
    if any(map(is_locked, [*project.state.glob("runs/*/lock"), *project.store.glob("*/*.lock")])):
        raise TonError(
            f"An older ton-pipeline is running in {project.root}, so its store cannot be upgraded yet. "
            "Try again when that run has ended."
        )


def _prepare(project: Project) -> None:
    """Stages the upgrade, and changes nothing in the store."""
    shutil.rmtree(_staging(project), ignore_errors=True)
    manifests = _read(project.store, "*/*/manifest.json")
    manifests = {file: manifest for file, manifest in manifests.items() if not file.parent.suffix}  # no drafts
    last_runs = _read(project.state / "history", "**/*.json")
    pins = _auto_pins(project, last_runs) | _kind_pins(manifests) | read_pins(project)
    write_json(_staged(project, project.store / "pins.json"), pins)

    keys = _new_keys(manifests, {run["key"] for run in last_runs.values()})
    for file, manifest in manifests.items():
        folder = file.parent.with_name(keys.get(file.parent.name, file.parent.name))
        if has_files(file.parent, manifest["files"]):
            manifest["figures"] |= _missing_figures(file.parent, manifest)
            for name, table in _completed_tables(file.parent, manifest).items():
                manifest["files"][name] = _write_table(_staged(project, folder / name), table)
        write_json(_staged(project, folder / file.name), _with_keys(manifest, keys) | {"format": FORMAT})
    for file, run in last_runs.items():
        run.pop("pins_auto", None)
        write_json(_staged(project, file), _with_keys(run, keys))
    # Where there is no list of owners, the ledger rebuilds it from the last runs, as it does a damaged one.
    if owners := read_json(project.store / "owners.json"):
        renamed = {
            keys.get(key, key): [[*labels, [keys.get(each, each) for each in ancestors]] for *labels, ancestors in its]
            for key, its in owners.items()
        }
        write_json(_staged(project, project.store / "owners.json"), renamed)
    write_json(_staging(project) / "renames.json", _renames(project, keys))


def _apply(project: Project) -> None:
    """Each rename is atomic, and is passed over if it has been made already."""
    for old, new in read_json(_staging(project) / "renames.json", []):
        if (project.state / old).exists() and not (project.state / new).exists():
            (project.state / old).rename(project.state / new)
    staged = _staged(project, project.state)
    for file in sorted(path for path in staged.rglob("*") if path.is_file()):
        target = project.state / file.relative_to(staged)
        target.parent.mkdir(parents=True, exist_ok=True)
        file.replace(target)
    shutil.rmtree(_staging(project))


def _read(folder: Path, pattern: str) -> Files:
    """A damaged file is left as it is."""
    return {file: found for file in sorted(folder.glob(pattern)) if isinstance(found := read_json(file), dict)}


def _new_keys(manifests: Files, in_use: set[str]) -> dict[str, str]:
    """The new key of each output that must move, in the order in which to move them.

    The earlier version hashed the settings that only trade memory for time, so several outputs may now have one key.
    The one that was in use gets it. The others stay in the store under keys that nothing asks for.
    """
    rivals = defaultdict[str, list[tuple[bool, bool, bool, str, str]]](list)
    for file, manifest in manifests.items():
        key, stage, parameters = manifest["key"], manifest["stage"], manifest["parameters"]
        contents = {name: parent["content"] for name, parent in manifest["parents"].items()}
        hashed_whole = key == digest(stage, parameters, contents)
        wanted = digest(stage, _with_memory_defaults(parameters), contents) if hashed_whole else key
        rank = has_files(file.parent, manifest["files"]), key in in_use, key == wanted, manifest["created"]
        rivals[wanted].append((*rank, key))
    keys = {}
    for wanted, ranked in rivals.items():
        if (best := max(ranked)[-1]) != wanted:
            keys[wanted] = digest("displaced", wanted, best)
            keys[best] = wanted
    return keys


def _with_memory_defaults(parameters: Json) -> Json:
    parameters = copy.deepcopy(parameters)
    for setting, default in _MEMORY_DEFAULTS.items():
        *path, name = setting.split(".")
        section = parameters
        for step in path:
            section = section.get(step) or {}
        if name in section:
            section[name] = default
    return parameters


def _with_keys(record: Json, keys: dict[str, str]) -> Json:
    """A manifest or a last run, with the new keys of its output and of its parents."""

    def renamed(output: Json) -> Json:
        return output | {"key": keys.get(output["key"], output["key"])}

    return renamed(record) | {"parents": {name: renamed(parent) for name, parent in record["parents"].items()}}


def _renames(project: Project, keys: dict[str, str]) -> list[list[str]]:
    """The paths are relative, so that a project can move while its upgrade is unfinished."""
    return [
        [str(each.relative_to(project.state)) for each in (path, path.with_stem(new))]
        for old, new in keys.items()
        for path in (*project.store.glob(f"*/{old}/"), project.checkpoint(old), project.end_state(old))
        if path.exists()
    ]


def _auto_pins(project: Project, last_runs: Files) -> dict[str, str]:
    """The earlier version did not pin what `auto` stood for, so the values that its last runs used are pinned."""
    used = defaultdict[tuple[str, str], dict[str | None, str]](dict)
    for file, run in last_runs.items():
        if run.get("pins_auto"):
            continue
        experiment, *arm_and_seed, _ = file.relative_to(project.state / "history").parts
        sections = {name: value for name, value in run["parameters"].items() if isinstance(value, dict)}
        values = {f"{name}.engine": section.get("engine") for name, section in sections.items()}
        values["precision"] = run["parameters"].get("precision")
        for key, value in values.items():
            if value and value != "server":  # which `auto` never stands for
                used[experiment, key].setdefault(arm_and_seed[0] if arm_and_seed else None, value)
    pins, pinned = {}, read_pins(project)
    for (experiment, key), by_arm in used.items():
        if auto_entry(experiment, key) in pinned:
            continue
        # A run does not say whether its value was written or `auto`, so an arm that differs keeps its own.
        usual = pins[auto_entry(experiment, key)] = by_arm.get(None) or next(iter(by_arm.values()))
        pins |= {auto_entry(experiment, key, arm): value for arm, value in by_arm.items() if value != usual}
    return pins


def _kind_pins(manifests: Files) -> dict[str, str]:
    """The earlier version inferred no kinds, and read a source that named none as `text`. Its datasets stay so."""
    datasets = (manifest for manifest in manifests.values() if manifest["stage"] == "dataset")
    uninferred = (each["parameters"] for each in datasets if "kinds" not in each["figures"])
    return {kind_entry(parameters["dataset"], parameters["data_files"]): "text" for parameters in uninferred}


def _missing_figures(folder: Path, manifest: Json) -> Json:
    if manifest["stage"] != "dataset" or "kinds" in manifest["figures"]:
        return {}
    kinds = Counter(pq.ParquetFile(folder / "examples.parquet").read(["kind"])["kind"].to_pylist())
    return {"kinds": dict(kinds.most_common()), "causes": {}, "notes": {}, "columns": {}}


def _completed_tables(folder: Path, manifest: Json) -> dict[str, pa.Table]:
    """The tables that the earlier version did not write, or wrote without a column, by file name."""
    if manifest["stage"] == "dataset" and "groups.parquet" not in manifest["files"]:
        ids = pq.ParquetFile(folder / "examples.parquet").read(["example_id"])
        return {"groups.parquet": ids.append_column("group_id", pa.nulls(len(ids), pa.string()))}
    if manifest["stage"] == "scores":
        file = pq.ParquetFile(folder / "scores.parquet")
        if "predicted_answer" not in file.schema_arrow.names:
            scores = file.read()
            answers = map(_parsed_answer, scores["completion"].to_pylist(), scores["format_ok"].to_pylist())
            return {"scores.parquet": scores.append_column("predicted_answer", pa.array(list(answers), pa.string()))}
    return {}


def _parsed_answer(completion: Any, format_ok: Any) -> str | None:
    found = _ANSWER.search(completion) if format_ok else None
    return found[1] if found else None


def _write_table(file: Path, table: pa.Table) -> int:
    """Returns the file's size."""
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, file)
    flush(file)
    return file.stat().st_size
