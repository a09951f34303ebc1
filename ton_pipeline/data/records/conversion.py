"""Records with named columns become rows."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ton_pipeline.answers.accepted import accepted
from ton_pipeline.answers.numbers import match_number
from ton_pipeline.data.files.cells import as_list, cell_text
from ton_pipeline.data.files.tables import Entry
from ton_pipeline.data.limits import check_columns, check_size
from ton_pipeline.data.records.columns import NAMES, Columns, Roles, names_of
from ton_pipeline.data.records.conversations import Cells
from ton_pipeline.data.records.flat import Flat
from ton_pipeline.data.records.golds import is_words
from ton_pipeline.data.records.image_cells import read_images
from ton_pipeline.data.records.layouts import flatten
from ton_pipeline.data.records.options import could_be_options, read_labels, read_options
from ton_pipeline.data.records.targets import fill_target
from ton_pipeline.data.records.unused import refuse_unused
from ton_pipeline.data.rows import BadRecordError, Context, Row, split_name
from ton_pipeline.data.settings import Records, Role, column_name
from ton_pipeline.errors import TonError

MAX_LABELS = 100
LABELS = "\nChoose one of: "
_names = functools.lru_cache(maxsize=256)(names_of)


class Mapper:
    """Reads the records of one file, or of one data set on the Hub."""

    def __init__(self, options: Records, context: Context, image_root: Path, origin: str) -> None:
        self.options, self.image_root, self.columns = options, image_root, Columns(options, origin)
        self._understood, self._optional_golds = context.columns, context.optional_golds
        self._roles = functools.lru_cache(256)(lambda present, header: self.columns.roles(present, _names(header)))
        self._named = functools.lru_cache(256)(lambda header: self.columns.named(_names(header)))
        self._unused = {column_name(name) for name in options.unused or ()}
        self._every_column: set[str] = set()

    def rows(self, entries: Iterable[Entry], split: str = "train") -> Iterator[Row]:
        """The records as rows. The first sound one must have the needed columns. A later one without is rejected."""
        illustrated: bool | None = None
        for entry in entries:
            try:
                flats, aside = self._flatten(entry)
            except BadRecordError as error:
                yield Row([], "", "", split=split, where=entry.where, problem=str(error))
                continue
            for number, flat in enumerate(flats, 1):
                roles = self._roles(tuple(flat.cells), header := tuple(entry.cells))
                if illustrated is None:
                    illustrated = self._check(roles, flat, _names(header))
                where = entry.where + f" question {number}" * (len(flats) > 1)
                row = Row([], "", "", split=split, where=where, history=flat.history)
                try:
                    self._fill(row, flat, roles)
                    self._check_images(row, flat, illustrated=illustrated)
                except BadRecordError as error:
                    row.problem = str(error)
                row.columns |= {name: _own(cell) for name, cell in aside.items()}
                yield row

    def _flatten(self, entry: Entry) -> tuple[list[Flat], Cells]:
        """The entry's flat records, and the cells that the user has set aside."""
        if entry.problem:
            raise BadRecordError(entry.problem)
        check_size(entry.where, entry.cells)
        self._every_column.update(entry.cells)
        check_columns(self.columns.origin, len(self._every_column))
        names = _names(header := tuple(entry.cells))
        cells = {names[written]: cell for written, cell in entry.cells.items()} | self._fields(entry.cells)
        aside = {name: cells.pop(name) for name in self._unused.intersection(cells)}
        return flatten(cells, verbatim=self._optional_golds, mapped=self._named(header)), aside

    def _fields(self, cells: Cells) -> Cells:
        """The fields of objects that the user names with dots, as in `request.text`."""
        fields = {}
        for given in self.options.columns.values():
            for path in [given] if isinstance(given, str) else given:
                cell: Any = cells
                for step in path.split("."):
                    cell = cell.get(step) if isinstance(cell, dict) else None
                if "." in path and cell is not None:
                    fields[column_name(path)] = cell
        return fields

    def _check(self, roles: Roles, flat: Flat, names: dict[str, str]) -> bool:
        """Returns whether the record has a column of images."""
        has_reply = flat.from_conversation or flat.reply
        self.columns.check(roles, flat.cells, needs_answer=not (self._optional_golds or has_reply))
        written = {name: each for each, name in names.items()}
        reply = ["the reply"] if flat.reply and not self._optional_golds else []
        golds = [name for name in roles["answer"] if flat.cells.get(name) is not None]
        sources = roles | {"question": _question_columns(flat, roles), "answer": golds or reply}
        used = {role: [written.get(name, name) for name in found] for role, found in sources.items() if found}
        self._understood.setdefault(self.columns.origin, {**used})
        return bool(roles["image"])

    def _check_images(self, row: Row, flat: Flat, *, illustrated: bool) -> None:
        """Rows with and without images mix only where the user says so, or in a log of conversations."""
        may_mix = self.options.image_optional or (flat.from_conversation and (self._optional_golds or not flat.is_last))
        if may_mix or bool(row.images) == illustrated:
            return
        if not row.images:
            raise BadRecordError("the row has no image. To ask it as text alone, set `dataset.image_optional: true`")
        raise TonError(
            f"{row.where} has an image, and the first record has no `image` column. Give each record its image, or "
            "set `dataset.image_optional: true` to take both kinds."
        )

    def _fill(self, row: Row, flat: Flat, roles: Roles) -> None:
        given = {role: [flat.cells.get(name) for name in names] for role, names in roles.items()}
        text = {role: _lines(given[role]) for role in ("question", "thought", "split")}
        row.note(*sorted(flat.notes))
        row.verbatim, row.is_last = self._optional_golds, flat.is_last
        row.question, row.split = self.options.question or text["question"], split_name(text["split"]) or row.split
        row.thought = text["thought"].strip().removeprefix("<think>").removesuffix("</think>")
        row.images = [image for cell in given["image"] for image in read_images(cell, self.image_root)]
        _refuse_objects(row, roles["question"], given["question"])
        read = fill_target(row, flat, roles, self.options, replies_are_golds=not self._optional_golds)
        offered = self._options(row, given["options"], roles["options"])
        used = {name for role, names in roles.items() for name in names if role != "options" or offered}
        row.columns = {name: _own(cell) for name, cell in flat.cells.items() if name not in used}
        if self.options.kind == "number" and not row.options and any(map(is_words, accepted(row.answer))):
            raise BadRecordError(f"the answer is prose, with no boxed or final number: {row.answer[:60]}")

        known = {*used, *read, *flat.read, *roles["options"], *NAMES["answer"], *self._unused}
        unread = flat.cells | (flat.reply.unread if flat.reply else {})
        if unused := {name: cell for name, cell in unread.items() if name not in known}:
            settled: set[Role] = {role for role in ("options", "thought") if role in self.options.columns}
            settled |= {"image"} if roles["image"] or self.options.image_optional else set()
            settled |= {"thought"} if row.thought or not row.answer else set()
            refuse_unused(row, unused, settled, _question_columns(flat, roles))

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
        row.options, row.option_labels = options or None, read_labels(cells[0]) if listed else ()
        return True


def _lines(cells: list[Any]) -> str:
    """The cells on a line each, and so the texts of a list."""
    is_texts = [isinstance(cell, list) and all(type(item) is str for item in cell) for cell in cells]
    parts = [item for cell, listed in zip(cells, is_texts, strict=True) for item in (cell if listed else [cell])]
    return "\n".join(filter(None, map(cell_text, parts)))


def _question_columns(flat: Flat, roles: Roles) -> list[str]:
    return flat.question_columns if flat.question_columns and len(roles["question"]) == 1 else roles["question"]


def _refuse_objects(row: Row, names: list[str], cells: list[Any]) -> None:
    for name, cell in zip(names, cells, strict=True):
        first = cell[0] if isinstance(cell, list) and cell else cell
        if isinstance(first, dict):
            raise TonError(
                f"{row.where}: the column `{name}` holds objects, with the fields {', '.join(list(first)[:12])}. "
                f"Name the field that is text, as in `dataset.columns: {{question: {name}.FIELD}}`."
            )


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
