"""The format `<think>…</think><answer>…</answer>`: writing it and reading it."""

import re
from dataclasses import dataclass

SKIP = "\n\n"
"""What thought dropout puts in place of a thought."""

# The authors' navigation checkpoints write <action> where we write <answer>.
TAG = re.compile(r"(</?(?:think|answer|action)>)")
_ANSWER_TAGS = (["<answer>", "</answer>"], ["<action>", "</action>"])


@dataclass(frozen=True)
class Completion:
    text: str
    thought: str | None
    """The think block of a well-formed completion."""
    answer: str | None
    """The one answer block outside the thought. In a scored completion without one, the reply's final answer."""
    bare: bool
    """The text has no tags at all."""

    @property
    def format_ok(self) -> bool:
        return self.thought is not None

    @property
    def skipped(self) -> bool:
        return self.thought is not None and not self.thought.strip()


def write_completion(thought: str, answer: str) -> str:
    return f"<think>{thought}</think><answer>{answer}</answer>"


def thought_so_far(text: str) -> str:
    """What follows `<think>`, whether or not the block is closed or the completion well-formed."""
    return TAG.split(text.partition("<think>")[2], maxsplit=1)[0].strip()


def read_completion(text: str, *, actions: bool = False) -> Completion:
    """Parses in one pass, whatever the text. With `actions`, an <action> block counts as the answer block."""
    parts = (TAG if actions else re.compile(r"(</?(?:think|answer)>)")).split(text)
    tags, between = parts[1::2], parts[0::2]
    places = [index for index, tag in enumerate(tags) if "think" not in tag]
    answer = None
    if [tags[index] for index in places] in _ANSWER_TAGS and places[1] == places[0] + 1:
        before, after = tags[: places[0]], tags[places[1] + 1 :]
        inside_thought = before[-1:] == ["<think>"] and after[:1] == ["</think>"]
        answer = None if inside_thought else between[places[1]].strip()
    well_formed = (
        tags[:2] == ["<think>", "</think>"]
        and tags[2:] in _ANSWER_TAGS
        and not "".join(between[0::2]).strip()  # nothing before, between or after the blocks
    )
    return Completion(text, between[1] if well_formed else None, answer, bare=not tags)
