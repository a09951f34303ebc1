"""Other trainers' records (ShareGPT, LLaVA, OpenAI's messages, verl and The Cauldron), as one record a question."""

import contextlib
import json
import re
from dataclasses import dataclass, field
from typing import Any

from ton_pipeline.data.files.cells import cell_text
from ton_pipeline.data.records.golds import final_answer
from ton_pipeline.data.rows import BadRecordError

Cells = dict[str, Any]
_CONVERSATIONS = ("conversations", "messages", "prompt", "conversation")
_GOLDS = ("ground_truth", "answer", "solution")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
# An instruction on how to format the reply would fight our own.
_INSTRUCTION = re.compile(
    r"\s*(?:You FIRST think about the reasoning process|Let's think step by step and output the final answer"
    r"|(?:First,? )?output the thinking process in <think>)",
    re.IGNORECASE,
)
_ON_FORMAT = re.compile(
    r"</?(?:think|answer)>|\\boxed|reasoning process|thinking process|step by step|final answer|\bformat\b"
    r"|helpful assistant|^you are (?:qwen|an? (?:helpful |ai |intelligent )*assistant)|between (?:a )?user and"
    r"|the assistant solves it",
    re.IGNORECASE,
)
_SENTENCE = re.compile(r"\s*\S.*?(?:(?<!i\.e)[.!?](?=\s)|$)", re.MULTILINE)
_IMAGE_TAG = re.compile(r"(?:Picture \d+: )?<img>([^<>]+)</img>")


@dataclass
class Flat:
    cells: Cells
    notes: set[str] = field(default_factory=set)


@dataclass(eq=False)
class _Turn:
    role: str
    text: str
    images: list[Any]


def flatten(cells: Cells) -> list[Flat]:
    """Splits a record into one for each of its questions. `cells` has its keys in lower case."""
    for name in _CONVERSATIONS:
        if isinstance(cells.get(name), str) and cells[name].startswith('[{"'):  # as a CSV file holds one
            with contextlib.suppress(ValueError, RecursionError):
                cells = cells | {name: json.loads(cells[name])}
    if key := next((key for key in _CONVERSATIONS if isinstance(cells.get(key), list)), None):
        flats = _conversation(cells, key)
    else:
        flats = _listed_pairs(cells)
    for flat in flats if len(flats) > 1 else ():
        flat.notes.add("pairs")
    return flats


def _listed_pairs(cells: Cells) -> list[Flat]:
    """A list of objects with a question each, or a list of questions beside a list of answers."""
    for key, pairs in cells.items():
        if isinstance(pairs, list) and pairs and all(isinstance(pair, dict) for pair in pairs):
            names = {"user": "question", "assistant": "answer", "q": "question", "a": "answer"}
            renamed = [{names.get(name.lower(), name.lower()): value for name, value in p.items()} for p in pairs]
            if "question" in renamed[0] and "question" not in cells:
                rest = {name: value for name, value in cells.items() if name != key}
                return [Flat(rest | pair) for pair in renamed]
    lists = [name for name in ("question", "questions", "answer", "answers") if isinstance(cells.get(name), list)]
    if len(lists) == 2 and lists[0].startswith("question") and len(cells[lists[0]]) > 1:
        if len(cells[lists[0]]) != len(cells[lists[1]]):
            raise BadRecordError("the record's lists of questions and of answers differ in length")
        return [Flat(cells | {name: cells[name][n] for name in lists}) for n in range(len(cells[lists[0]]))]
    return [Flat(cells)]


def _conversation(cells: Cells, key: str) -> list[Flat]:
    rest = {name: value for name, value in cells.items() if name not in (key, "reward_model", "extra_info")}
    turns = [_turn(turn) for turn in cells[key]]
    system = _rules("\n".join([cell_text(cells.get("system")), *(t.text for t in turns if t.role == "system")]))
    turns = [turn for turn in turns if turn.role != "system"]
    if isinstance(reward := cells.get("reward_model"), dict):
        extra = cells.get("extra_info") if isinstance(cells.get("extra_info"), dict) else {}
        rest = {name: value for name, value in (extra or {}).items() if name not in ("question", "answer")} | rest
        rest["ground_truth"] = reward.get("ground_truth")
    if not turns or any(turn.role != ("user", "assistant")[n % 2] for n, turn in enumerate(turns)):
        raise BadRecordError("the conversation is not a question and its reply, or several of those in turn")
    flats, shown, gold = [], _Images(rest, turns[::2]), next(filter(rest.get, _GOLDS), None)
    for asked, reply in zip(turns[::2], [*turns[1::2], None], strict=False):
        question, notes = _without_instruction(asked.text)
        if system:
            question = f"{'<image>' * question.count('<image>')}{system}\n{question.replace('<image>', '').strip()}"
        flat = Flat(rest | shown.next(asked) | {"question": question}, notes)
        flat.notes |= ({"system"} if system else set()) | ({"inline_images"} if shown.inline else set())
        # A column of answers belongs to the last question.
        _answer(flat, reply.text if reply else None, gold if asked in turns[-2:] else None)
        flats.append(flat)
    if isinstance(reward, dict) and len(turns) == 1:
        flats[0].notes.discard("gold_column")
        flats[0].cells.pop("ground_truth")
    return flats


def _answer(flat: Flat, reply: str | None, column: str | None) -> None:
    """Sets the answer. A column of golds outranks a reply that differs from it, unless the column is only prose."""
    gold = flat.cells[column] if column else None
    if reply is not None and column:
        marked, said = final_answer(cell_text(gold))[0], final_answer(reply)[0] or reply.strip()
        stated = marked or cell_text(gold).strip()
        if stated.casefold() == said.casefold() or (marked is None and len(stated) > max(len(said), 40)):
            column = None
    flat.cells["answer"] = gold if column else reply
    flat.notes |= {"gold_column"} if column else set()


class _Images:
    """Gives each question the images that its turn shows, or else those of the question before."""

    def __init__(self, cells: Cells, asked: list[_Turn]) -> None:
        self._column = next((name for name in ("image", "images") if cells.get(name)), None)
        self.inline = self._column is None and any(turn.images for turn in asked)
        listed = cells[self._column] if self._column and len(asked) > 1 else None
        markers = sum(turn.text.count("<image>") for turn in asked)
        self._pending = list(listed) if isinstance(listed, list) and len(listed) == markers else None
        self._current: list[Any] = []

    def next(self, turn: _Turn) -> Cells:
        if self.inline:
            self._current = turn.images or self._current
        elif self._pending is None:
            return {}
        elif count := turn.text.count("<image>"):
            self._current, self._pending = self._pending[:count], self._pending[count:]
        return {self._column or "image": self._current}


def _turn(turn: Any) -> _Turn:
    if not isinstance(turn, dict):
        raise BadRecordError("a turn of the conversation is not an object")
    role, content = str(turn.get("from") or turn.get("role")).lower(), turn.get("value") or turn.get("content") or ""
    images = list(turn.get("images") or [])
    if isinstance(content, list):
        parts = [part if isinstance(part, dict) else {"text": part} for part in content]
        places = ("image", "image_url", "url", "path", "base64", "source")
        images += filter(None, (next(filter(None, map(part.get, places)), None) for part in parts))
        content = "\n".join(str(part["text"]) for part in parts if part.get("text"))
    return _Turn(_ROLES.get(role, role), _IMAGE_TAG.sub("", str(content)), images + _IMAGE_TAG.findall(str(content)))


def _without_instruction(question: str) -> tuple[str, set[str]]:
    if not (found := _INSTRUCTION.search(question)):
        return question, set()
    kept = _rules(question[found.start() :], keep_space=True)
    return question[: found.start()] + kept, {"instruction"} if kept.strip() else set()


def _rules(text: str, *, keep_space: bool = False) -> str:
    """The sentences that are about the task, and not about the reply's format or the assistant."""
    kept = "".join(sentence for sentence in _SENTENCE.findall(text) if not _ON_FORMAT.search(sentence.strip()))
    return kept if keep_space else kept.strip()
