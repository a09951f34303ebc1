"""What planning must know of a dataset before it is built: its files, their hashes, and how its tables are read."""

import functools
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path

from ton_pipeline.data.settings import DatasetOptions, Source, Table
from ton_pipeline.errors import TonError
from ton_pipeline.hashing import digest, file_digest
from ton_pipeline.project import Project
from ton_pipeline.runtime.store.files import read_json, write_memo
from ton_pipeline.runtime.store.fingerprints import fingerprint
from ton_pipeline.runtime.store.pins import kind_entry, read_pins

EMBEDDED_ROWS = 256
"""Of a Parquet split that holds its images itself, only this many rows are looked at."""


@dataclass
class Survey:
    """What one pass over a table shows."""

    images: list[str] = field(default_factory=list)
    """The image files that it names."""
    notes: list[str] = field(default_factory=list)
    """Which of `rows.NOTES` apply to any of its rows."""
    only_text: bool = True
    """Every row is of the kind `text`."""


def file_hashes(options: DatasetOptions, project: Project) -> list[str]:
    """For each source, a hash of the files that its rows depend on."""
    return [fingerprint(project, _files_of(source, project)) for source in options.sources()]


def absent_files(options: DatasetOptions, project: Project) -> str | None:
    """A message, if a source's data is not there, or none of its table's images is."""
    for files in filter(None, (_files_of(source, project) for source in options.sources())):
        data, *images = files
        if not data.exists():
            return f"there is no {data}"
        if images and not any(image.exists() for image in images):
            return f"none of the images of {data} is there"
    return None


def notes_of(options: DatasetOptions, project: Project) -> list[str]:
    """Which of `rows.NOTES` apply to any row of the dataset's tables."""
    tables = [source for source in options.sources() if isinstance(source, Table)]
    return sorted({note for table in tables for note in survey(table, project).notes})


def with_text_kinds(options: DatasetOptions, hashes: list[str], project: Project) -> DatasetOptions:
    """Gives `kind: text` to the sources that name no kind, if that is pinned or is what every row would get.

    Writing `kind: text` into such an experiment then makes nothing stale.
    """
    unnamed = [each for each in options.sources() if each.kind == "auto" and "kind" not in each.model_fields_set]
    all_text = options.with_kind("text", unnamed)
    if read_pins(project).get(kind_entry(all_text.as_written(), hashes)) == "text":
        return all_text
    tables: list[Source] = [each for each in unnamed if isinstance(each, Table) and survey(each, project).only_text]
    return options.with_kind("text", tables)


def survey(options: Table, project: Project) -> Survey:
    """It is cached, so that an unchanged table is read only once."""
    path = project.path(options.path)
    memo = project.cache / "surveys" / f"{digest(str(path), options.model_dump())}.json"
    content = [fingerprint(project, [path]), _code_hash()]
    known = read_json(memo, {})
    if known.get("content") != content:
        known = {"content": content, "survey": asdict(_read(options, project))}
        write_memo(memo, known)
    return Survey(**known["survey"])


def _files_of(source: Source, project: Project) -> list[Path]:
    """Its file or folder, and then any images that its table names."""
    if isinstance(source, Table):
        return [project.path(source.path), *map(Path, survey(source, project).images)]
    path = source.local_path()
    return [project.path(path)] if path else []


@functools.cache
def _code_hash() -> str:
    """A hash of the readers' code, since other code may read the same table in another way."""
    return digest([file_digest(file) for file in sorted(Path(__file__).parent.rglob("*.py"))])


def _read(options: Table, project: Project) -> Survey:
    from ton_pipeline.data.checks import prepare
    from ton_pipeline.data.rows import Context, Stream
    from ton_pipeline.data.sources import table

    images: set[str] = set()
    notes: set[str] = set()
    only_text = True
    try:
        rows = table.read(options, Context(project))
        for part in map(iter, rows.splits.values() if isinstance(rows, Stream) else [rows]):
            while batch := list(islice(part, EMBEDDED_ROWS)):
                files = {str(image) for row in batch for image in row.images if isinstance(image, Path)}
                for row in batch:
                    prepare(row, options)
                    notes.update(row.notes)
                    only_text &= row.kind in (None, "text")
                images |= files
                if not files and isinstance(rows, Stream):
                    only_text &= next(part, None) is None
                    break
    except TonError:
        pass  # the dataset stage reports it
    return Survey(sorted(images), sorted(notes), only_text)
