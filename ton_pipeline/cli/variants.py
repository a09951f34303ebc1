"""`--set`: writes a copy of an experiment file with other values, so that every command finds the run."""

import re
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from ton_pipeline.cli.selection import experiment_name
from ton_pipeline.errors import TonError, suggest
from ton_pipeline.project import Project, recipes
from ton_pipeline.runtime.experiment.loading import overridden
from ton_pipeline.runtime.experiment.sweeps import Key, label, with_values
from ton_pipeline.runtime.experiment.yaml_file import parse_yaml, read_yaml
from ton_pipeline.runtime.planner import plan_project
from ton_pipeline.runtime.store.files import replacing
from ton_pipeline.stages import STAGES

HEADER = (
    "# `ton run --set` wrote this copy of {}, and will write it again. Delete this line to keep edits of your own.\n"
)


def read_edits(written: list[str]) -> dict[str, Any]:
    edits = {}
    for edit in written:
        if not (found := re.fullmatch(r"\s*([\w.-]+)\s*=(.*\S.*)", edit, re.DOTALL)):
            raise TonError(f"--set {edit}: expected a key and its value, such as `--set corpus.dropout=0.2`.")
        if found[1] in edits:
            raise TonError(f"--set {found[1]} is given twice. For a sweep, give one list, such as `[0.2, 0.5]`.")
        try:
            edits[found[1]] = parse_yaml(found[2])
        except TonError as error:
            raise TonError(f"--set {found[1]}: the value is not YAML, at {error}") from error
    return edits


def write_variant(project: Project, experiment: str, edits: Mapping[str, Any]) -> str:
    """Writes a copy of an experiment or a recipe with new values for dotted keys, and returns the copy's name."""
    base, files = experiment_name(experiment), recipes() | project.own_experiments()
    if base not in files:
        raise TonError(f"There is no experiment or recipe `{base}`. {suggest(base, files)}")
    values = {tuple(key.split(".")): value for key, value in sorted(edits.items())}
    content = read_yaml(files[base])
    for key in values:
        _check_reach(content, key)
    edited = overridden(content, with_values({}, values))
    text = HEADER.format(base) + yaml.safe_dump(edited, sort_keys=False, allow_unicode=True, default_flow_style=None)
    name = f"{base}-{label(values)}"
    file = project.own_experiments().get(name, project.root / "experiments" / f"{name}.yaml")
    if file.exists() and not file.read_bytes().startswith(HEADER.format(base).strip().encode()):
        raise TonError(f"{file} exists, and is your own. Run it as it is, or rename it.")
    with tempfile.TemporaryDirectory() as scratch:
        (trial := Path(scratch, file.name)).write_text(text, encoding="utf-8")
        for cause in plan_project(project, STAGES, {name: trial}).broken.values():
            raise TonError(cause.replace(f"{file.name}: ", ""))
    with replacing(file) as draft:
        draft.write_text(text, encoding="utf-8")
    print(f"Wrote {file}")
    return name


def _check_reach(content: dict[str, Any], key: Key) -> None:
    """An arm's own value outranks the file's."""
    arms = written if isinstance(written := content.get("arms"), dict) else {}
    dotted, own = ".".join(key), [arm for arm, keys in arms.items() if _decides(keys, key)]
    if key[0] == "arms" and len(key) > 2 and key[1] not in (known := arms or ["ton"]):
        raise TonError(f"--set {dotted}: there is no arm `{key[1]}`. {suggest(key[1], known)}")
    if own and len(own) == len(arms):
        raise TonError(f"--set {dotted}: every arm has a value of its own. Set `arms.{own[0]}.{dotted}`.")
    if own:
        print(f"Warning: these arms keep their own `{dotted}`: {', '.join(own)}.", file=sys.stderr)


def _decides(keys: Any, key: Key) -> bool:
    if not isinstance(keys, dict) or key[0] not in keys:
        return False
    return len(key) == 1 or keys[key[0]] is None or _decides(keys[key[0]], key[1:])
