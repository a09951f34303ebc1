"""Reads a stored dataset's examples, and picks those to train on or to evaluate."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ton_pipeline.answers.scoring import LISTING
from ton_pipeline.data.dates import with_iso_spelling
from ton_pipeline.data.schema import EXAMPLES, TURNS
from ton_pipeline.errors import TonError, suggest
from ton_pipeline.example import Example, Turn
from ton_pipeline.project import Project
from ton_pipeline.runtime.store.artifacts import Artifact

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


def read_examples(project: Project, dataset: Artifact, rows: Sequence[int] | None = None) -> list[Example]:
    """All the examples, or those at these positions."""
    histories = defaultdict[str, list[Turn]](list)
    for turn in TURNS.read(dataset) if TURNS.file_name in dataset.manifest["files"] else ():
        histories[turn["example_id"]].append(Turn(turn["role"], turn["text"], turn["images"]))
    table, order = EXAMPLES.open(dataset).read(), dataset.metrics.get("date_order")
    return [
        Example(
            record["example_id"],
            record["split"],
            tuple(image_path(project, image) for image in record["images"]),
            record["question"],
            with_iso_spelling(record["answer"], order) if record["kind"] in LISTING else record["answer"],
            record["kind"],
            record["thought"],
            {name: value for name, value in record.items() if name not in EXAMPLES.columns},
            tuple(histories.get(record["example_id"], ())),
        )
        for record in (table if rows is None else table.take(list(rows))).to_pylist()
    ]


def subject_of(example: Example) -> tuple[Path, ...] | str:
    """What an example is about: the images or the words that it opens with. Those that share it are not independent."""
    if opening := next((turn for turn in example.history if turn.role == "user"), None):
        return example.images[: opening.images] or opening.text
    return example.images or example.question


def with_golds(examples: list[Example]) -> list[Example]:
    return [example for example in examples if example.answer]


def training_examples(examples: list[Example]) -> list[Example]:
    """The rows of `train` that have a gold. Nothing can be taught or rewarded on the others."""
    train = [example for example in examples if example.split == "train"]
    if not train:
        raise TonError(
            "The dataset has no `train` rows. Add some, or set `sft: null` and `grpo: null` to evaluate only."
        )
    if not (chosen := with_golds(train)):
        raise TonError(
            "No row of `train` has a gold, and SFT and GRPO need golds. Add some, or start from a model that already "
            "thinks, as the recipe `thinking-model` does."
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
