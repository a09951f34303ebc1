"""Converts examples into the datasets that stock TRL's trainers take."""

from collections.abc import Callable
from typing import Any

from datasets import Dataset
from PIL import Image as Pillow

from ton_pipeline.packed.sequences import Prompt


def lazy_dataset(order: list[int], columns: Callable[[int], dict[str, Any]]) -> Dataset:
    def load(batch: dict[str, list[int]]) -> dict[str, list[Any]]:
        rows = [columns(row) for row in batch["row"]]
        return {name: [row[name] for row in rows] for name in rows[0]}

    return Dataset.from_dict({"row": order}).with_transform(load)


def opened_images(prompt: Prompt) -> list[Pillow.Image]:
    return [Pillow.open(image).convert("RGB") for image in prompt.images]
