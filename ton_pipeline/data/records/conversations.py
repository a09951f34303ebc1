"""The one reader of conversations: it finds a record's messages, whatever the layout.

It reads OpenAI's and Anthropic's messages, ShareGPT, LLaVA, TRL's prompt and completion, batch files and request logs.
"""

import ast
import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ton_pipeline.data.files.cells import cell_text
from ton_pipeline.data.rows import BadRecordError

Cells = dict[str, Any]
CONVERSATIONS = ("conversations", "messages", "prompt", "conversation")
REPLIES = ("completion", "response", "output", "reply", "chosen", "generation", "generated_solution")
"""The columns that hold what a model or a writer replied, as opposed to a gold."""
SYSTEM_PROMPTS = ("system", "system_prompt", "instructions")
_THOUGHTS = ("reasoning_content", "reasoning", "thinking", "thought")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "developer": "system"}
_IMAGE_FIELDS = ("image", "image_url", "url", "path", "base64", "source")
_IMAGE_TAG = re.compile(r"(?:Picture \d+: )?<img>([^<>]+)</img>")
_READ = {"role", "from", "content", "value", "images", *_THOUGHTS}


@dataclass
class Message:
    role: str
    text: str
    images: list[Any] = field(default_factory=list)
    thought: str = ""
    """A thought that is kept apart from the text."""
    sound: bool = True
    """False for a reply that was cut off, or that is marked as not to be trained on."""
    unread: Cells = field(default_factory=dict)
    """Its other fields."""


@dataclass
class Conversation:
    messages: list[Message]
    columns: list[str]
    """The columns that it was read from."""
    is_request: bool
    """It was sent to a model as it stands, so only its last question was asked."""


def find_conversation(cells: Cells, columns: Sequence[str]) -> Conversation | None:
    """The conversation in the first of these columns that holds one, with its system prompt and its reply."""
    for column in columns:
        if (messages := _asked(_decoded(cells.get(column)), usual=column in CONVERSATIONS)) is not None:
            break
    else:
        return None
    messages, read = _with_system_prompt(cells, messages), [column]
    is_request = not messages or messages[-1].role != "assistant"
    choices = cells.get("choices")  # a response's, where it is merged with its request, or else a question's
    is_response = isinstance(choices, list) and any(isinstance(each, dict) and "message" in each for each in choices)
    for name in (*REPLIES, *["choices"] * is_response) if is_request else ():
        if name != column and (replies := read_reply(cells.get(name))):
            messages, read = messages + replies, [column, name]
            break
    return Conversation(_thoughts_joined(messages), read, is_request)


def read_reply(cell: Any) -> list[Message]:
    """The messages of a reply: a text, a list of messages, or an API's response."""
    cell = _decoded(cell)
    if _is_message(cell):
        return [_message(cell)]
    if isinstance(cell, dict):
        inner = next(filter(None, map(cell.get, ("body", "choices", "message", "output", "text"))), None)
        replies = read_reply(inner)
        for reply in replies:
            reply.sound &= cell.get("finish_reason") != "length"
        return replies
    if isinstance(cell, list) and cell and all(isinstance(item, dict) for item in cell):
        messages = [_message(item) for item in cell if _is_message(item)]
        if not messages:
            return read_reply(cell[0])
        return messages if messages[0].role == "assistant" else messages[-1:]  # it repeats the prompt
    return [Message("assistant", text)] if (text := cell_text(cell)).strip() else []


def _decoded(cell: Any) -> Any:
    """Messages that JSON or Python has printed into a text cell, as a CSV file holds them."""
    if isinstance(cell, str) and re.match(r"""\[?\s*\{\s*["']""", cell) and re.search(r"""(role|from)["']""", cell):
        for decode in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return decode(cell)
    return cell


def _is_message(cell: Any) -> bool:
    return isinstance(cell, dict) and ("role" in cell or cell.keys() >= {"from", "value"})


def _asked(cell: Any, *, usual: bool) -> list[Message] | None:
    """The messages of a list or of a request's body. In a `usual` column, any list is meant as messages."""
    if isinstance(cell, list):
        return [_message(item) for item in cell] if usual or any(map(_is_message, cell)) else None
    if not isinstance(cell, dict):
        return None
    for name in ("messages", "input", "prompt", "body", "request"):
        inner = _decoded(cell.get(name))
        if isinstance(inner, str) and "model" in cell:
            inner = [{"role": "user", "content": inner}]
        if (messages := _asked(inner, usual=False)) is not None:
            return _with_system_prompt(cell, messages)
    return None


def _with_system_prompt(request: Cells, messages: list[Message]) -> list[Message]:
    """The messages, led by a system prompt that stands beside them."""
    if request.get("tools") not in (None, "", "[]", []):
        raise BadRecordError("the conversation offers tools, and a model here is given none")
    beside = next(filter(None, map(request.get, SYSTEM_PROMPTS)), "")
    text = _message({"role": "system", "content": beside}).text
    if not text.strip() or any(message.text == text for message in messages):
        return messages
    return [Message("system", text), *messages]


def _message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise BadRecordError("a turn of the conversation is not an object")
    if turn.get("tool_calls") or turn.get("function_call"):
        raise BadRecordError("the conversation calls a tool, and a model here is given none")
    role = str(turn.get("from") or turn.get("role")).strip().lower()
    content = next((turn[name] for name in ("value", "content") if turn.get(name) not in (None, "")), "")
    message = Message(_ROLES.get(role, role), "", list(turn.get("images") or []))
    message.thought = next((turn[name] for name in _THOUGHTS if isinstance(turn.get(name), str) and turn[name]), "")
    parts = content if isinstance(content, list) else [cell_text(content)]
    text = "\n".join(filter(None, (_read_part(part, message) for part in parts)))
    message.text = _IMAGE_TAG.sub("", text)
    message.images += _IMAGE_TAG.findall(text)
    marks = (cell_text(turn.get(name)) for name in ("weight", "loss", "train", "training"))
    message.sound = not any(mark in ("0", "0.0", "false") for mark in marks) and turn.get("stop_reason") != "max_tokens"
    message.unread = {name: value for name, value in turn.items() if name not in _READ}
    return message


def _read_part(part: Any, message: Message) -> str:
    """Returns the text of one part of a message's content. An image or a thought goes into the message."""
    if not isinstance(part, dict):
        return cell_text(part)
    kind = str(part.get("type") or "text")
    if kind in _THOUGHTS:
        message.thought += cell_text(part.get(kind) or part.get("text"))
        return ""
    if "text" not in kind and "image" not in kind:
        raise BadRecordError(f"a message has a part of the type `{kind[:40]}`, and only text and images are read")
    if image := next(filter(None, map(part.get, _IMAGE_FIELDS)), None):
        message.images.append(image)
    return cell_text(part.get("text") or part.get("content"))


def _thoughts_joined(messages: list[Message]) -> list[Message]:
    """A message on the channel `analysis` is the thought of the reply after it."""
    joined, thought = [], ""
    for message in messages:
        if message.unread.get("channel") == "analysis":
            thought = message.text
        else:
            message.thought, thought = message.thought or thought, ""
            joined.append(message)
    return joined
