"""One module for each source, with `read(options, context)`. `read_source` calls that, or a user's own function."""

import importlib
from collections.abc import Iterable
from pathlib import Path

from ton_pipeline.data.rows import Context, Row, Stream
from ton_pipeline.data.settings import Own, Source
from ton_pipeline.errors import TonError
from ton_pipeline.example import Turn
from ton_pipeline.plugins import load_plugin
from ton_pipeline.project import Project


def read_source(options: Source, context: Context) -> Iterable[Row] | Stream:
    if isinstance(options, Own):
        return _read_own(options, context.project)
    module = importlib.import_module(f"ton_pipeline.data.sources.{options.source}")
    rows: Iterable[Row] | Stream = module.read(options, context)
    return rows


def _read_own(options: Own, project: Project) -> Iterable[Row]:
    arguments = {**(options.model_extra or {}), **({"path": project.path(options.path)} if options.path else {})}
    for number, row in enumerate(load_plugin(project, options.source)(**arguments), 1):
        if not isinstance(row, Row):
            raise TonError(f"{options.source} yielded a {type(row).__name__}. Yield `ton_pipeline.Row` objects.")
        images = row.images if isinstance(row.images, list | tuple) else [row.images]
        row.images = [project.path(str(image)) if isinstance(image, str | Path) else image for image in images]  # type: ignore[misc]
        row.answer = "" if row.answer is None else str(row.answer)
        row.history = tuple(Turn(*turn) for turn in row.history)
        row.where = row.where or f"{options.source} row {number}"
        row.options = [str(option) for option in row.options] if row.options else None
        yield row
