"""Turns a record of any layout into flat ones, each with one question, what came before it, and any reply."""

import re

from ton_pipeline.data.files.cells import cell_text, is_label
from ton_pipeline.data.records.columns import NAMES
from ton_pipeline.data.records.conversations import (
    CONVERSATIONS,
    REPLIES,
    SYSTEM_PROMPTS,
    Cells,
    Conversation,
    Message,
    find_conversation,
    read_reply,
)
from ton_pipeline.data.records.flat import Flat, Mapped
from ton_pipeline.data.records.question_parts import drop_format_requests, join_passages, offer_wrong_answers
from ton_pipeline.data.rows import BadRecordError
from ton_pipeline.example import Turn

_GOLDS = ("ground_truth", *(name for name in NAMES["answer"] if name != "label"))


def flatten(cells: Cells, *, verbatim: bool = False, mapped: Mapped | None = None) -> list[Flat]:
    """The record's questions. `cells` has its keys in lower case. With `verbatim`, no word is dropped from them."""
    mapped = mapped or {}
    has_question = any(isinstance(cells.get(name), str) for name in NAMES["question"])
    others = () if has_question or "question" in mapped else cells
    if conversation := find_conversation(cells, [*mapped.get("question", ()), *CONVERSATIONS, *others]):
        flats = _questions(conversation, cells, mapped, verbatim=verbatim)
    else:
        flats = [_single(each, mapped) for each in _listed_pairs(cells)]
    for flat in flats:
        if "question" not in mapped:
            join_passages(flat)
        if "options" not in mapped:
            offer_wrong_answers(flat, mapped)
        if not verbatim:
            drop_format_requests(flat, mapped)
        flat.notes |= {"pairs"} if len(flats) > 1 else set()
    return flats


def _listed_pairs(cells: Cells) -> list[Cells]:
    """A list of objects with a question each, or a list of questions beside a list of answers."""
    for key, pairs in cells.items():
        if isinstance(pairs, list) and pairs and all(isinstance(pair, dict) for pair in pairs):
            names = {"user": "question", "assistant": "answer", "q": "question", "a": "answer"}
            renamed = [{names.get(name.lower(), name.lower()): value for name, value in p.items()} for p in pairs]
            if "question" in renamed[0] and "question" not in cells:
                rest = {name: value for name, value in cells.items() if name != key}
                return [rest | pair for pair in renamed]
    lists = [name for name in ("question", "questions", "answer", "answers") if isinstance(cells.get(name), list)]
    if len(lists) == 2 and lists[0].startswith("question") and len(cells[lists[0]]) > 1:
        if len(cells[lists[0]]) != len(cells[lists[1]]):
            raise BadRecordError("the record's lists of questions and of answers differ in length")
        return [cells | {name: cells[name][n] for name in lists} for n in range(len(cells[lists[0]]))]
    return [cells]


def _single(cells: Cells, mapped: Mapped) -> Flat:
    """A record whose question is in a column, as in a table or in Alpaca's layout."""
    taken = {name for names in mapped.values() for name in names}
    flat, free = Flat(dict(cells)), {name: cell for name, cell in cells.items() if name not in taken}
    if isinstance(question := free.get("question"), dict) and "stem" in question:  # as in ARC and CommonsenseQA
        flat.cells |= {"question" if name == "stem" else name: cell for name, cell in question.items()}
    parts: list[str] = [name for name in ("instruction", "input") if name in free]
    if parts and "question" not in mapped and free.keys().isdisjoint(NAMES["question"]):
        texts, flat.question_columns = [flat.cells.pop(name) for name in parts], parts
        nested = next((text for text in texts if isinstance(text, dict)), None)
        flat.cells["question"] = nested or "\n".join(filter(str.strip, map(cell_text, texts)))
    if system := next((name for name in SYSTEM_PROMPTS if not is_label(free.get(name))), None):
        flat.history, flat.read = (Turn("system", cell_text(free[system])),), {system}
    pairs = free.get("history")
    if isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        for asked, replied in pairs:
            flat.history += Turn("user", cell_text(asked)), Turn("assistant", cell_text(replied))
        flat.read.add("history")
    if reply := next((name for name in REPLIES if name in free), None):
        flat.reply = next(reversed(read_reply(free[reply])), Message("assistant", ""))
        flat.read.add(reply)
    return flat


def _questions(conversation: Conversation, cells: Cells, mapped: Mapped, *, verbatim: bool) -> list[Flat]:
    """A flat record for the conversation's last question, and for each earlier one that can be an example."""
    messages, rest = conversation.messages, _other_cells(cells, conversation)
    _check_order([message.role for message in messages if message.role != "system"], verbatim=verbatim)
    image_column = _place_images(messages, rest)
    asked = [n for n, message in enumerate(messages) if message.role == "user"]
    golds = [name for name in mapped.get("answer", _GOLDS) if cell_text(rest.get(name)).strip()]
    # Beside a reply, a `label` describes the conversation. Without one, it is the usual column of answers.
    if "answer" not in mapped and (golds or "label" not in rest or messages[-1].role != "user"):
        rest["answer"] = rest[golds[0]] if golds else None
    if isinstance(cells.get("reward_model"), dict):
        del rest["ground_truth"]
    # The user's gold belongs to the last question. The logged reply to an earlier one does not stand in for a gold.
    only_last = conversation.is_request or (bool(golds) and not verbatim)
    question_column = next((name for name in mapped.get("question", ()) if name in conversation.columns), "question")

    flats = []
    for n in asked[-1:] if only_last else asked:
        reply = next((each for each in messages[n + 1 : n + 2] if each.role == "assistant"), None)
        is_last = n == asked[-1]
        if not (is_last or (reply and reply.sound)):
            continue
        own = rest | {question_column: messages[n].text} | ({} if is_last else dict.fromkeys([*golds, "answer"]))
        if image_column:
            own[image_column] = [image for message in messages[: n + 1] for image in message.images]
        history = tuple(_as_turn(message) for message in messages[:n])
        reply = reply if reply and reply.sound else None
        own |= {name: reply.unread.get(name) for name in mapped.get("thought", ()) if reply and name not in own}
        flat = Flat(own, history, reply, from_conversation=True, is_last=is_last, read=set(SYSTEM_PROMPTS))
        flat.question_columns = conversation.columns[:1]
        flats.append(flat)
    return flats


def _other_cells(cells: Cells, conversation: Conversation) -> Cells:
    """The cells beside the conversation, with those that verl keeps in objects."""
    rest = {name: cell for name, cell in cells.items() if name not in (*conversation.columns, "reward_model")}
    extra = rest.pop("extra_info", None)
    if isinstance(reward := cells.get("reward_model"), dict):
        extra = extra if isinstance(extra, dict) else {}
        rest = {name: cell for name, cell in extra.items() if name not in ("question", "answer")} | rest
        rest["ground_truth"] = reward.get("ground_truth")
    return rest


def _check_order(roles: list[str], *, verbatim: bool) -> None:
    """A log may open with the assistant's greeting, or have two turns of the user's in a row."""
    in_turn = all(role == ("user", "assistant")[n % 2] for n, role in enumerate(roles))
    if "user" not in roles or not (in_turn or (verbatim and {"user", "assistant"}.issuperset(roles))):
        raise BadRecordError("the conversation is not a question and its reply, or several of those in turn")


def _place_images(messages: list[Message], cells: Cells) -> str | None:
    """Gives the images of a column to the turns that show them, and returns the column for a question's images."""
    asked = [message for message in messages if message.role == "user"]
    column = next((name for name in NAMES["image"] if cells.get(name)), None)
    if column is None:
        return "image" if any(message.images for message in messages) else None
    listed = list(cells[column]) if isinstance(cells[column], list) else [cells[column]]
    marked = len(listed) == sum(message.text.count("<image>") for message in asked)
    first = next((message for message in asked if "<image>" in message.text), asked[0])
    for message in messages:
        count = message.text.count("<image>") if marked and message.role == "user" else 0
        count = len(listed) if message is first and not marked else count
        message.images, listed = listed[:count], listed[count:]
    return column


def _as_turn(message: Message) -> Turn:
    text = re.sub(r"[ \t]*<image>\s*", " ", message.text).strip() if message.images else message.text
    return Turn(message.role, text, len(message.images))
