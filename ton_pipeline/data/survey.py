"""What planning must know of a dataset before it is built: its files and their hashes."""

import contextlib
import functools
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


def with_pinned_kinds(options: DatasetOptions, hashes: list[str], project: Project) -> DatasetOptions:
    """Gives `kind: text` to the sources that name no kind, where the project's pins say so for these very files."""
    unnamed = [each for each in options.sources() if each.kind == "auto" and "kind" not in each.model_fields_set]
    all_text = options.with_kind("text", unnamed)
    return all_text if kind_entry(all_text.as_written(), hashes) in read_pins(project) else options


def _image_files(options: Table, project: Project) -> list[str]:
    """The image files that a table names. They are cached, so that an unchanged table is read only once."""
    path = project.path(options.path)
    memo = project.cache / "surveys" / f"{digest(str(path), options.model_dump())}.json"
    content = [fingerprint(project, [path]), _code_hash()]
    known = read_json(memo, {})
    if known.get("content") != content:
        known = {"content": content, "images": _read(options, project)}
        write_memo(memo, known)
    return list(known["images"])


def _files_of(source: Source, project: Project) -> list[Path]:
    """Its file or folder, and then any images that its table names."""
    if isinstance(source, Table):
        return [project.path(source.path), *map(Path, _image_files(source, project))]
    path = source.local_path()
    return [project.path(path)] if path else []


@functools.cache
def _code_hash() -> str:
    """A hash of the readers' code, since other code may read the same table in another way."""
    return digest([file_digest(file) for file in sorted(Path(__file__).parent.rglob("*.py"))])


def _read(options: Table, project: Project) -> list[str]:
    from ton_pipeline.data.rows import Context, Stream
    from ton_pipeline.data.sources import table

    images: set[str] = set()
    with contextlib.suppress(TonError):  # the dataset stage reports it
        rows = table.read(options, Context(project, optional_golds=True))
        for part in map(iter, rows.splits.values() if isinstance(rows, Stream) else [rows]):
            while batch := list(islice(part, EMBEDDED_ROWS)):
                files = {str(image) for row in batch for image in row.images if isinstance(image, Path)}
                images |= files
                if not files and isinstance(rows, Stream):
                    break
    return sorted(images)
