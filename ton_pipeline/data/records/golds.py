"""What an answer cell means: one answer, several accepted ones, a box, or a worked solution that ends in an answer."""

import re
from collections import Counter
from typing import Any

import numpy as np

from ton_pipeline.answers.accepted import accepted, write_gold
from ton_pipeline.answers.actions import read_action
from ton_pipeline.answers.choices import labelled, options_in, several_letters
from ton_pipeline.answers.completion import read_completion
from ton_pipeline.answers.numbers import has_value
from ton_pipeline.answers.points import read_point
from ton_pipeline.data.files.cells import as_list, cell_text, is_number
from ton_pipeline.data.records.solutions import final_answer
from ton_pipeline.data.rows import Row
from ton_pipeline.errors import TonError

_POINTING = re.compile(r"\b(?:point (?:to|at|out)|click|tap|locate|bounding box|bbox)\b", re.IGNORECASE)
_ASKS_FOR_A_CODE = re.compile(
    r"\b(?:code|zip|postcode|pin|id|serial|phone|binary|bits?|string|digits)\b", re.IGNORECASE
)
_WHOLE = re.compile(r"[0-9]{1,15}")
_COMMA_DECIMAL = re.compile(r"\s*[-+]?(\d+|\d{1,3}(\.\d{3})+),\d+(?![\d,.])\D*")
_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2},\d{3}\D*")


def read_gold(row: Row, cell: Any, kind: str, *, plural: bool = False) -> None:
    """Sets the row's answer, and its thought where the cell brings one. `plural` is for a column such as `answers`."""
    if kind == "auto" and _POINTING.search(row.question) and read_point(_answers(cell, "point", plural=False)[0]):
        kind = row.kind = "point"
    answers = _answers(cell, kind, plural=plural or not re.search("coordinate|interval", row.question, re.IGNORECASE))
    for index, text in enumerate(answers):
        answer, working = final_answer(text)
        if answer is not None:
            answers[index], row.thought = answer, row.thought or working
            if answer != read_completion(text, actions=True).answer:
                row.note("worked_solution")
        if (rounded := _without_float_noise(answers[index])) != answers[index]:
            answers[index] = rounded
            row.note("rounded")
    row.answer = write_gold([answer for answer, _ in Counter(answers).most_common()])
    if len(answers) > 1 or (isinstance(cell, str) and as_list(cell) and row.answer != cell.strip()):
        row.note("accepted")


def _answers(cell: Any, kind: str, *, plural: bool) -> list[str]:
    """The accepted answers. With `plural`, a list of numbers is several, unless it is a point or was one text."""
    if isinstance(cell, dict) and kind == "point":
        cell = next((value for value in cell.values() if isinstance(value, list)), [cell.get("x"), cell.get("y")])
    elif isinstance(cell, dict) and isinstance(cell.get("text"), list):  # as in SQuAD
        cell = cell["text"]
    items = as_list(cell)
    point = read_point(cell_text(items)) if items and len(items) > 1 else None
    if items is None or (point and (kind == "point" or (kind == "auto" and _is_unit_point(cell_text(items))))):
        return [cell_text(cell)]
    if len(items) > 1 and all(map(is_number, items)) and (isinstance(cell, str) or not plural or kind == "point"):
        return [cell_text(cell)]
    items = [item.get("answer", item) if isinstance(item, dict) else item for item in items]  # as in VQA v2
    return [text for item in items if (text := cell_text(item).strip())] or [""]


def _is_unit_point(text: str) -> bool:
    point = read_point(text) if text.startswith("[") and "." in text else None
    return bool(point and min(point) >= 0 and max(point) <= 1)


def _without_float_noise(text: str) -> str:
    """Rounds off float noise: 2.7 comes back from float32 as 2.700000047683716, which no reply would equal."""
    if not re.fullmatch(r"-?\d{1,15}\.\d+", text) or len(text.replace(".", "").strip("-0")) <= 10:
        return text
    value = float(text)
    if float(np.float32(value)) == value:
        return np.format_float_positional(np.float32(value), trim="-")
    return f"{value:.15g}" if re.search(r"(0{8}|9{8})\d{1,2}$", text) and len(text) > 16 else text


def settle_decimal_mark(row: Row, mark: str | None, kind: str) -> None:
    """Rewrites the answer with a decimal point, or stops where nothing says what its comma means."""
    if mark == ",":
        row.answer = write_gold([_with_point(answer, kind) for answer in accepted(row.answer)])
    elif mark is None and kind == "number":
        refuse_decimal_comma(row.answer, row.where)


def refuse_decimal_comma(answer: str, where: str) -> None:
    if _COMMA_DECIMAL.fullmatch(answer):
        reading = "a decimal comma, or one between thousands" if _THOUSANDS.fullmatch(answer) else "a decimal comma"
        raise TonError(
            f"{where}: the answer `{answer.strip()}` has {reading}. "
            'Say which mark is the decimal one, with `dataset.decimal: ","` or `dataset.decimal: "."`.'
        )


def _with_point(answer: str, kind: str) -> str:
    """Makes a decimal comma a point. A point is dropped only between thousands: `0.125` and `1234.567` keep theirs."""
    whole = re.sub(r"(?<![\d.])[1-9]\d{0,2}(?:\.\d{3})+(?![\d.])", lambda found: found[0].replace(".", ""), answer)
    pointed = re.sub(r"(?<=\d),(?=\d)", ".", whole)
    return pointed if kind == "number" or has_value(pointed) else answer


def is_words(answer: str) -> bool:
    """Whether an answer is several words, and no number."""
    return not has_value(answer) and len(re.findall(r"(?<![\\\w])[^\W\d_]{2,}(?=[ ,.]|$)", answer)) >= 3


def kind_of(row: Row) -> str:
    """Infers a row's kind of answer from its gold."""
    answers = accepted(row.answer)
    if (options := options_in(row.question)) and all(_is_letter(answer, len(options)) for answer in answers):
        return "choice"
    if row.answer.startswith("{") and read_action(row.answer):
        return "action"
    if all(map(_is_unit_point, answers)):
        return "point"
    numbers = all((_WHOLE.fullmatch(answer) or has_value(answer)) and not _is_code(answer, row) for answer in answers)
    return "number" if numbers and re.search(r"\d", row.answer) else "text"


def _is_code(answer: str, row: Row) -> bool:
    """A date, a range, or digits that start with a zero. A question in text may have its result padded, as in AIME."""
    if re.fullmatch(r"0\d+", answer) and not row.images:
        return answer in re.findall(r"\d+", row.question) or bool(_ASKS_FOR_A_CODE.search(row.question))
    return bool(re.match(r"0\d|\d+/\d+/|\d+[-–]\d", answer))


def _is_letter(answer: str, count: int) -> bool:
    return bool(several_letters(answer) or ((found := labelled(answer)) and found[0] < count))
