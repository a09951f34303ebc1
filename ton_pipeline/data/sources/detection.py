"""Object detection annotations become counting and pointing questions."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ton_pipeline.answers.accepted import write_gold
from ton_pipeline.answers.points import Point
from ton_pipeline.data.files.folders import files_in
from ton_pipeline.data.images.boxes import clipped
from ton_pipeline.data.records.image_cells import SUFFIXES
from ton_pipeline.data.rows import Context, Row
from ton_pipeline.data.settings import Detection
from ton_pipeline.errors import TonError, suggest
from ton_pipeline.hashing import draw

MAX_BOXES = 50
"""With more objects of a class in one image, they are counted and not pointed at."""


@dataclass
class Annotated:
    image: Path
    where: str
    split: str
    boxes: dict[str, list[Point]] = field(default_factory=dict)
    """For each class, corners in 0 to 1."""
    crowded: set[str] = field(default_factory=set)
    """The classes that have a region of uncounted objects."""
    problem: str | None = None

    def add(self, name: str, corners: Point, size: tuple[float, float]) -> None:
        self.boxes.setdefault(name, []).append(tuple(value / size[n % 2] for n, value in enumerate(corners)))


class Files:
    """The files of a data set. Annotations name an image without its folder, or with that of another machine."""

    def __init__(self, options: Detection, context: Context) -> None:
        path = context.project.path(options.path)
        if not path.exists():
            raise TonError(f"dataset.path: there is no {path}. Paths are relative to the project.")
        if not path.is_dir():
            raise TonError("dataset.path: name the folder that holds both the annotations and the images.")
        self.root, self.all = path, list(files_in(path))
        self.images = [file for file in self.all if file.suffix.lower() in SUFFIXES]
        self._by_stem: dict[str, list[Path]] = {}
        for image in self.images:
            self._by_stem.setdefault(image.stem, []).append(image)

    def name(self, file: Path) -> str:
        return file.relative_to(self.root).as_posix()

    def image(self, written: str, annotation: Path, split: str) -> Path | None:
        """The image file of that name. Of several, the one whose path has most in common with what is known of it."""
        wanted = Path(written.replace("\\", "/"))
        hints = {*wanted.parts, *annotation.relative_to(self.root).parts, *annotation.stem.split("_"), split}

        def likeness(image: Path) -> tuple[int, int]:
            parts = set(image.relative_to(self.root).parts)
            return len(parts & hints), -len(parts)

        return max(self._by_stem.get(wanted.stem, []), key=likeness, default=None)


def questions(annotated: Iterable[Annotated], options: Detection, seed: int) -> Iterator[Row]:
    """Each image is asked about each class that it shows, and to count one that it does not."""
    images = list(annotated)
    known = sorted({name for image in images for name in [*image.boxes, *image.crowded]})
    for name in set(options.classes or ()) - set(known):
        raise TonError(f"dataset.classes: no object has the class `{name}`. {suggest(name, known)}")
    for image in images:
        if image.problem:
            yield Row([], "", "", split=image.split, where=image.where, problem=image.problem)
            continue
        classes = options.classes or known
        absent = [name for name in classes if name not in image.boxes and name not in image.crowded]
        chosen = absent and [absent[int(len(absent) * draw("absent", seed, image.image.name))]]
        for name in [*(name for name in classes if name in image.boxes), *chosen]:
            yield from _about(image, name, options)


def _about(image: Annotated, name: str, options: Detection) -> Iterator[Row]:
    boxes = list(dict.fromkeys(tuple(clipped(box)) for box in image.boxes.get(name, [])))
    boxes.sort(key=lambda box: (box[2] - box[0]) * (box[1] - box[3]))  # the largest is the one that is taught
    flat = any(box[0] >= box[2] or box[1] >= box[3] for box in boxes)
    asked = {}
    if "count" in options.questions and name not in image.crowded:
        asked["count"] = "number", f"How many instances of {name} are in the image?", str(len(boxes))
    if "point" in options.questions and 0 < len(boxes) <= MAX_BOXES and name not in image.crowded:
        gold = write_gold([json.dumps([round(value, 4) for value in box]) for box in boxes])
        asked["point"] = "point", f"Point to {'the' if len(boxes) == 1 else 'any one'} {name}.", gold
    for task, (kind, question, answer) in asked.items():
        yield Row(
            [image.image],
            question,
            answer,
            split=image.split,
            columns={"task": task, "class_name": name, "objects": len(boxes)},
            kind=kind,
            where=f"{image.where} {task} {name}",
            problem=f"a box has no area inside the image: {name}" if flat else None,
        )
