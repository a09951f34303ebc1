"""YOLO: a text file for each image, with a class number and a box or an outline on each line."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from ton_pipeline.data.files.folders import split_of_folders
from ton_pipeline.data.images.boxes import corners
from ton_pipeline.data.rows import Context, Row
from ton_pipeline.data.settings import Detection
from ton_pipeline.data.sources.detection import Annotated, Files, questions
from ton_pipeline.errors import TonError


def read(options: Detection, context: Context) -> Iterator[Row]:
    files = Files(options, context)
    settings = _settings(files)
    listed = settings["names"]
    names = {int(n): str(name) for n, name in (listed.items() if isinstance(listed, dict) else enumerate(listed))}
    labels = {image: _label_file(files, image) for image in files.images}
    if not any(labels.values()):
        raise TonError(f"dataset.path: no image in {files.root} has a text file of labels, beside it or under labels/.")
    # In a folder that has labels, an image without any shows no object. Other folders are not annotated.
    folders = {image.parent for image, file in labels.items() if file}
    found = (
        _read(files, image, file, names, poses="kpt_shape" in settings)
        for image, file in labels.items()
        if image.parent in folders
    )
    return questions(found, options, context.seed)


def _settings(files: Files) -> dict[str, Any]:
    for file in files.all:
        if file.suffix.lower() in (".yaml", ".yml"):
            try:
                content = yaml.safe_load(file.read_bytes())
            except yaml.YAMLError as error:
                raise TonError(f"{file} is not valid YAML: {error}") from error
            if isinstance(content, dict) and isinstance(content.get("names"), dict | list):
                return content
    for file in files.all:
        if file.name == "classes.txt" or file.suffix == ".names":
            return {"names": [line.strip() for line in file.read_text("utf-8-sig").strip().splitlines()]}
    raise TonError(f"dataset.path: {files.root} names no classes. Add a data.yaml with `names`, or a classes.txt.")


def _label_file(files: Files, image: Path) -> Path | None:
    beside = image.with_suffix(".txt")
    apart = files.root.joinpath(*("labels" if part == "images" else part for part in Path(files.name(beside)).parts))
    return next((file for file in (apart, beside) if file.is_file()), None)


def _read(files: Files, image: Path, file: Path | None, names: dict[int, str], *, poses: bool) -> Annotated:
    found = Annotated(image, files.name(file or image), split_of_folders(image, files.root) or "train")
    for number, line in enumerate(file.read_text("utf-8-sig", "replace").splitlines() if file else [], 1):
        try:
            if values := [float(word) for word in line.split()]:
                name, xs, ys = names[int(values[0])], values[1::2], values[2::2]
                if len(values) < 5 or (not poses and max(values[1:]) > 2):
                    raise ValueError
                outline = len(values) > 6 and not poses
                box = (min(xs), min(ys), max(xs), max(ys)) if outline else corners(tuple(values[1:5]), "cxcywh")
                found.add(name, box, (1, 1))
        except (KeyError, ValueError, OverflowError):
            found.problem = f"a line is not a known class and a box in 0 to 1: line {number}"
    return found
