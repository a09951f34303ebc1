"""What planning must know of a table. It is cached, so that an unchanged table is read only once."""

import functools
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path

from ton_pipeline.data.settings import Table
from ton_pipeline.errors import TonError
from ton_pipeline.hashing import digest, file_digest
from ton_pipeline.project import Project
from ton_pipeline.runtime.store.files import read_json, write_memo
from ton_pipeline.runtime.store.fingerprints import fingerprint

EMBEDDED_ROWS = 256
"""Of a Parquet split that holds its images itself, only this many rows are looked at."""


@dataclass
class Survey:
    images: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    only_text: bool = True
    """Every row is of the kind `text`."""


def survey(options: Table, project: Project) -> Survey:
    path = project.path(options.path)
    memo = project.cache / "surveys" / f"{digest(str(path), options.model_dump())}.json"
    content, known = [fingerprint(project, [path]), _reader()], read_json(memo, {})
    if known.get("content") != content:
        write_memo(memo, known := {"content": content, "survey": asdict(_read(options, project))})
    return Survey(**known["survey"])


@functools.cache
def _reader() -> str:
    """Another release may read the same table otherwise."""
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
