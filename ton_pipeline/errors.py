"""The one error that users see without a traceback."""

import difflib
from collections.abc import Iterable
from pathlib import Path


class TonError(Exception):
    """A problem that the user can mend. The message names the cause and the remedy."""


def advice_for(error: BaseException, folder: Path | str) -> str | None:
    """The message for a failure that the user can mend. Each library has its own class for it, so its text decides."""
    if isinstance(error, TonError):
        return str(error)
    text = f"{type(error).__name__} {error} {error.__context__}".lower()
    if any(sign in text for sign in ("no space left", "quota exceeded", "disk is full")):
        return f"The disk of {folder} is full. Free some, with `ton gc` for example, and run again to go on."
    if any(sign in text for sign in ("permission denied", "read-only file system", "readonly database")):
        path = getattr(error, "filename", None) or folder
        return f"You may not read or write {path}. Change its permissions, or copy the project to a folder of your own."
    if any(sign in text for sign in ("memoryerror", "out of memory", "can't allocate memory")):
        return (
            "It ran out of memory. Lower `sft.examples_per_pass`, `grpo.prompts_per_pass` or `evaluate.batch_size`, "
            "which keeps all that is done. If that is not enough, lower `image.max_pixels` or the stage's "
            "`max_tokens`, or use `tuning.method: lora`."
        )
    return None


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them all."""
    names = sorted(choices)
    if nearest := difflib.get_close_matches(word.lower(), names, n=1):
        return f"Did you mean `{nearest[0]}`?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."
