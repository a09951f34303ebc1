"""Whether a short answer equals a gold, for the kinds `number`, `text` and `choice`."""

import re

from ton_pipeline.answers.choices import match_choice, options_in
from ton_pipeline.answers.dates import is_moment, same_moment
from ton_pipeline.answers.numbers import is_mathematics, match_number
from ton_pipeline.answers.text import match_text, plain, unwrapped

TRUTH = {"yes": True, "true": True, "no": False, "false": False}
_ORDER_MATTERS = re.compile(
    r"(?<!any )\border(?! to)|\b(?:sort|arrange|rank|respectively|sequence|ascending|descending)", re.IGNORECASE
)
_ARTICLE = re.compile(r"^(?:the |an? (?=\w{3,}$))")
_FORMULA = re.compile(r"[\\^=<>≤≥√π±²³*]|[+/,] ?[-\w(]|\d_|\b[a-z] ?-|- ?\d*[a-z]\b|\b\d+[a-z]\b")
"""What shows that a gold of the kind `text` is mathematics, and no code such as `555-1234`."""


def matches(kind: str, answer: str, gold: str, question: str) -> bool:
    if kind == "choice":
        return match_choice(answer, gold, options_in(question))
    given, wanted = (plain(unwrapped(text)) for text in (answer, gold))
    if is_moment(given) and is_moment(wanted):
        return given == wanted or same_moment(given, wanted, question)
    if kind == "text" and (match_text(answer, gold) or _same_words(given, wanted, question)):
        return True
    if kind == "text" and not (_FORMULA.search(unwrapped(gold)) and is_mathematics(gold)):
        return False  # as text, `007` is a code and not a number
    return match_number(answer, gold, ordered=bool(_ORDER_MATTERS.search(question)))


def _same_words(answer: str, gold: str, question: str) -> bool:
    """Equal but for a leading article, the commas of a list and spaces beside punctuation. `yes` equals `true`."""
    if answer in TRUTH and gold in TRUTH:
        return TRUTH[answer] == TRUTH[gold]
    if not options_in(question):  # there "A" is a letter
        answer, gold = _ARTICLE.sub("", answer), _ARTICLE.sub("", gold)
    given, wanted = (re.findall(r"\w+|[^\w\s,]", text) for text in (answer, gold))
    return bool(wanted) and given == wanted
