"""A user's own table, and the image files that it names."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ton_pipeline.dataset.records import Mapper, offer_labels
from ton_pipeline.dataset.rows import Context, Row, Stream, split_name
from ton_pipeline.dataset.table_files import parquet_entries, read_entries
from ton_pipeline.errors import TonError
from ton_pipeline.experiment.dataset_keys import Table
from ton_pipeline.hashing import digest
from ton_pipeline.project import Project
from ton_pipeline.store.files import read_json, write_json
from ton_pipeline.store.fingerprints import fingerprint

_COMMA_DECIMAL = re.compile(r"\s*[-+]?(\d+|\d{1,3}(\.\d{3})+),\d+(?![\d,.])\D*")
_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2},\d{3}\D*")


def read(options: Table, context: Context) -> Iterable[Row] | Stream:
    path = context.project.path(options.path)
    if not path.exists():
        raise TonError(f"dataset.path: there is no {path}. Paths are relative to the project.")
    folder = path if path.is_dir() else path.parent
    mapper = Mapper(options, context.project.path(options.image_root) if options.image_root else folder, path.name)
    if path.is_dir() or path.suffix.lower() == ".parquet":
        splits = _parquet_splits(path)
        if not options.offer_labels and not any(_has_split_column(files[0], mapper) for files in splits.values()):
            return Stream({split: mapper.rows(parquet_entries(files), split) for split, files in splits.items()})
        rows = [row for split, files in splits.items() for row in mapper.rows(parquet_entries(files), split)]
    else:
        rows = list(mapper.rows(read_entries(path, options, mapper.header_score)))
    if options.kind == "number":
        _settle_decimal_mark(rows, options.decimal)
    if options.offer_labels:
        offer_labels(rows)
    return rows


def watched_files(options: Table, project: Project) -> list[Path]:
    """The table and its images. Their list is cached, so that planning reads an unchanged table only once."""
    path = project.path(options.path)
    memo = project.cache / "table-images" / f"{digest(str(path), options.model_dump())}.json"
    content, known = fingerprint(project, [path]), read_json(memo, {})
    if known.get("content") != content:
        known = {"content": content, "images": sorted(set(_image_files(options, project)))}
        write_json(memo, known)
    return [path, *map(Path, known["images"])]


def _image_files(options: Table, project: Project) -> Iterator[str]:
    try:
        rows = read(options, Context(project))
        for part in rows.splits.values() if isinstance(rows, Stream) else [rows]:
            for row in part:
                if row.images and not isinstance(row.images[0], Path):
                    break  # the table holds its images itself
                yield from map(str, row.images)
    except TonError:
        return  # the dataset stage reports it


def _parquet_splits(path: Path) -> dict[str, list[Path]]:
    """In a folder, the Hub's file names give the split: `test-00000-of-00002.parquet`, or `test.parquet`."""
    if path.is_file():
        return {"train": [path]}
    splits: dict[str, list[Path]] = {}
    for file in sorted(path.rglob("*.parquet")):
        named = (split_name(name) for name in (re.split(r"[-_.]", file.name)[0], file.parent.name))
        splits.setdefault(next((n for n in named if n in ("train", "validation", "test")), "train"), []).append(file)
    if not splits:
        raise TonError(f"dataset.path: the folder {path} has no Parquet files. Name the table file itself.")
    return splits


def _has_split_column(file: Path, mapper: Mapper) -> bool:
    first = next(parquet_entries([file]), None)
    return "split" in mapper.mapped or bool(first and "split" in map(str.lower, first.cells))


def _settle_decimal_mark(rows: list[Row], mark: str | None) -> None:
    """Answers are matched with a decimal point, so `2,5` would otherwise be right for no model."""
    for row in rows:
        if mark == ",":
            row.answer = re.sub(r"(?<=\d),(?=\d)", ".", re.sub(r"(?<=\d)\.(?=\d{3}(?!\d))", "", row.answer))
        elif mark is None and _COMMA_DECIMAL.fullmatch(row.answer):
            reading = (
                "a decimal comma, or one between thousands" if _THOUSANDS.fullmatch(row.answer) else "a decimal comma"
            )
            raise TonError(
                f"{row.where}: the answer `{row.answer.strip()}` has {reading}. "
                'Say which mark is the decimal one, with `dataset.decimal: ","` or `dataset.decimal: "."`.'
            )
