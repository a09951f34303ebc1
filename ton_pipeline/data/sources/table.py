"""A user's own table with the image files that it names, a folder of tables, or a folder of images."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from ton_pipeline.data.files.folders import files_in, split_of_folders, split_of_table, usual_split
from ton_pipeline.data.files.parquet import parquet_entries, shuffled_entries
from ton_pipeline.data.files.tables import read_entries
from ton_pipeline.data.records.conversion import Mapper, offer_labels
from ton_pipeline.data.records.image_cells import SUFFIXES
from ton_pipeline.data.rows import Context, Row, Stream, split_name
from ton_pipeline.data.settings import Table
from ton_pipeline.errors import TonError

TABLES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".xlsx")
QUESTION = "What does the image show?"
_OTHER_LAYOUTS = {
    "voc": r"Annotations/.*\.xml",
    "coco": r"(instances_\w+|\.coco)\.json",
    "yolo": r"labels/.*\.txt",
    "geometry3k": r"img_diagram\.png",
}


def read(options: Table, context: Context) -> Iterable[Row] | Stream:
    path = context.project.path(options.path)
    if not path.exists():
        raise TonError(f"dataset.path: there is no {path}. Paths are relative to the project.")
    files = list(files_in(path)) if path.is_dir() else [path]
    described = [file for file in files if file.stem.lower() == "metadata" and path.is_dir()]
    if not described and (parquet := [file for file in files if file.suffix.lower() == ".parquet"]):
        found = _parquet(options, context, path, parquet)
    elif path.is_file():
        found = list(_rows(options, context, path, path.name, "train"))
    else:
        return _folder(options, context, path, files, described)
    if options.offer_labels and isinstance(found, list):
        offer_labels(found)
    return found


def _mapper(options: Table, context: Context, folder: Path, origin: str) -> Mapper:
    return Mapper(options, context, context.project.path(options.image_root) if options.image_root else folder, origin)


def _rows(options: Table, context: Context, file: Path, origin: str, split: str) -> Iterator[Row]:
    mapper = _mapper(options, context, file.parent, origin)
    is_parquet = file.suffix.lower() == ".parquet"
    entries = parquet_entries([file]) if is_parquet else read_entries(file, options, mapper.columns.header_score)
    for row in mapper.rows(entries, split):
        row.where = origin + row.where.removeprefix(file.name)
        yield row


def _parquet(options: Table, context: Context, path: Path, files: list[Path]) -> list[Row] | Stream:
    mapper = _mapper(options, context, path if path.is_dir() else path.parent, path.name)
    splits: dict[str, list[Path]] = {}
    for file in files:
        splits.setdefault((split_of_table(file, path) if path.is_dir() else None) or "train", []).append(file)

    def rows(split: str, *, shuffled: bool) -> Iterator[Row]:
        own = splits[split]
        entries = shuffled_entries(own, context.seed, context.project.cache) if shuffled else parquet_entries(own)
        yield from mapper.rows(entries, split)

    firsts = (entry for files in splits.values() if (entry := next(parquet_entries(files), None)))
    if options.offer_labels or "split" in options.columns or any("split" in map(str.lower, e.cells) for e in firsts):
        return [row for split in splits for row in rows(split, shuffled=False)]
    return Stream({split: rows(split, shuffled=context.sampled) for split in splits})


def _folder(options: Table, context: Context, root: Path, files: list[Path], described: list[Path]) -> list[Row]:
    if not described:
        for source, sign in _OTHER_LAYOUTS.items():
            if any(re.search(rf"{sign}$", file.relative_to(root).as_posix()) for file in files):
                raise TonError(f"dataset.source: {root} has the layout of `source: {source}`. Set that.")
    tables = described or [file for file in files if file.suffix.lower() in TABLES]
    if len(tables) > 1 and not described:
        tables = [file for file in tables if split_of_table(file, root)]
        if not tables:
            raise TonError(f"dataset.path: {root} has several tables, and none is named for a split. Name one of them.")
    parts = (
        _rows(options, context, file, file.relative_to(root).as_posix(), split_of_table(file, root) or "train")
        for file in tables
    )
    rows = list(chain.from_iterable(parts)) if tables else _classes(options, root, files)
    if options.offer_labels or (not tables and not options.question):
        offer_labels(rows)
    return rows


def _classes(options: Table, root: Path, files: list[Path]) -> list[Row]:
    """Each image's answer is the name of its folder."""
    rows = []
    for file in (file for file in files if file.suffix.lower() in SUFFIXES):
        row = Row([file], options.question or QUESTION, file.parent.name, where=file.relative_to(root).as_posix())
        row.split = (split_of_folders(file.parent, root) if file.parent != root else None) or "train"
        if file.parent == root or usual_split(row.answer) == split_name(row.answer):
            row.problem = "the image is in no folder of a class, and no metadata file gives its answer"
        rows.append(row)
    if not rows:
        raise TonError(f"dataset.path: the folder {root} has no table and no images.")
    return rows
