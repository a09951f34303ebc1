"""Stops a run where a column that no role uses could hold part of the question, an option or a thought."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from ton_pipeline.answers.choices import options_in
from ton_pipeline.data.files.cells import as_list, cell_text, is_label
from ton_pipeline.data.records.conversations import REPLIES, Cells
from ton_pipeline.data.records.image_cells import holds_image
from ton_pipeline.data.records.solutions import is_text
from ton_pipeline.data.rows import Row
from ton_pipeline.data.settings import Role, column_name
from ton_pipeline.errors import TonError

# These patterns are matched against the last word of a column's name.
_ABOUT_THE_ROW = re.compile(
    r"(?:id|uid|uuid|hash|index|date|time|timestamp|url|link|path|file|name|type|kind|class|category|categories|subject"
    r"|topic|domain|field|subfield|discipline|level|difficulty|grade|skill|tag|keyword|label|source|src|dataset|task"
    r"|license|licence|citation|author|canary|agent|header|note|comment|remark|title|model|language|error|refusal)s?"
)
_REPLY = re.compile(rf"(?:{'|'.join(REPLIES)}|rejected|prediction|answer)s?")
_IMAGE = re.compile(r"(?:^|_)(?:image|img|photo|picture|figure|screenshot)s?(?:_?(?:\d+|id|name|file|path|url))?$")
_OPTION = re.compile(r"(?:option|choice|ending|candidate|alternative|distractor)s?|op[a-e]|sol|ans")
_GIVEN = re.compile(r"(?:input|premise|hypothesis|hint|table|fact|number|num|code|equation|expression|sentence)s?")
_THOUGHT = re.compile(r"reason|rational|think|thought|explanation|cot\b|solution|trace|trajectory|analysis|steps")
_REMEDIES: dict[Role, str] = {
    "question": "part of the question",
    "options": "the options",
    "thought": "a thought",
    "image": "an image",
}


def refuse_unused(row: Row, unused: Cells, settled: Collection[Role], roles: dict[Role, list[str]]) -> None:
    """`settled` are the roles that need no further column, and `roles` has the columns that are in use."""
    shown = [row.question, *(turn.text for turn in row.history), row.thought or "", *(row.options or ())]
    found: dict[Role, list[str]] = {}
    for name, cell in unused.items():
        for role in {*_possible_roles(name, cell, row, shown)}.difference(settled):
            found.setdefault(role, []).append(name)
    if not found:
        return
    role = next(role for role in _REMEDIES if role in found)
    names, every = found[role], dict.fromkeys(name for names in found.values() for name in names)
    mapping = [*names, *roles["question"]] if role == "question" else names
    raise TonError(
        f"{row.where}: `{'`, `'.join(names)}` is not used, and could hold {_REMEDIES[role]}. If it does, set "
        f"`dataset.columns: {{{role}: [{', '.join(mapping)}]}}`. "
        f"If the model is not to see it, set `dataset.unused: [{', '.join(every)}]`."
    )


def _possible_roles(name: str, cell: Any, row: Row, shown: list[str]) -> Iterator[Role]:
    if cell is None or cell == "" or isinstance(cell, bool):
        return
    word = re.sub(r"_?(?:\d+|(?<=_)[a-z])$", "", name).rpartition("_")[2]
    needs_options = not row.options and row.kind != "point"
    if _IMAGE.search(name) or holds_image(cell):
        yield "image"
    elif _REPLY.fullmatch(word) and not (needs_options and re.search(r"wrong|incorrect|answer_?[a-e]$", name)):
        return
    elif isinstance(cell, dict):
        for inner, value in cell.items():
            if not _ABOUT_THE_ROW.fullmatch(word):
                yield from _possible_roles(column_name(inner), value, row, shown)
    elif needs_options and _could_be_options(name, word, cell, row):
        yield "options"
    elif _could_matter(word, cell, row, shown):
        yield "thought" if _THOUGHT.search(name) else "question"


def _could_be_options(name: str, word: str, cell: Any, row: Row) -> bool:
    if _ABOUT_THE_ROW.fullmatch(word) or options_in(row.question):
        return False
    items = [cell_text(item).strip() for item in as_list(cell) or ()]
    if items and all(item in row.question for item in items):
        return False
    is_series = name != word and (_OPTION.fullmatch(word) or re.search(r"wrong|incorrect|answer_?[a-e]$", name))
    if is_series or re.fullmatch(r"op[a-e]", name) or (items and _OPTION.fullmatch(word)):
        return True
    return len(items) > 1 and row.answer in items and len(set(items)) == len(items)


def _could_matter(word: str, cell: Any, row: Row, shown: list[str]) -> bool:
    """Whether the cell says something that the example lacks."""
    text = cell_text(cell).strip()
    if is_label(text) and word != "input":
        return False
    for part in filter(None, map(str.strip, shown)):
        if text in part:
            return False
        text = text.replace(part, "").strip()
    if _ABOUT_THE_ROW.fullmatch(word):  # unless the question is about it, as in "Is this comment rude?"
        return is_text(text) and bool(re.search(rf"\b(?:this|the following) {word}", row.question, re.IGNORECASE))
    items = as_list(cell)
    if _GIVEN.fullmatch(word):
        return bool(text) and items != []
    return any(is_text(cell_text(item)) for item in items) if items else is_text(text)
