"""Multiple choice: a row's options go into its question, and its gold becomes their letter."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from string import ascii_uppercase as LETTERS
from typing import Any

from ton_pipeline.answers.accepted import accepted
from ton_pipeline.answers.choices import labelled, options_in, same_option, several_letters, with_options
from ton_pipeline.answers.numbers import has_value
from ton_pipeline.answers.text import plain, unwrapped
from ton_pipeline.data.files.cells import as_list, cell_text
from ton_pipeline.data.rows import BadRecordError, Row
from ton_pipeline.errors import TonError

EVIDENCE = 1 / 3
"""To rule out a reading takes this share of the golds that one option would have, were they spread evenly."""
_YES_OR_NO = {"true": "yes", "false": "no"}
_MEANINGS = {"letter": "a letter", "text": "an option's text", "index0": "an index from 0", "index1": "an index from 1"}


def read_options(cells: Sequence[Any]) -> list[str]:
    """A row's options, from a column for each or from one cell that lists them."""
    listed = list(cells) if len(cells) != 1 else _listed(cells[0])
    options = [" ".join(cell_text(option).split()) for option in listed]
    while options and options[-1] in ("", "nan"):
        options.pop()
    if "" in options:
        raise BadRecordError("an option is empty, and a later one is not")
    labels = [labelled(re.sub(r"^(\w) \)", r"\1)", option)) for option in options]
    if all(label and label[0] == n and label[1] for n, label in enumerate(labels)):
        return [re.sub(r"^.*?[)\].:-]+\s*", "", option, count=1) for option in options]
    return options


def read_labels(cell: Any) -> list[str]:
    """What the file calls each option, as the `1` to `4` of some of ARC's rows."""
    if isinstance(cell, dict):
        labels = cell.get("label") or [] if isinstance(cell.get("text"), list) else sorted(cell)
    else:
        labels = [item.get("label") for item in as_list(cell) or () if isinstance(item, dict)]
    return [cell_text(label).strip() for label in labels]


def could_be_options(cells: Sequence[Any], gold: str) -> bool:
    """Whether the gold picks one of the cells. If not, columns `a` and `b` may be measurements, for example."""
    options = [text for cell in (cells if len(cells) > 1 else _listed(cells[0])) if (text := cell_text(cell).strip())]
    fits = all(_positions(part, options) for part in several_letters(gold) or [gold.strip()])
    if len(options) > 2:  # a letter past the last option is a mistake, which is to be reported
        return fits or bool(re.fullmatch(r"[A-J]", gold.strip()))
    return len(options) == 2 and fits and not has_value(gold)


def _listed(cell: Any) -> list[Any]:
    if isinstance(cell, dict):  # {"A": "saw", "B": "drill"}, or ARC's {"text": [...], "label": [...]}
        return list(cell["text"]) if isinstance(cell.get("text"), list) else [cell[key] for key in sorted(cell)]
    if (items := as_list(cell)) is not None:
        return [item.get("text", item) if isinstance(item, dict) else item for item in items]
    text = cell_text(cell).strip()
    if lettered := options_in(text):
        return list(lettered)
    return text.split(next((mark for mark in "\n|;" if mark in text), ",")) if text.lower() not in ("", "none") else []


@dataclass(frozen=True, slots=True)
class Readings:
    """What a gold can mean. Golds of one `form` are taken to mean the same sort of thing."""

    form: str
    letters: dict[str, str]
    options: int
    where: str


def letter_options(row: Row) -> None:
    """Letters the options in the question, unless they stand there already."""
    options = row.options or []
    if not 2 <= len(options) <= len(LETTERS):
        raise BadRecordError(f"the row has {len(options)} options, and multiple choice takes 2 to {len(LETTERS)}")
    in_line = ".*".join(rf"\b{letter}[).:] +{re.escape(text)}" for letter, text in zip(LETTERS, options, strict=False))
    if not re.search(in_line, row.question, re.DOTALL):
        row.question = with_options(row.question, options)
        row.note("options")


def offer(row: Row, only: str | None) -> Readings:
    """Puts the options in the question, and makes the gold their letter."""
    letter_options(row)
    options = row.options or []
    if only is None and row.answer in row.option_labels:
        row.answer, only = LETTERS[list(row.option_labels).index(row.answer) % len(LETTERS)], "letter"
    parts = [unwrapped(part) for part in accepted(row.answer)]
    ways = [parts, sorted(several_letters(row.answer)), [_YES_OR_NO.get(row.answer.lower(), "")]]
    readings = ({name: found for name, found in _readings(way, options) if only in (None, name)} for way in ways)
    letters = next(filter(None, readings), None)
    if not letters:
        raise BadRecordError(f"the answer is none of the {len(options)} options: {row.answer[:60]}")
    if set(letters.values()) != {row.answer}:
        row.note("options")
    row.answer, row.kind = next(iter(letters.values())), "choice"
    is_digits = only is None and (row.typed_number or all(map(str.isdecimal, parts)))
    form = "other" if not is_digits else "integer" if row.typed_number else "digits"
    return Readings(form, letters, len(options), row.where)


def _readings(parts: list[str], options: Sequence[str]) -> Iterator[tuple[str, str]]:
    positions = [_positions(part, options) for part in parts]
    for name in _MEANINGS:
        if positions and all(name in each for each in positions):
            yield name, ", ".join(sorted({LETTERS[each[name]] for each in positions}))


def _positions(gold: str, options: Sequence[str]) -> dict[str, int]:
    found = {}
    label = labelled(gold)
    if label and label[0] < len(options) and (not label[1] or same_option(label[1], options[label[0]])):
        found["letter"] = label[0]
    for equal in (str.__eq__, lambda a, b: plain(a) == plain(b), same_option):
        if matches := [n for n, option in enumerate(options) if equal(gold, option)]:
            found["text"] = matches[0]
            break
    if index := re.fullmatch(r"([0-9]{1,2})(?:\.0)?", gold):
        found |= {f"index{base}": int(index[1]) - base for base in (0, 1) if 0 <= int(index[1]) - base < len(options)}
    return found


def settle(golds: Sequence[Readings]) -> list[str]:
    """The letter of each gold of a source. It stops where the golds do not show how they are meant."""
    by_form = defaultdict[str, list[Readings]](list)
    for gold in golds:
        by_form[gold.form].append(gold)
    meanings = {form: _meaning(its) for form, its in by_form.items()}
    return [gold.letters.get(meanings[gold.form] or "") or next(iter(gold.letters.values())) for gold in golds]


def _meaning(golds: list[Readings]) -> str | None:
    """The reading that fits all of these golds, where each rival is ruled out by more than a stray row or two."""
    if golds[0].form == "other" and all(len(set(gold.letters.values())) == 1 for gold in golds):
        return None  # letters and texts may mix
    enough = EVIDENCE * sum(1 / gold.options for gold in golds)
    misfits = {name: sum(name not in gold.letters for gold in golds) for name in _MEANINGS}
    best, *rivals = sorted(_MEANINGS, key=misfits.__getitem__)
    for rival in rivals:
        differs = (gold for gold in golds if gold.letters.get(rival) not in (None, gold.letters.get(best)))
        if (misfits[best] or misfits[rival] < enough) and (gold := next(differs, None)):
            raise TonError(
                f"{gold.where}: the answer could be {_MEANINGS[best]} or {_MEANINGS[rival]}, and the other rows do not "
                f"settle it. Say which with `dataset.option_answers: {best}` or `dataset.option_answers: {rival}`."
            )
    return best
