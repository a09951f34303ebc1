"""The question and the images in each row of a table, read by the rules of a training table."""

import functools
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ton_pipeline.data.checks import trim_question
from ton_pipeline.data.files.cells import cell_text
from ton_pipeline.data.records.columns import Columns, Roles, column_name, names_of
from ton_pipeline.data.records.image_cells import holds_image, read_images
from ton_pipeline.data.records.layouts import flatten
from ton_pipeline.data.records.options import letter_options, read_options
from ton_pipeline.data.rows import BadRecordError, ImageSource, Row
from ton_pipeline.data.settings import Records, Role
from ton_pipeline.errors import TonError, suggest
from ton_pipeline.example import Turn
from ton_pipeline.hashing import digest
from ton_pipeline.serving.settings import ExportSettings


@dataclass(frozen=True)
class Question:
    images: Sequence[ImageSource]
    text: str
    history: tuple[Turn, ...] = ()

    @functools.cached_property
    def images_key(self) -> str:
        return digest([_identity(image) for image in self.images])

    def key(self) -> str:
        return digest(self.images_key, self.text, *self.history)


def _identity(image: ImageSource) -> str:
    """Identifies an image. A file goes by its path, size and time, which spares reading it twice."""
    if isinstance(image, bytes):
        return hashlib.sha256(image).hexdigest()
    if isinstance(image, Image.Image):
        return f"object {id(image)}"
    try:
        return f"{image.absolute()} {image.stat().st_size} {image.stat().st_mtime_ns}"
    except OSError:
        return str(image)


@dataclass
class QuestionReader:
    settings: ExportSettings
    image_root: Path
    origin: str
    question: str | None = None
    """One question for every row."""
    named: dict[Role, str | list[str]] = field(default_factory=dict)
    """The user's own column for a role."""

    def __post_init__(self) -> None:
        self.columns = Columns(Records(columns=self.named), self.origin)
        self._roles = functools.cache(lambda present, header: self.columns.roles(present, names_of(header)))
        self._names = functools.cache(names_of)

    def read(self, records: Iterable[dict[Any, Any] | str]) -> list[Question | str]:
        """The question of each record. A text in place of a record or a question says why there is none."""
        self._found: set[Role] = set()
        self._present: dict[str, None] = {}
        self._names_images = False
        questions = [record if isinstance(record, str) else self._read(record) for record in records]
        if self._present:
            if self.settings.needs_image or self._names_images or "image" in self.named:
                self._require("image", "Call it `image`, or name it with `--image-column`.")
            if "question" in self.named or not (self.question or self.settings.question):
                self._require("question", "Call it `question`, name it with `--question-column`, or give `--question`.")
        return questions

    def _require(self, role: Role, remedy: str) -> None:
        if role in self._found:
            return
        if name := self.named.get(role):
            raise TonError(f"{self.origin} has no column `{name}`. {suggest(str(name), self._present)}")
        raise TonError(f"{self.origin} has no {role} column among {', '.join(list(self._present)[:30])}. {remedy}")

    def _read(self, record: dict[Any, Any]) -> Question | str:
        names = self._names(header := tuple(map(str, record)))
        try:
            written = {names[str(name)]: _plain(cell) for name, cell in record.items()}
            mapped = self.columns.named(names)
            unused = set(map(column_name, self.settings.unused)).difference(*mapped.values())
            shown = {name: cell for name, cell in written.items() if name not in unused}
            flats = flatten(shown, verbatim=self.settings.verbatim, mapped=mapped)
            flats = flats[-1:] if flats[-1].from_conversation else flats  # its earlier questions are its history
            roles: Roles = self._roles(tuple(cells := flats[0].cells), header)
            self._names_images |= not self._present and any(map(holds_image, cells.values()))
            self._present |= dict.fromkeys(cells)
            self._found |= {role for role, found in roles.items() if found and found[0] in cells}
            if len(flats) > 1:
                raise BadRecordError(f"the row holds {len(flats)} questions. Give each a row of its own")
            given = {role: [cells.get(name) for name in found] for role, found in roles.items()}
            return self._question(given, flats[0].history)
        except BadRecordError as error:
            return str(error)

    def _question(self, given: dict[Role, list[Any]], history: tuple[Turn, ...]) -> Question:
        text = self.question or "\n".join(filter(None, map(cell_text, given["question"]))) or self.settings.question
        row = Row([image for cell in given["image"] for image in self._images(cell)], text, "", history=history)
        row.verbatim = self.settings.verbatim
        if given["options"] and "choice" in self.settings.prompt_of:
            row.options = read_options(given["options"]) or None
        if self.settings.needs_image and not row.images:
            raise BadRecordError("the row has no image")
        trim_question(row)
        if row.options:
            letter_options(row)
        return Question(row.images, row.question, history)

    def _images(self, cell: Any) -> list[ImageSource]:
        if isinstance(cell, list):
            return [image for item in cell for image in self._images(item)]
        return [cell] if isinstance(cell, Image.Image) else read_images(cell, self.image_root)


def _plain(cell: Any) -> Any:
    """The cell with arrays as lists, since pandas holds a list as an array."""
    if isinstance(cell, np.ndarray | tuple | list):
        return [_plain(item) for item in cell]
    return str(cell) if isinstance(cell, PathLike) else cell
