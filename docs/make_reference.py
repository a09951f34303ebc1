"""Writes reference.md from the schema: `uv run python docs/make_reference.py`."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from ton_pipeline.choosing.settings import Choice
from ton_pipeline.data.settings import SOURCES, Dataset, Records, Source
from ton_pipeline.runtime.experiment.loading import experiment_keys, settings_of
from ton_pipeline.runtime.experiment.settings import Report
from ton_pipeline.stages import STAGES
from ton_pipeline.training.settings import SkipSft, Validation

FILE = Path(__file__).with_name("reference.md")
OPENING = """# Experiment keys

Every key of an experiment file, with its default. [experiments.md](experiments.md) explains arms, seeds and staleness.
`docs/make_reference.py` writes this page from the schema."""


def page() -> str:
    shared = [*Source.model_fields, *Records.model_fields]
    parts = [OPENING, *_tables(settings_of(STAGES), ""), *_tables(Report, "report")]
    parts.append(_table("## `dataset`", Source.model_fields | Dataset.model_fields, ()))
    parts.append("`dataset.splits` maps a split's name to another source, with that source's keys.")
    parts.append(_table("### The sources `table` and `hub`", Records.model_fields, Source.model_fields))
    for schema in dict.fromkeys(SOURCES.values()):
        names = [f"`{name}`" for name in SOURCES if SOURCES[name] is schema]
        parts.append(_table(f"### The source {' or '.join(names)}", schema.model_fields, shared))
    return "\n\n".join(parts) + "\n"


def _tables(schema: type[BaseModel], key: str) -> Iterator[str]:
    sections = {
        name: each
        for name, field in schema.model_fields.items()
        for each in (field.annotation, *get_args(field.annotation))
        if isinstance(each, type) and issubclass(each, BaseModel)
    }
    heading = f"## `{key}`" if key else "## Top level"
    yield _table(
        f"{heading}\n\n{schema.__doc__}" if schema in (Choice, SkipSft, Validation) else heading,
        schema.model_fields,
        [*sections, *experiment_keys(STAGES)],
    )
    for name, section in sections.items():
        yield from _tables(section, f"{key}.{name}".lstrip("."))


def _table(heading: str, fields: dict[str, FieldInfo], without: Iterable[str]) -> str:
    rows = [heading, "", "| Key | Default | Meaning |", "|---|---|---|"]
    for name, field in fields.items():
        if name not in without:
            default = (
                "required" if field.is_required() else "" if field.default is None else f"`{json.dumps(field.default)}`"
            )
            choices = ", ".join(f"`{choice}`" for choice in _choices(field.annotation))
            described = " ".join((field.description or "As in TRL.").split())
            meaning = f"{described}{f' Values: {choices}.' if choices else ''}"
            rows.append(f"| `{name}` | {default} | {meaning} |")
    return "\n".join(rows)


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [json.dumps(value).strip('"') for value in get_args(annotation)]
    return [] if get_origin(annotation) is dict else [c for part in get_args(annotation) for c in _choices(part)]


if __name__ == "__main__":
    FILE.write_text(page(), encoding="utf-8")
