"""The one error that users see without a traceback."""

import difflib
from collections.abc import Iterable
from pathlib import Path


class TonError(Exception):
    """A problem that the user can mend. The message names the cause and the remedy."""


def advice_for(error: BaseException, folder: Path) -> str | None:
    """The message for a failure that the user can mend. Each library has its own class for it, so its text decides."""
    if isinstance(error, TonError):
        return str(error)
    text = f"{type(error).__name__} {error} {error.__context__}".lower()
    if "no space left" in text or "quota exceeded" in text:
        return f"The disk of {folder} is full. Free some, with `ton gc` for example, and run again to go on."
    if any(sign in text for sign in ("memoryerror", "out of memory", "can't allocate memory")):
        return (
            "It ran out of memory. Lower `image.max_pixels`, the stage's `max_tokens`, `sft.examples_per_pass`, "
            "`grpo.prompts_per_pass` or `evaluate.batch_size`, or use `tuning.method: lora`."
        )
    return None


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them all."""
    names = sorted(choices)
    if nearest := difflib.get_close_matches(word.lower(), names, n=1):
        return f"Did you mean `{nearest[0]}`?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."
