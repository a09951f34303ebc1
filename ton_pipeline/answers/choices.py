"""Multiple choice: how options stand in a question, and the match of the kind `choice`."""

import re
import unicodedata
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS

from ton_pipeline.answers.numbers import match_number
from ton_pipeline.answers.text import match_text, plain, unwrapped

_LABELLED = re.compile(r"(?i:option |choice )?[(\[]?([A-Za-z])(?:(?:[)\].:]+| -| (?=\())\s*(.*))?", re.DOTALL)
_LINE = re.compile(r"^[ \t]*\(?([A-Z])[).:][ \t]+(\S.*)$", re.MULTILINE)
_SEVERAL = re.compile(r"\(?[a-z]\)?(?:(?:\s*(?:[,;&]|and|, and)\s*|\s+)\(?[a-z]\)?)+")
_JOINT = (
    r"[,;/&|\n]|\b(?:or|and|but|maybe|perhaps|possibly|probably|either|also|else|otherwise|option|choice|be|to|vs)\b"
)
# A capital A that starts a phrase is an article.
_ANOTHER = re.compile(
    r"^(?:[,;/&|]|(?i:or|and)\b)|^\W*[A-Ja-j]\W*$|(?:^|\s)\(?[A-Ja-j][).:]\s|\([A-Ja-j]\)"
    rf"|(?i:{_JOINT})\s*(?:[B-J]\b|[Aa-j]\W*$)"
)


def with_options(question: str, options: Sequence[str]) -> str:
    return "\n".join([question, *(f"{letter}. {text}" for letter, text in zip(LETTERS, options, strict=False))])


def options_in(question: str) -> list[str]:
    """The last run of options that are lettered from A on, each on its line or all on one, if it has two or more."""
    return _lettered_lines(question) or _lettered_lines(re.sub(r"[,;]?[ \t]+(?=\(?[A-Z][).:] )", "\n", question))


def _lettered_lines(question: str) -> list[str]:
    options: list[str] = []
    for letter, text in _LINE.findall(question):
        if letter == "A":
            options = [text.strip()]
        elif LETTERS.index(letter) == len(options):
            options.append(text.strip())
    return options if len(options) > 1 else []


def labelled(text: str) -> tuple[int, str] | None:
    """The position and the text of `B`, `(B)`, `B)` or `B. its text`."""
    found = _LABELLED.fullmatch(unicodedata.normalize("NFKC", text).strip("\"'`*. \n"))
    return (LETTERS.index(found[1].upper()), found[2] or "") if found else None


def several_letters(text: str) -> set[str]:
    """Of an answer such as `A, C` or `AC`."""
    if re.fullmatch(r"(?=..)A?B?C?D?E?F?", text):
        return set(text.lower())
    return set(re.findall(r"\b[a-z]\b", plain(text))) if _SEVERAL.fullmatch(plain(text)) else set()


def same_option(text: str, option: str) -> bool:
    return match_text(text, option) or match_number(text, option)


def match_choice(answer: str, gold: str, options: Sequence[str] = ()) -> bool:
    """The gold's letter, alone or with its text, or the text of that option. A second letter or option spoils it."""
    answer, gold = unwrapped(answer), unwrapped(gold)
    if match_text(answer, gold):
        return True
    if letters := several_letters(gold):
        return several_letters(answer) == letters
    if not (wanted := labelled(gold)):
        return False
    (position, gold_text), given = wanted, labelled(answer)
    if given is None or (given[1] and given[0] != position):  # an option's text may start like a label: E. coli
        exact = [n for n, option in enumerate(options) if match_text(answer, option)]
        return (exact or [n for n, option in enumerate(options) if match_number(answer, option)]) == [position]
    if given[0] != position or not (text := given[1]):
        return given[0] == position
    if position < len(options) and any(same_option(each, options[position]) for each in (text, text.strip("()"))):
        return True
    if gold_text:
        return same_option(text, gold_text)
    if any(LETTERS.index(letter) < len(options) for letter in re.findall(r"\b(?!A [a-z])[A-Z]\b", text)):
        return False
    others = (plain(option) for n, option in enumerate(options) if n != position)
    return not _ANOTHER.search(text) and not any(
        re.search(rf"(?<!\w){re.escape(o)}(?!\w)", plain(text)) for o in others
    )
