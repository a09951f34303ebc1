"""Finds the code of a source, and the files that its rows depend on."""

import importlib
from collections.abc import Iterable
from pathlib import Path

from ton_pipeline.data.rows import Context, Row, Stream
from ton_pipeline.data.settings import Own, Source, Table
from ton_pipeline.data.survey import survey
from ton_pipeline.errors import TonError
from ton_pipeline.plugins import load_plugin
from ton_pipeline.project import Project


def read_source(options: Source, context: Context) -> Iterable[Row] | Stream:
    if isinstance(options, Own):
        return _read_own(options, context.project)
    module = importlib.import_module(f"ton_pipeline.data.sources.{options.source}")
    rows: Iterable[Row] | Stream = module.read(options, context)
    return rows


def watched_files(options: Source, project: Project) -> list[Path]:
    if isinstance(options, Table):
        return [project.path(options.path), *map(Path, survey(options, project).images)]
    path = options.local_path()
    return [project.path(path)] if path else []


def absent_files(watched: list[Path]) -> str | None:
    """Says so where a source's data, or every image of its table, is not there."""
    if watched and not watched[0].exists():
        return f"there is no {watched[0]}"
    if watched[1:] and not any(image.exists() for image in watched[1:]):
        return f"none of the images of {watched[0]} is there"
    return None


def _read_own(options: Own, project: Project) -> Iterable[Row]:
    arguments = {**(options.model_extra or {}), **({"path": project.path(options.path)} if options.path else {})}
    for number, row in enumerate(load_plugin(project, options.source)(**arguments), 1):
        if not isinstance(row, Row):
            raise TonError(f"{options.source} yielded a {type(row).__name__}. Yield `ton_pipeline.Row` objects.")
        images = row.images if isinstance(row.images, list | tuple) else [row.images]
        row.images = [project.path(str(image)) if isinstance(image, str | Path) else image for image in images]  # type: ignore[misc]
        row.answer, row.where = str(row.answer), row.where or f"{options.source} row {number}"
        row.options = [str(option) for option in row.options] if row.options else None
        yield row
