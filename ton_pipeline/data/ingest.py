"""The dataset stage: rows become examples or rejects."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sized
from concurrent.futures import Executor, ThreadPoolExecutor
from itertools import islice
from pathlib import Path

from ton_pipeline.answers.scoring import SPATIAL, Scorer
from ton_pipeline.data.checks import mismatch, prepare
from ton_pipeline.data.images.boxes import to_unit
from ton_pipeline.data.images.copies import copies
from ton_pipeline.data.images.storage import BadImageError, StoredImage, store_image
from ton_pipeline.data.own_columns import with_own_columns
from ton_pipeline.data.reading import watched_files
from ton_pipeline.data.records.options import Readings, settle
from ton_pipeline.data.rows import BadRecordError, Context, ImageSource, Row
from ton_pipeline.data.schema import COPIES, EXAMPLES, GROUPS, ORIGINS, REJECTS
from ton_pipeline.data.settings import Dataset, column_name
from ton_pipeline.data.splits import Feed, feeds
from ton_pipeline.errors import TonError, suggest
from ton_pipeline.hashing import digest
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.store.fingerprints import fingerprint
from ton_pipeline.runtime.store.tables import Record
from ton_pipeline.stages.dataset import DatasetParams

LONG_ANSWER, MOST_CAUSES = 120, 8
BATCH = 32
THREADS = 4


def run(job: Job[DatasetParams]) -> Metrics:
    options = job.params.dataset
    common = options.common
    commits = {name: commit for name, commit in (job.params.commits or {}).items() if commit}
    context = Context(job.project, common.seed, bool(common.limit), commits, job.warn)
    intake = _Intake(job, common)
    with ThreadPoolExecutor(THREADS) as pool:
        for feed in feeds(options, context):
            intake.take(feed, pool)
    intake.settle_options()
    if [
        fingerprint(job.project, watched_files(each, job.project)) for each in options.sources()
    ] != job.params.data_files:
        raise TonError("The data files changed while they were being read. Run again.")

    examples, rejects = sorted(intake.examples, key=lambda record: record["example_id"]), intake.rejects
    if not examples or len(rejects) > common.max_rejected * (len(examples) + len(rejects)):
        first = "".join(f"\n  {reject['source_row']}: {reject['reason']}" for reject in rejects[:10])
        raise TonError(
            f"{len(rejects)} of {len(examples) + len(rejects)} rows were rejected. "
            f"Mend them, or raise `dataset.max_rejected` ({common.max_rejected:g}). The first are:{first}"
        )
    EXAMPLES.write(job.out, with_own_columns(EXAMPLES.arrow(examples), [e["columns"] for e in examples]))
    ORIGINS.write(job.out, examples)
    GROUPS.write(job.out, examples)
    REJECTS.write(job.out, rejects)

    if rejects:
        job.warn(f"{len(rejects)} rows were rejected. The table `rejects` says which, and why.")
    if dark := sum(image.dark for image in intake.images.values()):
        job.warn(f"{dark} images are nearly black, so a model will see little in them. Check how they were saved.")
    if long := sum(e["kind"] == "text" and len(e["answer"]) > LONG_ANSWER and e["answer"][0] != "[" for e in examples):
        job.warn(f"{long} answers are long texts, which a reply must match word for word. Is this the right column?")
    return {
        "examples": len(examples),
        "splits": dict(sorted(Counter(example["split"] for example in examples).items())),
        "kinds": dict(Counter(example["kind"] for example in examples).most_common()),
        "images": len(intake.images),
        "rejected": len(rejects),
        "causes": dict(Counter(_cause(reject["reason"]) for reject in rejects).most_common(MOST_CAUSES)),
        "notes": dict(Counter(note for example in examples for note in example["notes"]).most_common()),
        "columns": context.columns,
        "overlap": _overlap(job, examples, intake.images),
    }


def _cause(reason: str) -> str:
    """Without what is particular to one row."""
    general = re.sub(r"(?<=image file) .*|(?<=^image) .*?(?= is | cannot )| ?\[.*\]|\d[\d,x]*\d? ?", "", reason)
    return re.split(r": |\. ", general)[0]


def _overlap(job: Job[DatasetParams], examples: list[Record], stored: dict[str, StoredImage]) -> dict[str, int]:
    """How many images of each held-out split are in `train`, as they are or as copies, or questions without one."""
    images: dict[str, set[str]] = defaultdict(set)
    for example in examples:
        images[example["split"]].update(example["images"])
    train = images.pop("train", set())
    thumbnails = [{name: stored[name].thumbnail for name in part} for part in (stored.keys() - train, train)]
    copied = dict(copies(job.project, *thumbnails))
    COPIES.write(job.out, [{"image_hash": own, "train_image_hash": of} for own, of in sorted(copied.items())])
    for split, held in sorted(images.items()):
        for found, how in ((train, "also in"), (copied.keys(), "resized or compressed copies of images in")):
            if count := len(held & found):
                job.warn(f"{count} images of `{split}` are {how} `train`. The view `split_overlap` lists them.")
    repeated = _repeated_questions(examples)
    for split, count in sorted(repeated.items()):
        job.warn(f"{count} questions of `{split}` that have no image are also in `train`.")
    return {
        split: len(held & train) + len(held & copied.keys()) + repeated[split] for split, held in sorted(images.items())
    }


def _repeated_questions(examples: list[Record]) -> Counter[str]:
    asked = {(example["split"], _wording(example["question"])) for example in examples if not example["images"]}
    return Counter(split for split, wording in asked if split != "train" and ("train", wording) in asked)


def _wording(question: str) -> str:
    """A hash that letter case and spacing do not change."""
    return digest("".join(question.casefold().split()))


class _Intake:
    def __init__(self, job: Job[DatasetParams], options: Dataset) -> None:
        self.job, self.options, self.scorer = job, options, Scorer(job.project)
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
                if not all(map(self._full, feed.shares)) and (record := self._add(row, images, feed)) and reading:
                    self._golds[id(feed.source)].append((record, reading))
            seen += len(batch)
            self.job.progress(label, seen, len(feed.rows) if isinstance(feed.rows, Sized) else seen + BATCH)
        self.job.progress(label, seen, seen)

    def settle_options(self) -> None:
        """Whether a gold is a letter, an index or an option's text shows only in all the rows of its source."""
        for golds in self._golds.values():
            letters, warning = settle([readings for _, readings in golds])
            for (record, _), letter in zip(golds, letters, strict=True):
                record["answer"] = letter
                if letter is None:
                    self.rejects.append(
                        {"source_row": record["source_row"], "reason": "the answer is none of the options"}
                    )
            if warning:
                self.job.warn(warning)
        self.examples = [record for record in self.examples if record["answer"]]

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

    def _add(self, row: Row, images: list[StoredImage], feed: Feed) -> Record | None:
        if not images and not row.problem:
            row.problem = f"a `{row.kind}` answer needs an image" if row.kind in SPATIAL else None
            row.group = row.group or _wording(row.question)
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
        return str(image).removeprefix(f"{self.job.project.root}/") if isinstance(image, Path) else None

    def _group(self, row: Row, images: list[StoredImage], feed: Feed) -> str | None:
        if not self.options.group_by or len(feed.shares) == 1:
            return row.group or images[0].original
        columns = {column_name(name): value for name, value in row.columns.items()}
        if (name := column_name(self.options.group_by)) not in columns:
            raise TonError(f"dataset.group_by: there is no column `{name}`. {suggest(name, columns)}")
        return None if columns[name] is None else str(columns[name]).strip().casefold() or None
