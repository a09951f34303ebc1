"""CLEVR and CoGenT in their official layout, and the output of CLEVR's generator (Johnson et al., 2017)."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ton_pipeline.data.rows import Context, Row
from ton_pipeline.data.settings import Clevr
from ton_pipeline.data.sources.published import published
from ton_pipeline.errors import TonError
from ton_pipeline.hashing import draw

ADDRESS = "and unpack https://dl.fbaipublicfiles.com/clevr/{name}.zip"
HOW_MANY = "How many items are there in the image?"
ATTRIBUTES = {
    "color": ("gray", "red", "blue", "green", "brown", "purple", "cyan", "yellow"),
    "shape": ("cube", "sphere", "cylinder"),
    "size": ("small", "large"),
    "material": ("rubber", "metal"),
}
# The official test splits have no answers, so validation takes their place.
SPLITS = {"val": "test", "valA": "test", "valB": "cogent_b"}


def read(options: Clevr, context: Context) -> Iterator[Row]:
    name = "CLEVR_CoGenT_v1.0" if "cogent" in options.path.lower() else "CLEVR_v1.0"
    root = context.project.path(options.path)
    context.require((root / "images", ADDRESS.format(name=name)))
    if {"items", *ATTRIBUTES} & set(options.questions):
        for file in _files(root, "scenes"):
            with published(file) as content:
                for scene in content["scenes"]:
                    yield from _scene_rows(root, scene, options, context.seed)
    if {"counting", "all"} & set(options.questions):
        for file in _files(root, "questions"):
            with published(file) as content:
                for index, entry in enumerate(content["questions"]):
                    if "answer" in entry and ("all" in options.questions or is_counting(entry)):
                        split = SPLITS.get(entry["split"], "train")
                        yield question_row(entry, _image(root, entry), split, f"{file.name} question {index}")


def is_counting(entry: dict[str, Any]) -> bool:
    if program := entry.get("program"):
        return bool(program[-1].get("function", program[-1].get("type")) == "count")
    return not isinstance(entry["answer"], bool) and str(entry["answer"]).isdigit()


def question_row(entry: dict[str, Any], image: Path, split: str, where: str) -> Row:
    """Official answers are text. The generator writes numbers and booleans."""
    answer = entry["answer"]
    text = ("yes" if answer else "no") if isinstance(answer, bool) else str(answer)
    kind = None if is_counting(entry) else "text"
    return Row([image], entry["question"], text, split=split, kind=kind, columns={"asks": "file"}, where=where)


def _files(root: Path, what: str) -> list[Path]:
    files = sorted([*root.glob(f"{what}/CLEVR*_{what}.json"), *root.glob(f"CLEVR*_{what}.json")])
    if not files:
        raise TonError(
            f"dataset.questions: {root} has no {what}/CLEVR_*_{what}.json. Add it, or ask for other questions."
        )
    return files


def _image(root: Path, entry: dict[str, Any]) -> Path:
    folder = root / "images" / entry["split"]
    return (folder if folder.is_dir() else root / "images") / str(entry["image_filename"])


def _scene_rows(root: Path, scene: dict[str, Any], options: Clevr, seed: int) -> Iterator[Row]:
    objects, name = scene["objects"], scene["image_filename"]
    asked = [("items", HOW_MANY, len(objects))] if "items" in options.questions else []
    for attribute, values in ATTRIBUTES.items():
        if attribute in options.questions:
            for value in sorted(values, key=lambda value: draw(seed, name, value))[: options.per_attribute]:
                things = f"{value}s" if attribute == "shape" else f"{value} items"
                count = sum(item[attribute] == value for item in objects)
                asked.append((attribute, f"How many {things} are there in the image?", count))
    image, split = _image(root, scene), SPLITS.get(scene["split"], "train")
    for asks, question, count in asked:
        yield Row(
            [image], question, str(count), split=split, columns={"asks": asks, "objects": len(objects)}, where=name
        )
