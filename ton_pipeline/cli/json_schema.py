"""The JSON Schema by which an editor completes and checks an experiment file."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from ton_pipeline.data.settings import SOURCES, Dataset
from ton_pipeline.runtime.experiment.loading import settings_of
from ton_pipeline.runtime.experiment.settings import Report, Settings
from ton_pipeline.runtime.store.files import write_json
from ton_pipeline.stages import STAGES

FILE = ".schema.json"
Schema = dict[str, Any]


def json_schema() -> Schema:
    """It knows keys, types and ranges. Rules between keys are left to `ton status`."""
    models: list[type[BaseModel]] = [settings_of(STAGES), Report, Dataset, *dict.fromkeys(SOURCES.values())]
    known = models_json_schema([(model, "validation") for model in models])[1]["$defs"]
    settings, common = (known.pop(model.__name__)["properties"] for model in (Settings, Dataset))
    sources = {name: known[model.__name__]["properties"] for name, model in SOURCES.items()}
    known = {name: each for name, each in known.items() if name not in {model.__name__ for model in SOURCES.values()}}
    splits = {"splits": _or_null(_named(_source(sources, {})))}
    arms = _named(_or_null(_keys(settings)))
    whole = settings | {"dataset": _source(sources, common | splits), "report": {"$ref": "#/$defs/Report"}}
    picked = {"anyOf": [arms, {"type": "array"}]}
    parts = _named(_keys(whole | {"extends": {"type": "string"}, "arms": picked}))
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **_keys(whole | {"arms": arms, "parts": parts}),
        "$defs": known,
    }


def attach_schema(experiment: Path) -> None:
    """Writes the schema beside the file, and names it there as the YAML language server expects."""
    write_json(experiment.with_name(FILE), with_sweeps(json_schema()))
    experiment.write_bytes(f"# yaml-language-server: $schema={FILE}\n".encode() + experiment.read_bytes())


def with_sweeps(schema: Any) -> Any:
    """Any single value of an arm may be a list of them."""
    if not isinstance(schema, dict):
        return list(map(with_sweeps, schema)) if isinstance(schema, list) else schema
    single = ("boolean", "integer", "null", "number", "string")
    if "title" in schema and all(each.get("type") in single for each in schema.get("anyOf", [schema])):
        return {"description": schema.get("description", ""), "anyOf": [schema, {"type": "array", "items": schema}]}
    return {name: each if name in ("dataset", "Report") else with_sweeps(each) for name, each in schema.items()}


def _keys(properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _named(each: Schema) -> Schema:
    return {"type": "object", "additionalProperties": each}


def _or_null(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "null"}]}


def _source(sources: dict[str, Schema], shared: Schema) -> Schema:
    """A user's own source takes any key."""
    return {
        "type": "object",
        "properties": shared | {"source": {"anyOf": [{"enum": list(sources)}, {"pattern": r"\.py:\w+$"}]}},
        "allOf": [
            {"if": {"properties": {"source": {"const": name}}, "required": ["source"]}, "then": _keys(own | shared)}
            for name, own in sources.items()
        ],
    }
