"""The value of a written number such as `2√{3}`, `\\frac{3\\pi}{4}` or `1 1/2`.

It works in floats on text of bounded length, so it needs no time limit and is safe in threads.
"""

import math
import re

MAX_CHARACTERS = 200
_NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d*)?(?:[eE][-+]?\d+)?|\.\d+"
_TOKEN = re.compile(rf"{_NUMBER}|\\frac|\S")
_SPELLINGS = {
    r"\\[dt]frac": r"\\frac",
    r"\\?sqrt": "√",
    r"\\?pi(?![a-z])": "π",
    r"\\times|\\cdot|[×·]": "*",
    r"\\div|÷": "/",
    r"[−–]": "-",
    r"\*\*": "^",
    r"(?<=\d) ?thousand$": "*10^3",
    r"(?<=\d) ?million$": "*10^6",
    r"(?<=\d) ?billion$": "*10^9",
    r"\\frac\s*(\d)\s*(\d)": r"\\frac{\1}{\2}",
    # A whole number beside a fraction of whole numbers is a mixed number, not a product.
    r"(?<![\d.√^])(\d+)\s*\\frac\s*\{\s*(\d+)\s*\}\s*\{\s*(\d+)\s*\}(?!\s*[√π])": r"(\1+\2/\3)",
    r"(?<![\d.√^])(\d+) +(\d+)/(\d+)": r"(\1+\2/\3)",
}
_HEDGE = re.compile(r"-?[\d.]+ +\(-?[\d.]+\)|\(-?[\d.]+\) +\(?-?[\d.]+\)?|.*\+/?-.*")
"""`5 (1)` offers two answers, and is no product."""
_CLOSING = {"(": ")", "{": "}"}


def value_of(text: str) -> float | None:
    """None unless the whole text is one finite number."""
    if len(text) > MAX_CHARACTERS or _HEDGE.fullmatch(text):
        return None
    for spelling, plain in _SPELLINGS.items():
        text = re.sub(spelling, plain, text)
    parser = _Parser(_TOKEN.findall(text))
    try:
        value = parser.sum()
    except (ValueError, ArithmeticError, RecursionError):
        return None
    return value if not parser.peek() and math.isfinite(value) else None


class _Parser:
    def __init__(self, tokens: list[str]) -> None:
        self.pending = tokens[::-1]

    def peek(self) -> str:
        return self.pending[-1] if self.pending else ""

    def take(self) -> str:
        return self.pending.pop() if self.pending else ""

    def expect(self, token: str) -> None:
        if self.take() != token:
            raise ValueError(token)

    def sum(self) -> float:
        value = self.product()
        while self.peek() in ("+", "-"):
            value += self.product()  # the sign belongs to the next term
        return value

    def product(self) -> float:
        value = self.signed()
        while self.peek() in ("*", "/", "√", "π", "\\frac", *_CLOSING):
            operator = self.take() if self.peek() in ("*", "/") else "*"
            value = value * self.signed() if operator == "*" else value / self.signed()
        return value

    def signed(self) -> float:
        if self.peek() in ("+", "-"):
            return self.signed() if self.take() == "+" else -self.signed()
        value = self.atom()
        if self.peek() == "^":
            self.take()
            return math.pow(value, self.signed())
        return value

    def atom(self) -> float:
        token = self.take()
        if token in _CLOSING:
            value = self.sum()
            self.expect(_CLOSING[token])
            return value
        if token == "\\frac":
            return self.atom() / self.atom()
        if token == "√":
            degree = 2.0
            if self.peek() == "[":
                self.take()
                degree = self.sum()
                self.expect("]")
            return math.pow(self.atom(), 1 / degree)
        return math.pi if token == "π" else float(token.replace(",", ""))
