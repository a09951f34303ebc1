"""Completes a flat record's question with its passage and its wrong answers, and takes out requests about format."""

import re
from typing import Any

from ton_pipeline.answers.text import plain
from ton_pipeline.data.files.cells import cell_text, is_label
from ton_pipeline.data.records.columns import NAMES
from ton_pipeline.data.records.flat import Flat, Mapped
from ton_pipeline.data.records.instructions import is_boilerplate, without_format_requests
from ton_pipeline.hashing import draw

PASSAGES = ("instruction", "context", "passage", "paragraph", "story", "narrative", "article", "body")
"""Columns that are put before the question, in this order, unless they hold only a label."""
_WRONG_ANSWER = re.compile(r"(?:(?:incorrect|wrong)_?(?:answer|option|choice)|distractor)(?:s|_?\d+)")


def _question_column(flat: Flat, mapped: Mapped) -> str | None:
    """The column of the question, if that is a text."""
    name = next((name for name in mapped.get("question", NAMES["question"]) if name in flat.cells), None)
    return name if name and isinstance(flat.cells[name], str) else None


def join_passages(flat: Flat) -> None:
    if not (column := _question_column(flat, {})):
        return
    shown = "\n".join([*(turn.text for turn in flat.history), flat.cells[column]])
    passages: dict[str, str] = {}
    for name in filter(flat.cells.__contains__, PASSAGES):
        parts = cell if isinstance(cell := flat.cells[name], list) else [cell]
        is_passage = all(isinstance(part, str) for part in parts) and not all(_only_names(name, each) for each in parts)
        if is_passage and not all(part.strip() in shown for part in parts):
            passages[name] = "\n\n".join(part.strip() for part in parts)
            del flat.cells[name]
    if passages:
        flat.cells[column] = "\n\n".join([*passages.values(), flat.cells[column]])
        flat.question_columns = [*passages, *(flat.question_columns or [column])]
        flat.notes.add("passage")


def _only_names(column: str, text: str) -> bool:
    """A `context` may be a label such as `kitchen`. A `passage` is one only as a number or a code."""
    return is_label(text) and (column not in ("passage", "paragraph") or bool(re.fullmatch(r"\S*\d\S*", text)))


def offer_wrong_answers(flat: Flat, mapped: Mapped) -> None:
    """Makes options of the gold and the columns of wrong answers, in an order drawn from the question."""
    wrong = [name for name in flat.cells if _WRONG_ANSWER.fullmatch(name)]
    gold = next((name for name in mapped.get("answer", NAMES["answer"]) if name in flat.cells), None)
    if not wrong or not gold or not flat.cells.keys().isdisjoint(NAMES["options"]):
        return
    cells: list[Any] = [flat.cells[gold], *(flat.cells.pop(name) for name in wrong)]
    texts = {cell_text(item).strip() for cell in cells for item in (cell if isinstance(cell, list) else [cell])} - {""}
    question = plain(flat.cells.get(_question_column(flat, mapped) or "", ""))
    ordered = sorted(texts, key=lambda text: (draw("options", question, plain(text)), text))
    flat.cells["options"] = {"text": ordered, "label": ordered}


def drop_format_requests(flat: Flat, mapped: Mapped) -> None:
    kept = tuple(
        turn._replace(text=without_format_requests(turn.text)) if turn.role == "user" else turn
        for turn in flat.history
        if turn.role != "system" or not is_boilerplate(turn.text)
    )
    if kept != flat.history:
        flat.history = kept
        flat.notes.add("instruction")
    column = _question_column(flat, mapped)
    if column and (question := without_format_requests(flat.cells[column])) != flat.cells[column]:
        flat.cells[column] = question
        flat.notes.add("instruction")
