"""Finds the held-out examples that a model would also meet in training, or while its choice is fitted."""

from collections.abc import Iterator, Mapping, Sequence

from ton_pipeline.data.images.copies import copies
from ton_pipeline.data.images.storage import StoredImage
from ton_pipeline.example import Turn
from ton_pipeline.hashing import digest
from ton_pipeline.project import Project
from ton_pipeline.runtime.store.tables import Record

FITTED_ON = ("train", "validation")
"""In order. The choice, the best step and the dial's threshold are all fitted on `validation`."""


def wording_hash(question: str, history: Sequence[Turn] = ()) -> str:
    """A hash of a question and the turns before it, which letter case and spacing do not change."""
    return digest(*("".join(text.casefold().split()) for text in [*(turn.text for turn in history), question]))


def copied_images(project: Project, examples: list[Record], stored: Mapping[str, StoredImage]) -> dict[str, str]:
    """For each held-out image that is a resized or compressed copy of one that is fitted on, that image."""
    copied: dict[str, str] = {}
    for _, fitted, held_out in _comparisons(examples):
        known = _images(fitted)
        new = _images(held_out) - known - copied.keys()
        thumbnails = [{name: stored[name].thumbnail for name in sorted(names)} for names in (new, known)]
        copied.update(copies(project, *thumbnails))
    return copied


def seen_in_training(examples: list[Record], copied: Mapping[str, str]) -> list[Record]:
    """The held-out examples that a split which is fitted on has too: by all their images, or else by their words."""
    seen: dict[str, Record] = {}
    for split, fitted, held_out in _comparisons(examples):
        images, wordings = _images(fitted), {_wording(example) for example in fitted if not example["images"]}
        for example in held_out:
            if how := _matched_by(example, images, wordings, copied):
                seen.setdefault(example["example_id"], example | {"also_in": split, "matched_by": how})
    return list(seen.values())


def _comparisons(examples: list[Record]) -> Iterator[tuple[str, list[Record], list[Record]]]:
    """Each split that is fitted on, with its examples and those that must differ from them."""
    held_out = examples
    for split in FITTED_ON:
        fitted = [example for example in held_out if example["split"] == split]
        held_out = [example for example in held_out if example["split"] != split]
        yield split, fitted, held_out


def _matched_by(example: Record, images: set[str], wordings: set[str], copied: Mapping[str, str]) -> str | None:
    if not example["images"]:
        return "text" if _wording(example) in wordings else None
    if images.issuperset(example["images"]):
        return "image"
    return "copy" if all(image in images or copied.get(image) in images for image in example["images"]) else None


def _images(examples: list[Record]) -> set[str]:
    return {image for example in examples for image in example["images"]}


def _wording(example: Record) -> str:
    """Another system prompt does not make a question new."""
    return wording_hash(example["question"], [turn for turn in example["history"] if turn.role != "system"])
