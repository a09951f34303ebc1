"""Turns each source's rows into examples with stored images and a split, or into rejects with a reason."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sized
from concurrent.futures import Executor
from itertools import islice
from pathlib import Path

from ton_pipeline.answers.scoring import SPATIAL, Scorer
from ton_pipeline.data.checks import mismatch, prepare
from ton_pipeline.data.images.boxes import to_unit
from ton_pipeline.data.images.depth import Depth, PixelRange
from ton_pipeline.data.images.storage import BadImageError, StoredImage, store_image
from ton_pipeline.data.overlap import wording_hash
from ton_pipeline.data.rows import BadRecordError, ImageSource, Row
from ton_pipeline.data.settings import Dataset, Source, column_name
from ton_pipeline.data.settling import settle_golds
from ton_pipeline.data.splits import Feed
from ton_pipeline.errors import TonError, suggest
from ton_pipeline.hashing import digest
from ton_pipeline.project import Project
from ton_pipeline.runtime.store.tables import Record

BATCH = 32

Progress = Callable[[str, int, int], None]
"""Takes the name of the work, how much of it is done, and its total."""


class Intake:
    """Collects examples, rejects and images, one feed after another."""

    def __init__(self, project: Project, options: Dataset, pixel_range: PixelRange | None, progress: Progress) -> None:
        self.project, self.options, self.pixel_range, self.progress = project, options, pixel_range, progress
        self.scorer = Scorer(project)
        self.examples: list[Record] = []
        self.rejects: list[Record] = []
        self.images: dict[str, StoredImage] = {}
        self.depths: set[Depth] = set()
        """Of the images that have more than 8 bits."""
        self._counts: Counter[str] = Counter()
        self._sources: dict[int, Source] = {}
        self._of_source = defaultdict[int, list[Record]](list)
        self._repeats: Counter[str] = Counter()
        self._file = functools.cache(self._image)

    def take(self, feed: Feed, pool: Executor) -> None:
        rows: Iterator[Row] = iter(feed.rows)
        label, seen = "/".join(feed.shares), 0
        self._sources[id(feed.source)] = feed.source
        while not all(map(self._full, feed.shares)) and (batch := list(islice(rows, BATCH))):
            readings = [prepare(row, feed.source, optional_golds=self.options.golds == "optional") for row in batch]
            for row in batch:
                row.problem = row.problem or mismatch(row, self.scorer)
            for row, images, reading in zip(batch, self._store(batch, pool), readings, strict=True):
                if not all(map(self._full, feed.shares)) and (record := self._add(row, images, feed)):
                    record["readings"] = reading
                    self._of_source[id(feed.source)].append(record)
            seen += len(batch)
            self.progress(label, seen, len(feed.rows) if isinstance(feed.rows, Sized) else seen + BATCH)
        self.progress(label, seen, seen)

    def settle(self) -> None:
        """Decides what only all of a source's rows show, once they are read."""
        for key, records in self._of_source.items():
            settle_golds(records, self._sources[key])
        self.rejects += [record for record in self.examples if "reason" in record]
        self.examples = [record for record in self.examples if "reason" not in record]

    def _full(self, split: str) -> bool:
        return split in self.options.limit and self._counts[split] >= self.options.limit[split]

    def _store(self, batch: list[Row], pool: Executor) -> list[list[StoredImage]]:
        if not any(row.images for row in batch):
            return [[] for _ in batch]
        # Each file is read once first. Otherwise the rows of one image would all miss the cache together.
        files = {i: row for row in batch if not row.problem for i in row.images[:1] if isinstance(i, Path)}
        list(pool.map(self._images, files.values() if len(files) < len(batch) else ()))
        return list(pool.map(self._images, batch))

    def _image(self, source: ImageSource) -> StoredImage:
        return store_image(self.project, source, self.options.max_pixels, self.pixel_range)

    def _images(self, row: Row) -> list[StoredImage]:
        try:
            return [] if row.problem else [self._file(i) if isinstance(i, Path) else self._image(i) for i in row.images]
        except BadImageError as error:
            row.problem = str(error)
            return []

    def _add(self, row: Row, images: list[StoredImage], feed: Feed) -> Record | None:
        if not row.problem:
            _fit_to_images(row, images, feed.source)
        group = None if row.problem else self._group(row, images, feed)
        if group is None:
            reason = row.problem or f"`{self.options.group_by}` is empty"
            self.rejects.append({"source_row": row.where, "reason": reason})
            return None
        split = feed.split_of(group, self.options.seed)
        example_id = digest([image.original for image in images], row.question, *row.history)[:16]
        # A log repeats the earlier turns of a conversation in each later record.
        if self._full(split) or (self._repeats[example_id] and not (row.is_last or row.answer)):
            return None
        self._repeats[example_id] += 1
        repeat = self._repeats[example_id]
        self._counts[split] += 1
        self.examples.append(
            {
                "example_id": example_id if repeat == 1 else f"{example_id}-{repeat}",
                "split": split,
                "question": row.question,
                "answer": row.answer,
                "kind": row.kind,
                "thought": row.thought,
                "history": row.history,
                "image_hash": images[0].stored if images else None,
                "images": [image.stored for image in images],
                "group_id": None if row.group is None else str(row.group),
                "columns": row.columns,
                "source_row": row.where,
                "source_image": self._name(row.images[0]) if images else None,
                "notes": row.notes,
            }
        )
        self.images.update((image.stored, image) for image in images)
        self.depths.update(image.depth for image in images if image.depth)
        return self.examples[-1]

    def _name(self, image: ImageSource) -> str | None:
        return str(image).removeprefix(f"{self.project.root}/") if isinstance(image, Path) else None

    def _group(self, row: Row, images: list[StoredImage], feed: Feed) -> str | None:
        if not self.options.group_by or len(feed.shares) == 1:
            return row.group or images[0].original
        columns = {column_name(name): value for name, value in row.columns.items()}
        if (name := column_name(self.options.group_by)) not in columns:
            raise TonError(f"dataset.group_by: there is no column `{name}`. {suggest(name, columns)}")
        return None if columns[name] is None else str(columns[name]).strip().casefold() or None


def _fit_to_images(row: Row, images: list[StoredImage], source: Source) -> None:
    """Scales a point to its image. A row that opens without an image is grouped by its conversation's first words."""
    opening = next((turn for turn in row.history if turn.role == "user"), None)
    if not images or (opening and not opening.images):
        row.group = row.group or wording_hash(opening.text if opening else row.question)
    try:
        if row.kind in SPATIAL and not images:
            raise BadRecordError(f"a `{row.kind}` answer needs an image")
        if row.kind == "point" and row.answer:
            to_unit(row, source, images[-1].size)
    except BadRecordError as error:
        row.problem = str(error)
