"""The test lists of R1-V (Chen et al., 2025), which the paper evaluates on."""

from collections.abc import Iterator
from pathlib import Path

from ton_pipeline.data.files.json_files import published
from ton_pipeline.data.rows import Context, Row

LISTS = "https://raw.githubusercontent.com/Deep-Agent/R1-V/bbbbe3d/src/eval/prompts"


def listed_rows(context: Context, root: Path, name: str, images: tuple[Path, str]) -> Iterator[Row]:
    context.require((root / name, f"{LISTS}/{name}"), images)
    with published(root / name, lines=True) as entries:
        for number, entry in enumerate(entries, 1):
            image, answer = root / entry["image_path"], str(entry["ground_truth"])
            yield Row([image], entry["question"], answer, split="test", where=f"{name} line {number}")
