"""Records with named columns become rows: which column is what, and what its cells mean."""

import functools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ton_pipeline.answers.completion import read_completion
from ton_pipeline.dataset.dialects import BadRecordError, flatten
from ton_pipeline.dataset.own_columns import column_name
from ton_pipeline.dataset.rows import ImageSource, Row, split_name
from ton_pipeline.dataset.table_files import Entry
from ton_pipeline.errors import TonError, suggest
from ton_pipeline.experiment.dataset_keys import Records, Role

NAMES: dict[Role, tuple[str, ...]] = {
    "image": ("image", "images", "image_path", "image_file", "file_name", "filename"),
    "question": ("question", "problem", "prompt"),
    "answer": ("answer", "ground_truth", "solution", "label"),
    "thought": ("thought", "thinking"),
    "split": ("split",),
}
"""The columns that play each role by default. The first that exists wins."""
MAX_LABELS = 100
_name = functools.lru_cache(maxsize=4096)(column_name)


class Mapper:
    def __init__(self, options: Records, image_root: Path, origin: str) -> None:
        self.options, self.image_root, self.origin = options, image_root, origin
        self.mapped = {
            role: [_name(name) for name in ([names] if isinstance(names, str) else names)]
            for role, names in options.columns.items()
        }
        self._roles = functools.cache(self._find_roles)

    def header_score(self, cells: list[Any]) -> int:
        present = {column_name(cell) for cell in cells}
        return sum(not present.isdisjoint(self.mapped.get(role, names)) for role, names in NAMES.items())

    def rows(self, entries: Iterable[Entry], split: str = "train") -> Iterator[Row]:
        """The first sound record must have the needed columns. A later one that lacks them is rejected."""
        checked = False
        for entry in entries:
            try:
                if entry.problem:
                    raise BadRecordError(entry.problem)
                cells = flatten({_name(name): value for name, value in entry.cells.items()})
                if not checked:
                    checked = self._check_columns(cells)
                yield self._row(cells, entry.where, split)
            except BadRecordError as error:
                yield Row([], "", "", split=split, where=entry.where, problem=str(error))

    def _find_roles(self, present: tuple[str, ...]) -> dict[Role, list[str]]:
        taken = {name for names in self.mapped.values() for name in names}
        found = {role: [n for n in names if n in present and n not in taken][:1] for role, names in NAMES.items()}
        return found | self.mapped

    def _check_columns(self, cells: dict[str, Any]) -> bool:
        roles = self._roles(tuple(cells))
        for role, names in self.mapped.items():
            for name in sorted(set(names) - cells.keys()):
                raise TonError(f"dataset.columns.{role}: {self.origin} has no column `{name}`. {suggest(name, cells)}")
        for role in ("image", "answer", "question"):
            if not roles[role] and not (role == "question" and self.options.question):
                other = ", or give every row the same one with `dataset.question`" if role == "question" else ""
                raise TonError(
                    f"{self.origin} has no `{role}` column among {', '.join(list(cells)[:30])}. "
                    f"Name it, as in `dataset.columns: {{{role}: YOUR_COLUMN}}`{other}."
                )
        return True

    def _row(self, cells: dict[str, Any], where: str, split: str) -> Row:
        roles = self._roles(tuple(cells))
        text = {
            role: cell_text(cells.get(names[0])) if names else "" for role, names in roles.items() if role != "image"
        }
        answer, thought = text["answer"], text["thought"]
        if "<" in answer and (tagged := read_completion(answer, actions=True)).answer is not None:
            answer, thought = tagged.answer or "", thought or tagged.thought or ""
        used = {name for names in roles.values() for name in names}
        return Row(
            [image for name in roles["image"] for image in self._images(cells.get(name))],
            self.options.question or text["question"],
            answer,
            thought.strip().removeprefix("<think>").removesuffix("</think>"),
            split_name(text["split"]) or split,
            {name: _own(value) for name, value in cells.items() if name not in used},
            where=where,
        )

    def _images(self, cell: Any) -> list[ImageSource]:
        if isinstance(cell, list):
            return [image for item in cell for image in self._images(item)]
        if isinstance(cell, dict):
            return self._images(cell.get("bytes") or cell.get("path"))
        if isinstance(cell, bytes):
            return [cell]
        written = cell_text(cell).strip()
        if re.match(r"""\[\s*["']""", written) and written.endswith("]"):  # a list, as a CSV file holds one
            return self._images([name for _, name in re.findall(r"""(["'])(.+?)\1""", written)])
        if re.match(r"(https?|s3|gs)://", written):
            raise BadRecordError(f"the image is an address, {written[:80]}. Download it, and give its path")
        if "\0" in written:
            raise BadRecordError("the image's path holds a NUL character")
        return [self.image_root / written.strip('"').replace("\\", "/")] if written else []


def offer_labels(rows: list[Row]) -> None:
    """Adds the distinct answers to each question."""
    spellings = sorted({row.answer.strip() for row in rows} - {""}, reverse=True)
    labels = [label for _, label in sorted({label.casefold(): label for label in reversed(spellings)}.items())]
    if len(labels) > MAX_LABELS:
        raise TonError(
            f"dataset.offer_labels: there are {len(labels)} labels, over the limit of {MAX_LABELS}. Turn it off."
        )
    for row in rows:
        if row.question.strip():
            row.question = f"{row.question.rstrip()}\nChoose one of: {'; '.join(labels)}"


def cell_text(cell: Any) -> str:
    if isinstance(cell, list):  # JSON's numbers were read as text, which a point must not keep in quotes
        return cell_text(cell[0]) if len(cell) == 1 else f"[{', '.join(map(cell_text, cell))}]"
    if isinstance(cell, dict):
        fields = {
            key: cell_text(value) if isinstance(value, list) else value
            for key, value in cell.items()
            if value is not None
        }
        return json.dumps(fields, ensure_ascii=False, default=str)
    if isinstance(cell, bool):
        return json.dumps(cell)
    return "" if cell is None or cell != cell else str(cell)


def _own(cell: Any) -> Any:
    if isinstance(cell, str):
        return cell.strip() or None
    return None if isinstance(cell, bytes) or (isinstance(cell, dict) and "bytes" in cell) else cell
