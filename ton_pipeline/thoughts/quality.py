"""Quality filters for the thoughts that reverse thinking writes."""

import re

from ton_pipeline.answers.accepted import accepted
from ton_pipeline.answers.completion import TAG

FEWEST_CHARACTERS = 8
"""Letters and digits, besides filler. A small model often replies with a bare number, and not always the right one."""
_TOLD = r"(?:provided|given|supplied|stated|specified|expected|suggested)"
_LEAK = re.compile(
    rf"\b(?:{_TOLD}|ground[- ]truth|gold|reference|your) (?:correct |final )?(?:answer|solution)\b"
    rf"|\b(?:answer|solution) (?:is |was |that was |you |has been )?(?:{_TOLD}|gave)\b"
    r"|\b(?:i|we)(?: am| are| was| were| have been| had(?: not)? been|'m|'re) told\b"
    r"|\b(?:the|your|this|given) hint\b(?! text| of)|^hint:"
    r"|\b(?:justify|according to|since|because|given that|as) the (?:correct )?answer\b",
    re.IGNORECASE,
)
_FILLER = re.compile(r"\b(?:so|thus|therefore|the|final|correct|answer|is|it)\b|\W", re.IGNORECASE)


def fault_of(thought: str, answer: str, *, truncated: bool, control: re.Pattern[str]) -> str | None:
    """Why the thought is unusable, or None. `control` finds the model's control tokens."""
    if truncated:
        return "truncated"
    if not thought.strip():
        return "empty"
    if TAG.search(thought) or control.search(thought):
        return "holds a tag"
    if _LEAK.search(thought):
        return "leaks that the answer was given"
    words = _FILLER.sub("", thought).casefold()
    if words in (_FILLER.sub("", each).casefold() for each in accepted(answer)) or len(words) < FEWEST_CHARACTERS:
        return "is only an answer"
    return None
