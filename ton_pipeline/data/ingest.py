"""Builds a dataset: reads its sources, checks the whole, and writes its tables."""

import functools
import re
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from ton_pipeline.data.checks import NO_GOLD, PROSE
from ton_pipeline.data.dates import date_order
from ton_pipeline.data.images.depth import PixelRange, shared_range
from ton_pipeline.data.intake import Intake, Progress
from ton_pipeline.data.overlap import copied_images, seen_in_training
from ton_pipeline.data.rows import Context
from ton_pipeline.data.schema import COPIES, EXAMPLES, GROUPS, ORIGINS, REJECTS, SEEN, TURNS, with_own_columns
from ton_pipeline.data.settings import DatasetOptions
from ton_pipeline.data.splits import feeds
from ton_pipeline.errors import TonError
from ton_pipeline.runtime.store.tables import Record

MOST_CAUSES = 8
THREADS = 4
_REMEDIES = {
    NO_GOLD: "If rows need no answer, as in a log of prompts, set `dataset.golds: optional`.",
    PROSE: "If these are logged replies, set `dataset.golds: optional`. If a reply must match them word for word, "
    "set `dataset.kind: text`.",
}


def ingest(options: DatasetOptions, context: Context, out: Path, progress: Progress) -> dict[str, Any]:
    """Writes the dataset's tables into `out` and its images into the store, and returns its metrics."""
    context = replace(context, warn=functools.cache(context.warn))
    intake = _read(options, context, options.common.pixel_range, progress)
    # Only all the deep images show their common scale. If some were stored on another, all are stored again.
    pixel_range = options.common.pixel_range or shared_range(intake.depths)
    if not options.common.pixel_range and any(depth.own_range != pixel_range for depth in intake.depths):
        intake = _read(options, context, pixel_range, progress)

    examples, rejects = sorted(intake.examples, key=lambda record: record["example_id"]), intake.rejects
    _refuse_many_rejects(len(examples), rejects, options.common.max_rejected)
    copied = copied_images(context.project, examples, intake.images)
    seen = seen_in_training(examples, copied)
    EXAMPLES.write(out, with_own_columns(EXAMPLES.arrow(examples), [example["columns"] for example in examples]))
    ORIGINS.write(out, examples)
    GROUPS.write(out, examples)
    REJECTS.write(out, rejects)
    COPIES.write(out, [{"image_hash": copy, "train_image_hash": of} for copy, of in sorted(copied.items())])
    SEEN.write(out, seen)
    if turns := _turns(examples):  # the file is part of the content, so a dataset without history has none
        TURNS.write(out, turns)

    splits = dict(sorted(Counter(example["split"] for example in examples).items()))
    overlap = {split: sum(each["split"] == split for each in seen) for split in splits if split != "train"}
    _warn(intake, seen, context.warn)
    return {
        "examples": len(examples),
        "splits": splits,
        "kinds": dict(Counter(example["kind"] for example in examples).most_common()),
        "images": len(intake.images),
        "rejected": len(rejects),
        "causes": dict(Counter(_cause(reject["reason"]) for reject in rejects).most_common(MOST_CAUSES)),
        "notes": dict(Counter(note for example in examples for note in example["notes"]).most_common()),
        "columns": context.columns,
        "overlap": overlap,
        **({"pixel_range": list(pixel_range)} if pixel_range else {}),
        **({"date_order": order} if (order := date_order(example["answer"] for example in examples)) else {}),
    }


def _read(options: DatasetOptions, context: Context, pixel_range: PixelRange | None, progress: Progress) -> Intake:
    intake = Intake(context.project, options.common, pixel_range, progress)
    with ThreadPoolExecutor(THREADS) as pool:
        for feed in feeds(options, context):
            intake.take(feed, pool)
    intake.settle()
    return intake


def _turns(examples: list[Record]) -> list[Record]:
    return [
        {"example_id": example["example_id"], "position": position, **turn._asdict()}
        for example in examples
        for position, turn in enumerate(example["history"])
    ]


def _refuse_many_rejects(kept: int, rejects: list[Record], max_rejected: float) -> None:
    total = kept + len(rejects)
    if not kept or len(rejects) > max_rejected * total:
        first = "".join(f"\n  {reject['source_row']}: {reject['reason']}" for reject in rejects[:10])
        causes = {_cause(reject["reason"]) for reject in rejects}
        remedies = "".join(f"\n{remedy}" for cause, remedy in _REMEDIES.items() if cause in causes)
        raise TonError(
            f"{len(rejects)} of {total} rows were rejected. "
            f"Mend them, or raise `dataset.max_rejected` ({max_rejected:g}). The first are:{first}{remedies}"
        )


def _warn(intake: Intake, seen: list[Record], warn: Callable[[str], None]) -> None:
    if intake.rejects:
        warn(f"{len(intake.rejects)} rows were rejected. The table `rejects` says which, and why.")
    if dark := sum(image.dark for image in intake.images.values()):
        warn(f"{dark} images are nearly black, so a model will see little in them. Check how they were saved.")
    for (split, also_in), count in sorted(Counter((each["split"], each["also_in"]) for each in seen).items()):
        warn(
            f"{count} examples of `{split}` are also in `{also_in}`, so they are left out of the verdict. "
            "The table `seen_in_training` lists them."
        )


def _cause(reason: str) -> str:
    """A reject's reason without its file names and numbers, so that like reasons can be counted."""
    general = re.sub(r"(?<=image file) .*|(?<=^image) .*?(?= is | cannot )| ?\[.*\]|\d[\d,x]*\d? ?", "", reason)
    return re.split(r": |\. ", general)[0]
