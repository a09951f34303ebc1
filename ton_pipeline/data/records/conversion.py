"""Records with named columns become rows."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ton_pipeline.answers.accepted import accepted
from ton_pipeline.answers.numbers import match_number
from ton_pipeline.answers.scoring import LISTING
from ton_pipeline.data.files.cells import Noted, Number, as_list, cell_text, is_number
from ton_pipeline.data.files.tables import Entry
from ton_pipeline.data.records.chat import Flat, flatten
from ton_pipeline.data.records.columns import Columns, Roles, names_of
from ton_pipeline.data.records.golds import final_answer, is_prose, read_gold, settle_decimal_mark
from ton_pipeline.data.records.image_cells import read_images
from ton_pipeline.data.records.options import could_be_options, read_options
from ton_pipeline.data.rows import BadRecordError, Context, Row, split_name
from ton_pipeline.data.settings import Records, column_name
from ton_pipeline.errors import TonError

MAX_LABELS = 100
LABELS = "\nChoose one of: "
_names = functools.lru_cache(maxsize=256)(names_of)


class Mapper:
    def __init__(self, options: Records, context: Context, image_root: Path, origin: str) -> None:
        self.options, self.image_root, self.columns = options, image_root, Columns(options, origin)
        self._understood, self._warn = context.columns, functools.cache(context.warn)
        self._roles = functools.cache(lambda present, header: self.columns.roles(present, _names(header)))

    def rows(self, entries: Iterable[Entry], split: str = "train") -> Iterator[Row]:
        """The records as rows. The first sound one must have the needed columns. A later one without is rejected."""
        illustrated: bool | None = None
        for entry in entries:
            names = _names(header := tuple(entry.cells))
            try:
                if entry.problem:
                    raise BadRecordError(entry.problem)
                flats = flatten({names[written]: value for written, value in entry.cells.items()})
            except BadRecordError as error:
                yield Row([], "", "", split=split, where=entry.where, problem=str(error))
                continue
            for number, flat in enumerate(flats, 1):
                roles = self._roles(tuple(flat.cells), header)
                if illustrated is None:
                    illustrated = self._check(roles, flat, names)
                row = Row([], "", "", split=split, where=entry.where + f" question {number}" * (len(flats) > 1))
                row.note(*flat.notes, *["columns"] * any(name != column_name(each) for each, name in names.items()))
                try:
                    self._fill(row, flat.cells, roles)
                    if bool(row.images) != illustrated and not self.options.image_optional:
                        self._refuse(row)
                except BadRecordError as error:
                    row.problem = str(error)
                yield row

    def _check(self, roles: Roles, flat: Flat, names: dict[str, str]) -> bool:
        """Returns whether the record has a column of images."""
        self.columns.check(roles, flat.cells)
        if not roles["image"] and not self.options.image_optional:
            self._warn(
                f"{self.columns.origin} has no `image` column, so its questions are asked as text alone. If that is "
                "meant, `dataset.image_optional: true` ends this warning. If not, set `dataset.columns.image`."
            )
        written = {name: each for each, name in names.items()}
        used = {role: [written.get(name, "the conversation") for name in found] for role, found in roles.items()}
        self._understood.setdefault(self.columns.origin, {role: found for role, found in used.items() if found})
        return bool(roles["image"])

    def _refuse(self, row: Row) -> None:
        if not row.images:
            raise BadRecordError("the row has no image. To ask it as text alone, set `dataset.image_optional: true`")
        raise TonError(
            f"{row.where} has an image, and the first record has no `image` column. Give each record its image, or "
            "set `dataset.image_optional: true` to take both kinds."
        )

    def _fill(self, row: Row, cells: dict[str, Any], roles: Roles) -> None:
        given = {role: [cells.get(name) for name in names] for role, names in roles.items()}
        text = {role: "\n".join(filter(None, map(cell_text, given[role]))) for role in ("question", "thought", "split")}
        row.note(*(cell.note for role in given for cell in given[role] if isinstance(cell, Noted)))
        row.note(*["columns"] * any(len(given[role]) > 1 for role in ("question", "thought", "answer")))
        row.question, row.split = self.options.question or text["question"], split_name(text["split"]) or row.split
        row.thought = text["thought"].strip().removeprefix("<think>").removesuffix("</think>")
        row.images = [image for cell in given["image"] for image in read_images(cell, self.image_root)]
        if any(isinstance(cell, str) for cell in given["image"]) and any(isinstance(i, bytes) for i in row.images):
            row.note("inline_images")
        self._answer(row, given["answer"], roles["answer"])
        offered = self._options(row, given["options"], roles["options"])
        used = {name for role, names in roles.items() for name in names if role != "options" or offered}
        row.columns = {name: _own(value) for name, value in cells.items() if name not in used}
        if self.options.kind == "number" and not row.options and any(map(is_prose, accepted(row.answer))):
            row.note("unusable")
            raise BadRecordError(f"the answer is prose, with no boxed or final number: {row.answer[:60]}")

    def _answer(self, row: Row, cells: list[Any], names: list[str]) -> None:
        options, cell = self.options, cells[0] if len(cells) == 1 else cells
        if options.kind not in ("auto", *LISTING):  # such a kind reads its gold itself
            answer, thought = final_answer(text) if "</a" in (text := cell_text(cell)) else (None, "")
            row.answer, row.thought = text if answer is None else answer, row.thought or thought
            return
        if options.label_names:
            cell = _class_name(cell_text(cell).strip(), options.label_names)
        corners = len(cells) in (2, 4) and not any(word in name for name in names for word in ("answer", "label"))
        if options.kind == "auto" and (corners or names in (["bbox"], ["box"], ["point"]) or options.coordinates):
            row.kind = "point"
        if (row.kind or options.kind) == "point" and len(cells) > 1:
            cell = [Number(cell_text(each).strip().replace(",", ".")) for each in cells]
            row.sized_box = names[-1].split("_")[-1] in ("h", "height")
        row.typed_number = is_number(cell)
        read_gold(row, cell, row.kind or options.kind, plural=len(cells) > 1 or names == ["answers"])
        mark, kind = getattr(options, "decimal", "."), row.kind or options.kind
        numeric = kind in ("auto", "number") or (kind == "text" and mark is None)
        if numeric and not row.typed_number and settle_decimal_mark(row, mark, kind):
            self._warn('Answers such as `2,5` are matched as text. If they are numbers, set `dataset.decimal: ","`.')

    def _options(self, row: Row, cells: list[Any], names: list[str]) -> bool:
        """Whether the cells are options. Where the user asks for numbers and the gold is one, they are not shown."""
        if not cells or self.options.kind not in ("auto", "choice", "text", "number"):
            return False
        listed = len(cells) == 1 and (isinstance(cells[0], dict) or as_list(cells[0]) is not None)
        named = self.options.kind == "choice" or "options" in self.options.columns
        if not (named or listed or (len(cells) > 1 and len(names[0]) > 1) or could_be_options(cells, row.answer)):
            return False
        options = read_options(cells)
        if self.options.kind == "number" and any(match_number(row.answer, option) for option in options):
            return False
        row.options = options or None
        return True


def _class_name(number: str, names: list[str]) -> str:
    if not number.isdecimal() or int(number) >= len(names):
        raise BadRecordError(f"the answer `{number[:60]}` is not a position in `label_names`, counted from 0")
    return names[int(number)]


def offer_labels(rows: list[Row]) -> None:
    """Adds the distinct answers to each question."""
    answers = {answer.strip() for row in rows if not row.problem for answer in accepted(row.answer)}
    labels = [label for _, label in sorted({label.casefold(): label for label in sorted(answers - {""})}.items())]
    if len(labels) > MAX_LABELS:
        raise TonError(
            f"dataset.offer_labels: there are {len(labels)} labels, over the limit of {MAX_LABELS}. Turn it off."
        )
    for row in rows:
        if row.question.strip():
            row.question = row.question.rstrip() + LABELS + "; ".join(labels)


def _own(cell: Any) -> Any:
    if isinstance(cell, str):
        return cell.strip() or None
    return None if isinstance(cell, bytes) or (isinstance(cell, dict) and "bytes" in cell) else cell
