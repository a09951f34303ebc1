"""Builds a dataset: each source's rows become examples with stored images and a split, or rejects with a reason."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sized
from concurrent.futures import Executor, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

from ton_pipeline.answers.scoring import SPATIAL, Scorer
from ton_pipeline.data.checks import mismatch, prepare
from ton_pipeline.data.images.boxes import to_unit
from ton_pipeline.data.images.copies import copies
from ton_pipeline.data.images.storage import BadImageError, StoredImage, store_image
from ton_pipeline.data.records.options import Readings, settle
from ton_pipeline.data.rows import BadRecordError, Context, ImageSource, Row
from ton_pipeline.data.schema import COPIES, EXAMPLES, GROUPS, ORIGINS, REJECTS, with_own_columns
from ton_pipeline.data.settings import Dataset, DatasetOptions, column_name
from ton_pipeline.data.splits import Feed, feeds
from ton_pipeline.errors import TonError, suggest
from ton_pipeline.hashing import digest
from ton_pipeline.project import Project
from ton_pipeline.runtime.store.tables import Record

LONG_ANSWER, MOST_CAUSES = 120, 8
BATCH = 32
THREADS = 4

Progress = Callable[[str, int, int], None]
"""Takes the name of the work, how much of it is done, and its total."""


def ingest(options: DatasetOptions, context: Context, out: Path, progress: Progress) -> dict[str, Any]:
    """Writes the dataset's tables into `out` and its images into the store, and returns its metrics."""
    intake = _Intake(context.project, options.common, progress)
    with ThreadPoolExecutor(THREADS) as pool:
        for feed in feeds(options, context):
            intake.take(feed, pool)
    intake.settle_options(context.warn)

    examples, rejects = sorted(intake.examples, key=lambda record: record["example_id"]), intake.rejects
    _refuse_many_rejects(len(examples), rejects, options.common.max_rejected)
    copied = _copied_images(context.project, examples, intake.images)
    EXAMPLES.write(out, with_own_columns(EXAMPLES.arrow(examples), [example["columns"] for example in examples]))
    ORIGINS.write(out, examples)
    GROUPS.write(out, examples)
    REJECTS.write(out, rejects)
    COPIES.write(out, [{"image_hash": copy, "train_image_hash": of} for copy, of in sorted(copied.items())])

    if rejects:
        context.warn(f"{len(rejects)} rows were rejected. The table `rejects` says which, and why.")
    if dark := sum(image.dark for image in intake.images.values()):
        context.warn(f"{dark} images are nearly black, so a model will see little in them. Check how they were saved.")
    if long := sum(map(_has_long_answer, examples)):
        context.warn(
            f"{long} answers are long texts, which a reply must match word for word. Is this the right column?"
        )
    return {
        "examples": len(examples),
        "splits": dict(sorted(Counter(example["split"] for example in examples).items())),
        "kinds": dict(Counter(example["kind"] for example in examples).most_common()),
        "images": len(intake.images),
        "rejected": len(rejects),
        "causes": dict(Counter(_cause(reject["reason"]) for reject in rejects).most_common(MOST_CAUSES)),
        "notes": dict(Counter(note for example in examples for note in example["notes"]).most_common()),
        "columns": context.columns,
        "overlap": _overlap(examples, set(copied), context.warn),
    }


def _refuse_many_rejects(kept: int, rejects: list[Record], max_rejected: float) -> None:
    total = kept + len(rejects)
    if not kept or len(rejects) > max_rejected * total:
        first = "".join(f"\n  {reject['source_row']}: {reject['reason']}" for reject in rejects[:10])
        raise TonError(
            f"{len(rejects)} of {total} rows were rejected. "
            f"Mend them, or raise `dataset.max_rejected` ({max_rejected:g}). The first are:{first}"
        )


def _has_long_answer(example: Record) -> bool:
    is_list = example["answer"].startswith("[")
    return example["kind"] == "text" and len(example["answer"]) > LONG_ANSWER and not is_list


def _cause(reason: str) -> str:
    """A reject's reason without its file names and numbers, so that like reasons can be counted."""
    general = re.sub(r"(?<=image file) .*|(?<=^image) .*?(?= is | cannot )| ?\[.*\]|\d[\d,x]*\d? ?", "", reason)
    return re.split(r": |\. ", general)[0]


def _copied_images(project: Project, examples: list[Record], stored: dict[str, StoredImage]) -> dict[str, str]:
    """For each held-out image that is a resized or compressed copy, the training image that it copies."""
    train = {image for example in examples if example["split"] == "train" for image in example["images"]}
    held_out = {name: image.thumbnail for name, image in stored.items() if name not in train}
    return dict(copies(project, held_out, {name: stored[name].thumbnail for name in sorted(train)}))


def _overlap(examples: list[Record], copied: set[str], warn: Callable[[str], None]) -> dict[str, int]:
    """For each held-out split, how many of its images and of its text-only questions are also in `train`."""
    images: dict[str, set[str]] = defaultdict(set)
    for example in examples:
        images[example["split"]].update(example["images"])
    train = images.pop("train", set())
    for split, held in sorted(images.items()):
        for found, how in ((train, "also in"), (copied, "resized or compressed copies of images in")):
            if count := len(held & found):
                warn(f"{count} images of `{split}` are {how} `train`. The view `split_overlap` lists them.")
    repeated = _repeated_questions(examples)
    for split, count in sorted(repeated.items()):
        warn(f"{count} questions of `{split}` that have no image are also in `train`.")
    return {split: len(held & (train | copied)) + repeated[split] for split, held in sorted(images.items())}


def _repeated_questions(examples: list[Record]) -> Counter[str]:
    asked = {(example["split"], _question_hash(example["question"])) for example in examples if not example["images"]}
    return Counter(split for split, wording in asked if split != "train" and ("train", wording) in asked)


def _question_hash(question: str) -> str:
    """A hash that letter case and spacing do not change."""
    return digest("".join(question.casefold().split()))


class _Intake:
    """Collects examples, rejects and images, one feed after another."""

    def __init__(self, project: Project, options: Dataset, progress: Progress) -> None:
        self.project, self.options, self.progress = project, options, progress
        self.scorer = Scorer(project)
        self.examples: list[Record] = []
        self.rejects: list[Record] = []
        self.counts: Counter[str] = Counter()
        self.images: dict[str, StoredImage] = {}
        self._golds: dict[int, list[tuple[Record, Readings]]] = defaultdict(list)
        self._repeats: Counter[str] = Counter()
        self._file = functools.cache(self._image)

    def take(self, feed: Feed, pool: Executor) -> None:
        rows: Iterator[Row] = iter(feed.rows)
        label, seen = "/".join(feed.shares), 0
        while not all(map(self._full, feed.shares)) and (batch := list(islice(rows, BATCH))):
            readings = [prepare(row, feed.source) for row in batch]
            for row in batch:
                row.problem = row.problem or mismatch(row, self.scorer)
            # Each file is read once first. Otherwise the rows of one image would all miss the cache together.
            files = {i: row for row in batch if not row.problem for i in row.images[:1] if isinstance(i, Path)}
            list(pool.map(self._images, files.values() if len(files) < len(batch) else ()))
            for row, images, reading in zip(batch, pool.map(self._images, batch), readings, strict=True):
                if all(map(self._full, feed.shares)):
                    continue
                record = self._add(row, images, feed)
                if record and reading:
                    self._golds[id(feed.source)].append((record, reading))
            seen += len(batch)
            self.progress(label, seen, len(feed.rows) if isinstance(feed.rows, Sized) else seen + BATCH)
        self.progress(label, seen, seen)

    def settle_options(self, warn: Callable[[str], None]) -> None:
        """Turns multiple-choice golds into letters. Only all of a source's rows show whether they are indices."""
        for golds in self._golds.values():
            letters, warning = settle([readings for _, readings in golds])
            for (record, _), letter in zip(golds, letters, strict=True):
                record["answer"] = letter
                if letter is None:
                    self.rejects.append(
                        {"source_row": record["source_row"], "reason": "the answer is none of the options"}
                    )
            if warning:
                warn(warning)
        self.examples = [record for record in self.examples if record["answer"]]

    def _full(self, split: str) -> bool:
        return split in self.options.limit and self.counts[split] >= self.options.limit[split]

    def _image(self, source: ImageSource) -> StoredImage:
        return store_image(self.project, source, self.options.max_pixels)

    def _images(self, row: Row) -> list[StoredImage]:
        try:
            return [] if row.problem else [self._file(i) if isinstance(i, Path) else self._image(i) for i in row.images]
        except BadImageError as error:
            row.problem = str(error)
            return []

    def _add(self, row: Row, images: list[StoredImage], feed: Feed) -> Record | None:
        if not images and not row.problem:
            row.problem = f"a `{row.kind}` answer needs an image" if row.kind in SPATIAL else None
            row.group = row.group or _question_hash(row.question)
        if row.kind == "point" and not row.problem:
            try:
                to_unit(row, feed.source, images[-1].size)
            except BadRecordError as error:
                row.problem = str(error)
        group = None if row.problem else self._group(row, images, feed)
        if group is None:
            self.rejects.append(
                {"source_row": row.where, "reason": row.problem or f"`{self.options.group_by}` is empty"}
            )
            return None
        split = feed.split_of(group, self.options.seed)
        if self._full(split):
            return None
        example_id = digest([image.original for image in images], row.question)[:16]
        self._repeats[example_id] += 1
        repeat = self._repeats[example_id]
        self.counts[split] += 1
        self.examples.append(
            {
                "example_id": example_id if repeat == 1 else f"{example_id}-{repeat}",
                "split": split,
                "question": row.question,
                "answer": row.answer,
                "kind": row.kind,
                "thought": row.thought,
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
