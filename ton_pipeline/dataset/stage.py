"""The dataset stage: rows become examples or rejects."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sized
from concurrent.futures import Executor, ThreadPoolExecutor
from itertools import islice
from pathlib import Path

from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.dataset.checks import clean
from ton_pipeline.dataset.images import BadImageError, StoredImage, store_image
from ton_pipeline.dataset.own_columns import column_name, with_own_columns
from ton_pipeline.dataset.rows import Context, ImageSource, Row
from ton_pipeline.dataset.splits import Feed, feeds
from ton_pipeline.errors import TonError, suggest
from ton_pipeline.experiment.dataset_keys import Dataset, parse_dataset
from ton_pipeline.hashing import digest
from ton_pipeline.job import Figures, Job
from ton_pipeline.store.tables import Record, as_table, write_table

BATCH = 32
THREADS = 4


def run(job: Job) -> Figures:
    options = parse_dataset(job.params["dataset"])
    common = options.common
    context = Context(job.project, common.seed, bool(common.limit), job.params.get("commits", {}))
    intake = _Intake(job, common)
    with ThreadPoolExecutor(THREADS) as pool:
        for feed in feeds(options, context):
            intake.take(feed, pool)

    examples, rejects = sorted(intake.examples, key=lambda record: record["example_id"]), intake.rejects
    if not examples or len(rejects) > common.max_rejected * (len(examples) + len(rejects)):
        first = "".join(f"\n  {reject['source_row']}: {reject['reason']}" for reject in rejects[:10])
        raise TonError(
            f"{len(rejects)} of {len(examples) + len(rejects)} rows were rejected. "
            f"Mend them, or raise `dataset.max_rejected` ({common.max_rejected:g}). The first are:{first}"
        )
    write_table(job.out, "examples", with_own_columns(as_table("examples", examples), [e["columns"] for e in examples]))
    write_table(job.out, "origins", examples)
    write_table(job.out, "rejects", rejects)

    images: dict[str, set[str]] = defaultdict(set)
    for example in examples:
        images[example["split"]].update(example["images"])
    overlap = {split: len(held & images.get("train", set())) for split, held in images.items() if split != "train"}
    for split, count in sorted(overlap.items()):
        if count:
            job.warn(f"{count} images of `{split}` are also in `train`. The view `split_overlap` lists them.")
    if rejects:
        job.warn(f"{len(rejects)} rows were rejected. The table `rejects` says which, and why.")
    return {
        "examples": len(examples),
        "splits": dict(sorted(intake.counts.items())),
        "images": len(set().union(*images.values())),
        "rejected": len(rejects),
        "overlap": dict(sorted(overlap.items())),
    }


class _Intake:
    def __init__(self, job: Job, options: Dataset) -> None:
        self.job, self.options, self.scorer = job, options, Scorer(job.project)
        self.examples: list[Record] = []
        self.rejects: list[Record] = []
        self.counts: Counter[str] = Counter()
        self._repeats: Counter[str] = Counter()
        self._file = functools.cache(self._image)

    def take(self, feed: Feed, pool: Executor) -> None:
        rows: Iterator[Row] = iter(feed.rows)
        label, seen = "/".join(feed.shares), 0
        while not all(map(self._full, feed.shares)) and (batch := list(islice(rows, BATCH))):
            for row in batch:
                row.kind = row.kind or feed.kind
                row.problem = clean(row, self.scorer)
            for row, images in zip(batch, pool.map(self._images, batch), strict=True):
                if not all(map(self._full, feed.shares)):
                    self._add(row, images, feed)
            seen += len(batch)
            self.job.progress(label, seen, len(feed.rows) if isinstance(feed.rows, Sized) else seen + BATCH)
        self.job.progress(label, seen, seen)

    def _full(self, split: str) -> bool:
        return split in self.options.limit and self.counts[split] >= self.options.limit[split]

    def _image(self, source: ImageSource) -> StoredImage:
        return store_image(self.job.project, source, self.options.max_pixels)

    def _images(self, row: Row) -> list[StoredImage]:
        try:
            return [] if row.problem else [self._file(i) if isinstance(i, Path) else self._image(i) for i in row.images]
        except BadImageError as error:
            row.problem = str(error)
            return []

    def _add(self, row: Row, images: list[StoredImage], feed: Feed) -> None:
        group = None if row.problem else self._group(row, images[0], feed)
        if group is None:
            self.rejects.append(
                {"source_row": row.where, "reason": row.problem or f"`{self.options.group_by}` is empty"}
            )
            return
        split = feed.split_of(group, self.options.seed)
        if self._full(split):
            return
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
                "image_hash": images[0].stored,
                "images": [image.stored for image in images],
                "columns": row.columns,
                "source_row": row.where,
            }
        )

    def _group(self, row: Row, image: StoredImage, feed: Feed) -> str | None:
        if not self.options.group_by or len(feed.shares) == 1:
            return row.group or image.original
        columns = {column_name(name): value for name, value in row.columns.items()}
        if (name := column_name(self.options.group_by)) not in columns:
            raise TonError(f"dataset.group_by: there is no column `{name}`. {suggest(name, columns)}")
        return None if columns[name] is None else str(columns[name]).strip().casefold() or None
