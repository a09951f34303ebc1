"""Matches answers of the kind `text`, and strips the quotes and markup that no kind of answer counts."""

import re
import unicodedata

_WRAPPERS = re.compile(
    r"\\(?:boxed|text|textbf|mathrm|mathbf)\s*\{(.*)\}|\$\$([^$]+)\$\$|\$([^$]+)\$|\\\((.*)\\\)|\\\[(.*)\\\]"
    r"|\*{1,3}([^*]+)\*{1,3}|`([^`]+)`"
    r"|(?:the )?(?:final |correct )?answer(?: is:?|:) (.+)",
    re.IGNORECASE | re.DOTALL,
)


def match_text(answer: str, gold: str) -> bool:
    """Equal but for letter case, spacing, wrapping, enclosing quotes and a closing full stop."""
    return bool(gold.strip()) and (plain(answer) == plain(gold) or plain(unwrapped(answer)) == plain(unwrapped(gold)))


def plain(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return text.rstrip(".!。").strip("\"'“”‘’`* ").rstrip(".!。") or text


def unwrapped(text: str) -> str:
    """Without LaTeX or Markdown around the whole, and without "The answer is"."""
    for _ in range(4):
        if not (found := _WRAPPERS.fullmatch(text.strip().rstrip(".。"))):
            break
        inner = found[found.lastindex or 0]
        if -1 < inner.find("}") < inner.find("{"):  # two wrappers side by side
            break
        text = inner
    return text.strip()
