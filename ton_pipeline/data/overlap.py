"""Finds the held-out examples that a model would also meet in training."""

from collections.abc import Mapping, Sequence

from ton_pipeline.data.images.copies import copies
from ton_pipeline.data.images.storage import StoredImage
from ton_pipeline.example import Turn
from ton_pipeline.hashing import digest
from ton_pipeline.project import Project
from ton_pipeline.runtime.store.tables import Record


def wording_hash(question: str, history: Sequence[Turn] = ()) -> str:
    """A hash of a question and the turns before it, which letter case and spacing do not change."""
    return digest(*("".join(text.casefold().split()) for text in [*(turn.text for turn in history), question]))


def copied_images(project: Project, examples: list[Record], stored: Mapping[str, StoredImage]) -> dict[str, str]:
    """For each held-out image that is a resized or compressed copy, the training image that it copies."""
    train = {image for example in examples if example["split"] == "train" for image in example["images"]}
    held_out = {image for example in examples for image in example["images"]} - train
    thumbnails = [{name: stored[name].thumbnail for name in sorted(names)} for names in (held_out, train)]
    return dict(copies(project, *thumbnails))


def seen_in_training(examples: list[Record], copied: set[str]) -> list[Record]:
    """The held-out examples all of whose images are in `train`, or which have none and whose words are."""
    train = [example for example in examples if example["split"] == "train"]
    images = {image for example in train for image in example["images"]}
    wordings = {_wording(example) for example in train if not example["images"]}
    images_and_copies = images | copied

    def matched_by(example: Record) -> str | None:
        if not example["images"]:
            return "text" if _wording(example) in wordings else None
        if images.issuperset(example["images"]):
            return "image"
        return "copy" if images_and_copies.issuperset(example["images"]) else None

    held_out = (example for example in examples if example["split"] != "train")
    return [example | {"matched_by": how} for example in held_out if (how := matched_by(example))]


def _wording(example: Record) -> str:
    """Another system prompt does not make a question new."""
    return wording_hash(example["question"], [turn for turn in example["history"] if turn.role != "system"])
