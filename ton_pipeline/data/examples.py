"""Reads a stored dataset's examples, and picks those to train on or to evaluate."""

import os
from pathlib import Path

from ton_pipeline.data.schema import EXAMPLES
from ton_pipeline.errors import TonError, suggest
from ton_pipeline.example import Example
from ton_pipeline.project import Project
from ton_pipeline.runtime.store.artifacts import Artifact
from ton_pipeline.runtime.store.tables import Record

PNG_END = b"IEND\xaeB`\x82"


def image_path(project: Project, image_hash: str) -> Path:
    return project.images / image_hash[:2] / f"{image_hash}.png"


def is_whole_png(file: Path) -> bool:
    try:
        with open(file, "rb", buffering=0) as opened:
            opened.seek(-len(PNG_END), os.SEEK_END)
            return opened.read(len(PNG_END)) == PNG_END
    except OSError:
        return False


def read_examples(project: Project, dataset: Artifact) -> list[Example]:
    return [example_of(project, record) for record in EXAMPLES.read(dataset)]


def example_of(project: Project, record: Record) -> Example:
    return Example(
        record["example_id"],
        record["split"],
        tuple(image_path(project, image) for image in record["images"]),
        record["question"],
        record["answer"],
        record["kind"],
        record["thought"],
        {name: value for name, value in record.items() if name not in EXAMPLES.columns},
    )


def subject_of(example: Example) -> tuple[Path, ...] | str:
    """What an example is about: its images, or else its question. Examples that share it are not independent."""
    return example.images or example.question


def training_examples(examples: list[Example]) -> list[Example]:
    chosen = [example for example in examples if example.split == "train"]
    if not chosen:
        raise TonError(
            "The dataset has no `train` rows. Add some, or set `sft: null` and `grpo: null` to evaluate only."
        )
    return chosen


def held_out(examples: list[Example], splits: list[str] | None) -> list[Example]:
    present = {example.split for example in examples}
    for split in splits or []:
        if split not in present:
            raise TonError(f"evaluate.splits: the dataset has no split `{split}`. {suggest(split, present)}")
    chosen = [example for example in examples if example.split in (splits or present - {"train"})]
    if not chosen:
        raise TonError("The dataset has no held-out rows. Add some, or raise `dataset.fractions.test`.")
    return sorted(chosen, key=lambda example: example.images)  # questions on one image share its prefill
