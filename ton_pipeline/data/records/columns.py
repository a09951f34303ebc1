"""Finds which columns of a table hold the image, the question, the answer and so on."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from string import ascii_lowercase
from typing import Any

from ton_pipeline.data.limits import MAX_COLUMN_NAME, MAX_COLUMNS
from ton_pipeline.data.records.image_cells import holds_image
from ton_pipeline.data.settings import Records, Role, column_name
from ton_pipeline.errors import TonError, suggest

NAMES: dict[Role, tuple[str, ...]] = {
    "image": ("image", "images", "image_path", "image_file", "file_name", "filename", "file_names"),
    "question": ("question", "problem", "prompt", "query", "questions", "question_stem"),
    "answer": (
        *("answer", "ground_truth", "final_answer", "expected_answer", "solution", "label", "answers"),
        *("correct_answer", "answer_index", "answer_idx", "correct_choice_idx", "answerkey", "bbox", "box", "point"),
        *("target", "gold", "gold_answer"),
    ),
    "options": ("options", "choices"),
    "thought": ("thought", "thinking"),
    "split": ("split",),
}
"""The columns that play each role by default. The first that exists wins."""
_ANY_ROLE = {name for names in NAMES.values() for name in names}
_OTHER_NAMES = {"instruction", "input", "output", "response", "completion", "messages", "conversations"}
_BOXES = (
    *(("xmin", "ymin", "xmax", "ymax"), ("x_min", "y_min", "x_max", "y_max"), ("x1", "y1", "x2", "y2")),
    *(("left", "top", "right", "bottom"), ("x", "y", "w", "h"), ("x", "y", "width", "height"), ("x", "y")),
)
_NUMBERS = [str(number) for number in range(27)]
_INSTEAD = {
    "question": ", or give every row the same one with `dataset.question`",
    "answer": ", or set `dataset.golds: optional` for prompts without answers",
}
Roles = dict[Role, list[str]]


def names_of(header: Sequence[str]) -> dict[str, str]:
    """The name that each column goes by. `Question #` and `Answer %` must not displace `Question` and `Answer`."""
    plain = {written: column_name(written) for written in header}
    counts = Counter(plain.values())
    names: dict[str, str] = {}
    for written in sorted(
        header, key=lambda each: bool(re.search(r"[#%]", each)) * 2 + bool(re.search(r"[^\w\s]", each))
    ):
        name = plain[written]
        if counts[name] > 1 or ("#" in written and name in _ANY_ROLE):
            name = column_name(written.replace("#", " number ").replace("%", " percent "))
        while name in names.values():
            name += "_2"
        names[written] = name
    return {written: names[written] for written in header}


@dataclass(frozen=True)
class Columns:
    options: Records
    origin: str

    @property
    def _mapped(self) -> dict[Role, list[str]]:
        return {role: [names] if isinstance(names, str) else names for role, names in self.options.columns.items()}

    def header_score(self, cells: list[Any]) -> int:
        """How many of the wanted columns a row names."""
        present = {column_name(cell) for cell in cells[:MAX_COLUMNS] if len(str(cell)) <= MAX_COLUMN_NAME}
        wanted = (self._mapped.get(role, names) for role, names in NAMES.items())
        return sum(not present.isdisjoint(map(column_name, names)) for names in wanted) + len(present & _OTHER_NAMES)

    def named(self, names: dict[str, str]) -> Roles:
        """The columns that the user names for each role. `names` is `names_of` the header."""
        typed = {written.strip().casefold(): name for written, name in names.items()}
        return {
            role: [typed.get(each.strip().casefold()) or column_name(each) for each in given]
            for role, given in self._mapped.items()
        }

    def roles(self, present: Sequence[str], names: dict[str, str]) -> Roles:
        """The columns of each role. `names` is `names_of` the header, and `present` the flattened record's columns."""
        mapped = self.named(names)
        free = set(present) - {name for given in mapped.values() for name in given}
        found: Roles = {role: [name for name in known if name in free][:1] for role, known in NAMES.items()}
        found["image"] = found["image"] or _series(free, ["image_", "image"], _NUMBERS)
        found["options"] = found["options"] or (
            _series(free, ["", "option_", "choice_", "option", "choice"], ascii_lowercase, fewest=2)
            or _series(free, ["option_", "choice_", "option", "choice"], _NUMBERS, fewest=2)
        )
        found["answer"] = found["answer"] or _series(free, ["answer_", "answer"], _NUMBERS)
        if not found["answer"] and found["options"]:  # elsewhere `correct` may say whether a reply was right
            found["answer"] = sorted(free & {"correct", "correct_option"})[:1]
        # Beside a box, `label` names the object.
        if not found["answer"] or (found["answer"] == ["label"] and self.options.kind == "point"):
            boxes = [list(box) for box in (("bbox",), ("box",), *_BOXES) if free.issuperset(box)]
            found["answer"] = boxes[0] if boxes else found["answer"]
        return found | mapped

    def check(self, roles: Roles, cells: dict[str, Any], *, needs_answer: bool) -> None:
        """Refuses a table that lacks a needed column. It may lack images, unless an unused column names some."""
        present = list(cells)
        needs_image = self.options.question or any(map(holds_image, cells.values()))
        for role in self._mapped:
            for name in sorted(set(roles[role]) - set(present)):
                raise TonError(
                    f"dataset.columns.{role}: {self.origin} has no column `{name}`. {suggest(name, present)}"
                )
        if len(roles["split"]) > 1:
            raise TonError("dataset.columns.split: name one column.")
        if not self.header_score(present) and not any(roles.values()):
            raise TonError(
                f"{self.origin} has no header with a column that is known. It starts with: {', '.join(present[:12])}. "
                "If that is the first record, add a header such as `question,A,B,C,D,answer`. If it is the header, "
                "name its columns, as in `dataset.columns: {question: YOUR_COLUMN, answer: YOUR_COLUMN}`."
            )
        needed = {"image": needs_image, "question": not self.options.question, "answer": needs_answer}
        for role in NAMES:
            if needed.get(role) and not roles[role]:
                raise TonError(
                    f"{self.origin} has no `{role}` column among {', '.join(present[:30])}. "
                    f"Name it, as in `dataset.columns: {{{role}: YOUR_COLUMN}}`{_INSTEAD.get(role, '')}."
                )


def _series(free: set[str], prefixes: list[str], marks: Sequence[str], fewest: int = 1) -> list[str]:
    """Columns such as `A`, `B`, `C`, or `image_1`, `image_2`. Numbers may start at 0 or at 1."""
    for prefix in prefixes:
        names = [prefix + mark for mark in marks if mark != "0" or f"{prefix}0" in free]
        if len(run := list(takewhile(free.__contains__, names))) >= fewest:
            return run
    return []
