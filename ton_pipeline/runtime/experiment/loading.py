"""An experiment file, resolved into the settings of each arm."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import create_model

from ton_pipeline.errors import TonError, suggest
from ton_pipeline.project import Project, recipes
from ton_pipeline.runtime.experiment.placement import Placement
from ton_pipeline.runtime.experiment.section import Section
from ton_pipeline.runtime.experiment.settings import Report, Settings
from ton_pipeline.runtime.experiment.sweeps import first_of, sweep
from ton_pipeline.runtime.experiment.validation import validate
from ton_pipeline.runtime.experiment.yaml_file import read_yaml
from ton_pipeline.runtime.stage import Stages

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,199}")


@dataclass(frozen=True)
class Experiment:
    name: str
    shared: Settings
    """The file's top level, before any arm overrides it."""
    arms: dict[str, Settings]
    report: Report


def load_experiments(project: Project, file: Path, stages: Stages) -> list[Experiment]:
    """One experiment, or one for each of the file's `parts`."""
    content = read_yaml(file)
    if "parts" not in content:
        return [_resolve(file.stem, content, stages)]
    if len(content) > 1 or not isinstance(content["parts"], dict):
        raise TonError("parts: a file with `parts` has no other key, and gives each part a name and an `extends`.")
    return [_part(project, file.stem, name, part, stages) for name, part in content["parts"].items()]


def settings_of(stages: Stages) -> type[Settings]:
    """All the keys that an arm has: the model's, each stage's, and those of placement."""
    own = dict.fromkeys(stage.keys for stage in stages.values() if stage.keys)
    return _joined(*(keys for keys in own if not any(each is not keys and issubclass(each, keys) for each in own)))


def experiment_keys(stages: Stages) -> list[str]:
    """The keys that no arm may override."""
    once = (stage.keys for stage in stages.values() if stage.level == "experiment" and stage.keys)
    return [name for keys in once for name in keys.model_fields]


@functools.cache
def _joined(*keys: type[Section]) -> Any:
    return create_model("Settings", __base__=(Placement, *reversed(keys), Settings))


def _part(project: Project, whole: str, name: str, part: object, stages: Stages) -> Experiment:
    """Another experiment or recipe, with some keys overridden. `arms` picks from its arms, or replaces them."""
    files = recipes() | project.own_experiments()
    parent = str(part.get("extends")) if isinstance(part, dict) else ""
    if not isinstance(part, dict) or parent not in files:
        raise TonError(f"parts.{name}.extends: name an experiment or a recipe. {suggest(parent, files)}")
    try:
        content = read_yaml(files[parent])
        override = {key: value for key, value in part.items() if key != "extends"}
        if isinstance(override.get("arms"), list):
            arms, wanted = content.get("arms") or {"ton": {}}, [str(arm) for arm in override.pop("arms")]
            for arm in set(wanted) - set(arms):
                raise TonError(f"arms: there is no arm `{arm}`. {suggest(arm, arms)}")
            content["arms"] = {arm: arms[arm] for arm in wanted}
        elif "arms" in override:
            content["arms"] = override.pop("arms")
        if "arms" in part and isinstance(report := content.get("report"), dict):  # it may name arms that are gone
            kept = list(content["arms"]) if isinstance(content["arms"], dict) else []
            gone = [key for key in ("arm", "baseline") if report.get(key) not in (False, *kept)]
            content["report"] = {key: value for key, value in report.items() if key not in gone}
        return _resolve(f"{whole}-{name}", overridden(content, override), stages)
    except TonError as error:
        raise TonError(f"parts.{name}, which extends {parent}: {error}") from error


def _resolve(name: str, content: dict[str, Any], stages: Stages) -> Experiment:
    if not NAME.fullmatch(name) or name == "warehouse":
        raise TonError("rename the file. A name has letters, digits, `-` and `_` only, and is not `warehouse`.")
    known = [*settings_of(stages).model_fields, "arms", "report"]
    for key in content:
        if key not in known:
            raise TonError(f"{key}: unknown key. {suggest(key, known)}")
    overrides = content.pop("arms", None) or {"ton": {}}
    if not isinstance(overrides, dict):
        raise TonError("arms: expected a name and its overrides on each line, such as `ton: {}`.")
    report = validate(Report, content.pop("report", None) or {}, "report")
    shared = validate(settings_of(stages), first_of(settings_of(stages), content))
    arms: dict[str, Settings] = {}
    for written, override in overrides.items():
        for arm, keys in sweep(settings_of(stages), written, _arm(written, content, override or {}, stages)):
            if arm in arms:
                raise TonError(
                    f"arms.{written}: two arms would be called `{arm}`. List each value once, or rename one."
                )
            arms[arm] = validate(settings_of(stages), keys, f"arms.{arm}")
    for key, named in {"arm": report.arm, "baseline": report.baseline}.items():
        if isinstance(named, str) and named not in arms:
            raise TonError(f"report.{key}: there is no arm `{named}`. {suggest(named, arms)}")
    return Experiment(name, shared, arms, report.model_copy(update={"arm": report.arm or next(iter(arms))}))


def _arm(name: str, content: dict[str, Any], override: object, stages: Stages) -> dict[str, Any]:
    key = f"arms.{name}"
    shared_assets = [stage.name for stage in stages.values() if stage.level != "seed" and stage.keys]
    if not NAME.fullmatch(name) or name in ("report", *shared_assets):
        raise TonError(f"{key}: rename the arm. A name has letters, digits, `-` and `_` only, and is not a stage's.")
    if not isinstance(override, dict):
        raise TonError(f"{key}: expected the keys that this arm overrides, or `{{}}` for none.")
    if "report" in override:
        raise TonError(f"{key}.report: one report covers all arms. Move it to the top level.")
    for fixed in override.keys() & experiment_keys(stages):
        raise TonError(f"{key}.{fixed}: arms are compared on one {fixed}. Put another in an experiment of its own.")
    return overridden(content, override)


def overridden(content: dict[str, Any], override: dict[str, Any]) -> dict[str, Any]:
    """An override that names another model does not inherit the first one's `revision`."""
    return _merge(content, {"revision": None, **override} if "model" in override else override)


def _merge(base: dict[str, Any], override: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in override.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if nested else value
    return merged
