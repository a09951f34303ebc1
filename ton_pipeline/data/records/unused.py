"""Stops a run where a column that no role uses could hold part of the question, an option or a thought.

A column passes if its name says that it describes the row, if it holds only a label, or if it repeats what is used.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any

from ton_pipeline.answers.choices import options_in
from ton_pipeline.data.files.cells import as_list, cell_text, is_label
from ton_pipeline.data.records.conversations import REPLIES, Cells
from ton_pipeline.data.records.image_cells import holds_image
from ton_pipeline.data.records.solutions import is_text
from ton_pipeline.data.records.targets import replies_with_thoughts
from ton_pipeline.data.rows import Row
from ton_pipeline.data.settings import Role, column_name
from ton_pipeline.errors import TonError

# These four are matched against the last word of a column's name, without any number or letter that follows it.
_ABOUT_THE_ROW = re.compile(
    r"(?:id|uid|uuid|hash|index|date|time|timestamp|url|link|path|file|name|type|kind|class|category|categories|subject"
    r"|topic|domain|field|subfield|discipline|level|difficulty|grade|skill|tag|keyword|label|source|src|dataset|task"
    r"|license|licence|citation|author|canary|agent|header|note|comment|remark|title|model|language|error|refusal)s?"
)
_REPLY = re.compile(rf"(?:{'|'.join(REPLIES)}|rejected|prediction|answer)s?")
_GIVEN = re.compile(r"(?:context|passage|paragraph|table|fact|number|num|code|equation|expression|hint|sentence)s?")
"""What a question is about. Anything but a label there matters."""
_NEVER_A_LABEL = re.compile(r"(?:input|premise|hypothesis)s?")

_IMAGE = re.compile(r"(?:^|_)(?:image|img|photo|picture|figure|screenshot)s?(?:_?(?:\d+|id|name|file|path|url))?$")
_OPTIONS = re.compile(r"(?:^|_)(?:option|choice|ending|candidate|alternative|distractor)s$")
_ONE_OPTION = re.compile(
    r"(?:^|_)(?:(?:option|choice|ending|candidate|alternative|sol|ans)_?(?:\d|[a-j])|(?:answer_?|op)[a-e])$"
    r"|(?:wrong|incorrect)_(?:answer|option|choice)"
)
_THOUGHT = re.compile(r"reason|rational|think|thought|explanation|cot\b|solution|trace|trajector|analysis|steps")
_MEANINGS: dict[Role, str] = {
    "image": "an image",
    "options": "the options",
    "thought": "a thought",
    "question": "part of the question, or a thought",
}


def refuse_unused(row: Row, unused: Cells, settled: Collection[Role], question_columns: list[str]) -> None:
    """`settled` are the roles that need no further column."""
    shown = [row.question, *(turn.text for turn in row.history), row.thought or "", *(row.options or ())]
    found: dict[Role, list[str]] = {}
    for name, cell in unused.items():
        for role in {*_possible_roles(name, cell, row, shown)}.difference(settled):
            found.setdefault(role, []).append(name)
    if not found:
        return
    role = next(role for role in _MEANINGS if role in found)
    names = found[role]
    mappings = {role: names} if role != "question" else {role: [*names, *question_columns], "thought": names}
    keys = " or ".join(f"`dataset.columns: {{{each}: [{', '.join(its)}]}}`" for each, its in mappings.items())
    raise TonError(
        f"{row.where}: nothing reads `{'`, `'.join(names)}`, which could hold {_MEANINGS[role]}. If so, set {keys}. "
        f"Otherwise set `dataset.unused: [{', '.join(names)}]`."
    )


def _possible_roles(name: str, cell: Any, row: Row, shown: list[str]) -> Iterator[Role]:
    if cell in (None, "", [], {}) or isinstance(cell, bool):
        return
    word = re.sub(r"_?(?:\d+|(?<=_)[a-z])$", "", name).rpartition("_")[2]
    if _IMAGE.search(name) or holds_image(cell):
        yield "image"
    elif _could_be_options(name, word, cell, row):
        yield "options"
    elif _REPLY.fullmatch(word):
        if word != "rejected" and replies_with_thoughts(cell):
            yield "thought"
    elif isinstance(cell, dict) and not _GIVEN.fullmatch(word):
        for inner, value in cell.items() if not _ABOUT_THE_ROW.fullmatch(word) else ():
            yield from _possible_roles(column_name(inner), value, row, shown)
    elif _says_more(word, cell, row, shown):
        yield "thought" if _THOUGHT.search(name) else "question"


def _could_be_options(name: str, word: str, cell: Any, row: Row) -> bool:
    """Whether the row lacks options, and the cell is named like one or is a list that holds the gold."""
    if row.options or _ABOUT_THE_ROW.fullmatch(word):
        return False
    items = [cell_text(item).strip() for item in as_list(cell) or ()]
    holds_gold = len(set(items)) == len(items) > 1 and row.answer in items and not _REPLY.fullmatch(word)
    if not (_ONE_OPTION.search(name) or (items and _OPTIONS.search(name)) or holds_gold):
        return False
    return not options_in(row.question) and not (items and all(item in row.question for item in items))


def _says_more(word: str, cell: Any, row: Row, shown: list[str]) -> bool:
    """Whether the cell could say something that the example lacks."""
    text = cell_text(cell).strip()
    if is_label(text) and not _NEVER_A_LABEL.fullmatch(word):
        return False
    if any(text in part for part in shown):
        return False
    if _ABOUT_THE_ROW.fullmatch(word):  # unless the question is about it, as in "Is this comment rude?"
        return is_text(text) and bool(re.search(rf"\b(?:this|the following) {word}", row.question, re.IGNORECASE))
    if _GIVEN.fullmatch(word) or _NEVER_A_LABEL.fullmatch(word):
        return True
    if items := as_list(cell):
        return any(is_text(cell_text(item)) for item in items)
    for part in shown:
        text = text.replace(part.strip(), "")
    return is_text(text)
