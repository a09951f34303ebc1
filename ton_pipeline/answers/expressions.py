"""Compares two mathematical expressions in lower case, such as `2√{3}` and `\\sqrt{12}`.

Plain decimals and fractions are compared here. Anything else is rewritten as LaTeX for math-verify, which never sees
prose, a command that is not listed below, or a number too large to calculate.
"""

import math
import re
from fractions import Fraction

from ton_pipeline.answers import math_process

MAX_CHARACTERS = 200
MAX_DEPTH = 8
_FUNCTIONS = "sqrt|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp"
_COMMANDS = re.compile(
    rf"\\(?:{_FUNCTIONS}|frac|binom|cdot|pi|infty|cup|cap|setminus|emptyset|in|leq?|geq?|neq?|[lr](?:floor|ceil)"
    r"|alpha|beta|gamma|delta|epsilon|theta|lambda|mu|rho|sigma|tau|phi|omega|(?:begin|end)\{[pb]matrix\})(?![a-z])"
)
_SPELLINGS = {
    r"\\[dtc](frac|binom)": r"\\\1",
    r"\\times|\\cdot|[×·⋅]|(?<=\d) x (?=\d)": "*",
    r"log_(\d+)": r"log_{\1}",
    r"\\div|÷": "/",
    r"[−–]": "-",
    r"\*\*": "^",
    "π": r"\\pi ",
    "θ": r"\\theta ",
    "∞|\\binf(?:inity)?\\b": r"\\infty ",
    "∪|(?<=[)\\]]) ?u ?(?=[(\\[])": r"\\cup ",
    "≤|<=": r"\\le ",
    "≥|>=": r"\\ge ",
    "√": r"\\sqrt",
    rf"(?<![\\a-z])({_FUNCTIONS}|pi)(?![a-z])": r"\\\1",
    r"(?<=\d) ?thousand$": "*10^3",
    r"(?<=\d) ?million$": "*10^6",
    r"(?<=\d) ?billion$": "*10^9",
    r"(?<=\d)e([-+]?\d+)": r"*10^{\1}",
    r"(?<!\d)\.(?=\d)": "0.",
    r"(?<![\d.])0+(?=\d)": "",
    r"(\\sqrt(?:\[\d+\])?|\^) ?(?:\(([^()]*)\)|(-?\d+(?:\.\d+)?|[a-z]))": r"\1{\2\3}",
    r"\\sqrt ?\(((?:[^()]|\([^()]*\))*)\)": r"\\sqrt{\1}",
    r"\\frac ?(\d)": r"\\frac{\1}",
    r"(\\frac ?\{[^{}]*\}) ?(\d)": r"\1{\2}",
    # A whole number beside a fraction of whole numbers is a mixed number, not a product.
    r"(?<![\d.])(\d+) ?\\frac ?\{ ?(\d+) ?\} ?\{ ?(\d+) ?\}(?! ?(?:\\sqrt|\\pi|[a-z]))": r"(\1+\2/\3)",
    r"(?<![\d.])(\d+) (\d+)/(\d+)": r"(\1+\2/\3)",
    # The library's parser takes any other product of two numbers for a mixed number.
    r"(?<=[\d)])(?= ?\()|(?<=\))(?= ?\d)": "*",
}
_THOUSANDS = re.compile(r"(?<![\d.])\d{1,3}(?:,\d{3})+(?!\d)")
_TOO_LARGE = re.compile(r"\^[{(\- ]*(?:\d{5}|[\d.]+[)} ]*[\^!])|\d{4}[)} ]*!|![)} ]*!")
"""A tower of powers, a long exponent or a large factorial."""
_NOT_ONE_EXPRESSION = re.compile(r"[a-z]{4}|\b(?:or|and|not|is|to|the|of)\b|[\d.] +[\d.]|\.\d*\.|\+/?-")
"""Words, or numbers side by side."""
_RIVALS = re.compile(r"-?[\d.]+ +\(-?[\d.]+\)|\(-?[\d.]+\) +\(?-?[\d.]+\)?")
"""`5 (1)` offers two answers, and is no product."""
_RATIONAL = re.compile(r"([-+]?) ?(?:(\d+(?:\.\d+)?)|(\d+) ?/ ?([1-9]\d*)|\\frac\{(\d+)\}\{([1-9]\d*)\})")
_OPERAND = r"[-+]*(?:\\frac|\\sqrt(?:\[\d+\])?|[-+])*(?:\d+(?:\.\d+)?|\\pi)"
_ARITHMETIC = re.compile(rf"(?>{_OPERAND})(?>[*/^]?{_OPERAND})*")


def same_expression(answer: str, gold: str) -> bool:
    given, wanted = as_latex(answer), as_latex(gold)
    if given is None or wanted is None or (is_arithmetic(gold) and _has_variable(given)):
        return False
    if (value := _rational(given)) is not None and (gold_value := _rational(wanted)) is not None:
        # A fraction may be written out to the precision of a float. Two decimals must be equal, however long.
        decimals = [bool(re.fullmatch(r"[-+ \d.]+", text)) for text in (given, wanted)]
        written_out = sum(decimals) == 1 and "." in given + wanted
        return math.isclose(value, gold_value, rel_tol=1e-12) if written_out else value == gold_value
    return bool(math_process.compare("strict", _with_imaginary_unit(given), _with_imaginary_unit(wanted)))


def as_latex(text: str) -> str | None:
    """The text in the LaTeX that the library reads. None unless it is one expression that is safe to calculate."""
    if len(text) > MAX_CHARACTERS or _RIVALS.fullmatch(text):
        return None
    if not re.search(r"∪|\\cup", text):  # there a comma stands between the ends of an interval
        text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)
    for spelling, latex in _SPELLINGS.items():
        text = re.sub(spelling, latex, text)
    rest = _COMMANDS.sub("#", text)
    if not re.fullmatch(r"(?:[-+*/^=<>!|_&,.()\[\]{}# 0-9a-z]|\\[\\{}])+", rest) or "#" in text:
        return None
    is_word = re.fullmatch(r"[a-z ]{2,}", rest)
    if is_word or _NOT_ONE_EXPRESSION.search(rest) or _TOO_LARGE.search(text) or not _brackets_close(text):
        return None
    return text.strip()


def is_arithmetic(text: str) -> bool:
    """Whether it is made of numbers, π, roots and the four operations alone."""
    if re.fullmatch(r"-?[0-9]+(?:\.[0-9]+)?", text):
        return True
    latex = as_latex(text)
    return bool(latex and _ARITHMETIC.fullmatch(re.sub(r"[(){} ]", "", latex.replace("}{", "/"))))


def _rational(latex: str) -> Fraction | None:
    if not (found := _RATIONAL.fullmatch(latex)):
        return None
    sign, *parts = found.groups()
    return Fraction(sign + "/".join(filter(None, parts)))


def _has_variable(latex: str) -> bool:
    return bool(re.search(r"[a-df-hj-z]", _COMMANDS.sub("", latex)))


def _with_imaginary_unit(latex: str) -> str:
    return re.sub(rf"{_COMMANDS.pattern}|i", lambda found: "I" if found[0] == "i" else found[0], latex)


def _brackets_close(text: str) -> bool:
    """Any bracket closes any other, as in the interval `[1, 2)`."""
    depth = 0
    for bracket in re.findall(r"[()\[\]{}]", text):
        depth += 1 if bracket in "([{" else -1
        if not 0 <= depth <= MAX_DEPTH:
            return False
    return depth == 0
