"""Narrows the statement of an answer, such as "She sold **72** clips in all", to the answer itself.

It never sees the gold. A statement that offers rival answers keeps them all, and so matches none of them.
"""

import re
from collections.abc import Callable
from string import ascii_uppercase as LETTERS

from ton_pipeline.answers.choices import labelled, options_in, several_letters
from ton_pipeline.answers.dates import MOMENT
from ton_pipeline.answers.matching import TRUTH
from ton_pipeline.answers.numbers import is_mathematics
from ton_pipeline.answers.quantities import HEDGE, quantity_in
from ton_pipeline.answers.text import plain, unwrapped

MAX_CHARACTERS = 400
EMPHASIS = re.compile(r"(?<![\w*])(\*{1,3}|__|`)(?=[^\s*])([^\n]{1,200}?)(?<=[^\s*])\1(?![\w*])")
YES_OR_NO = re.compile(
    rf"\W*({'|'.join(TRUTH)})\b[*_]*(?:[,.:;!]| [-–—(]|[–—]| (?:because|it|they|you|he|she|we|there)\b|$)",
    re.IGNORECASE,
)
_FORMULA = re.compile(r"\\\((.+?)\\\)|\\\[(.+?)\\\]|(?<!\\)\$\$?((?:(?! [a-z]{3,} )[^$])+?)(?<!\\)\$(?!\d)")
"""Text between LaTeX's delimiters. The signs in "$5 and $6" are none."""
_REASON = re.compile(r"(?<=\S)(?:,? \(?(?:because|since|given that|assuming)|, (?:as|which|whereas|while))\b.*")
_PREMISE = re.compile(
    r"^(?:because|since|given|as|if|after|when)\b.*, (?=\S+ \S)|.*(?:[,;] (?:so|thus|hence)"
    r"|(?<!\bor) so(?! far| that| much| many)) ",
    re.IGNORECASE,
)
"""What leads up to the claim: "Since it has 6 trays, " or "It has 6 trays, so "."""
_REST_OF_CLAUSE = r"(?:(?! (?:is|are|was|were) ).)*?(?:\bbut\b|[,;.] |$)"
"""It does not match where the main verb follows, as in "the number who are not here is 12"."""
_START_OF_CLAUSE = r"(?:^|(?<=[,;.] ))(?:(?![,;.] ).)*?"
_DENIED = re.compile(
    rf"(?:(?<!\bdo )(?<!\bdid )(?<!\bdoes )\b(?:can)?not|\b(?:is|are|was|ca)n't"
    rf"|\brather than|\binstead of)\b{_REST_OF_CLAUSE}",
    re.IGNORECASE,
)
"""Words such as "not 15 but". A "did not" only describes what is counted."""
_REJECTED = re.compile(
    rf"{_START_OF_CLAUSE}\b(?:is|are) (?:wrong|incorrect|not (?:right|correct|the))\b{_REST_OF_CLAUSE}"
    r"|^options? \W*\w\W* is false\b.*",
    re.IGNORECASE,
)
"""A clause such as "B is wrong"."""
_REMARK = re.compile(r", which (?:is|equals|gives|makes|rounds) (.*)")
_UNFINISHED = re.compile(r" (?:minus|plus|times|divided|multiplied|[-+×*/]) |\d\.\.\.")
"""Arithmetic that is yet to be done."""
_ASIDE = re.compile(r"(?<=\w) \((?:in|on|at|of|from|for|as|by|with|which|see|i\.e\.)\W[^()]*\)\.?$")
_COPULA = re.compile(r" (?:is|are|was|were|be|equals|evaluates to)\b:? |(?<=\bit)'s |: ", re.IGNORECASE)
_LETTER = re.compile(r"(?<![\w'’\\])(?!I[ '’](?!is\b)|A (?!(?:is|or|and|to|because)\b)[a-z])([A-Z])(?![\w'’])")
"""A capital that stands alone, and is not the word "I" or the article "A"."""
_CALLED_AN_OPTION = re.compile(r"\b(?:[Oo]ption|[Cc]hoice) \(?([A-Z])\b(?!\)?(?:,| and) \(?[A-Z]\b)")
_FILLER = {"the", "a", "an", "one", "by", "in", "answer", "correct", "right"}


def readings(statement: str, kind: str, question: str) -> list[str]:
    """The ways to read the statement as a short answer, the likeliest first. None of them is another's rival."""
    statement = " ".join(statement.split())
    if not statement or len(statement) > MAX_CHARACTERS:
        return []
    reader = {"number": _exact_and_rounded, "choice": _choice, "text": _text}[kind]
    return list(dict.fromkeys(filter(None, reader(statement, question))))


def without_emphasis(text: str) -> str:
    return re.sub(r"^_(.+)_$", r"\1", EMPHASIS.sub(r"\2", text)).strip("*` ")


def _exact_and_rounded(statement: str, question: str) -> list[str]:
    """`2√3 ≈ 3.46` gives both of its values."""
    exact = _number(re.sub(r"(?:≈|\\approx) ?[\d.]+", "", statement), question)
    return [exact if re.search(r"[\\√π/]", exact) else "", _number(statement, question)]


def _number(statement: str, question: str) -> str:
    if is_mathematics(whole := unwrapped(without_emphasis(statement))):
        return whole.removesuffix(".")
    if re.match(r"\(?[A-Z][.)] ", whole) and not options_in(question):  # it picks from options that it made up
        return ""
    claim = _claim(statement)
    formulas = [formula for formula in _formulas(claim) if is_mathematics(formula)]
    found = _stressed(claim, lambda text: quantity_in(text, question))
    if not found and len(formulas) == 1 and not re.search(r"\d", _FORMULA.sub("", claim)):
        found = formulas[0]
    if not found and len(moments := [each[0] for each in MOMENT.finditer(claim)]) == 1 and moments[0] not in question:
        found = moments[0]
    # The remark holds the answer in "it is 90 minus 44, which is 46", and not in "it is 46, which is 90 minus 44".
    remarks = _REMARK.findall(statement)
    clauses = sorted([claim, *remarks], key=lambda clause: bool(_UNFINISHED.search(clause.rpartition("=")[2])))
    in_words = (quantity_in(_FORMULA.sub(_inside, without_emphasis(each)), question) for each in clauses)
    return found or next(filter(None, in_words), "")


def _choice(statement: str, question: str) -> list[str]:
    whole, options = unwrapped(without_emphasis(statement)), options_in(question)
    if any(plain(whole) == plain(option) for option in options) or several_letters(whole):
        return [whole]
    if (label := labelled(whole)) and not re.search(r"\b(?:not|wrong|incorrect)\b|^is false", label[1]):
        return [whole if HEDGE.search(whole) else _REASON.sub("", whole)]
    claim = _claim(statement)
    found = _stressed(claim, lambda text: _option_in(text, options)) or _option_in(claim, options)
    if found or options:
        return [found or ""]
    return _text(statement, question)  # the labels of a classification have no letters


def _option_in(text: str, options: list[str]) -> str | None:
    """The letter of each option that the text names, by its own text or by its letter."""
    text, letters = _FORMULA.sub(_inside, without_emphasis(text)), set()
    for letter, option in sorted(zip(LETTERS, options, strict=False), key=lambda pair: -len(pair[1])):
        if len(name := plain(option)) > 1 or name.isdigit():
            text, count = re.subn(rf"(?<![\w.]){re.escape(name)}(?!\w|\.\d)", "#", text, flags=re.IGNORECASE)
            letters |= {letter} if count else set()
    letters |= {each for each in _LETTER.findall(text) if each in LETTERS[: len(options) or None]}
    if not HEDGE.search(text):
        letters = set(_CALLED_AN_OPTION.findall(text)) or letters
    return (" or " if HEDGE.search(text) else ", ").join(sorted(letters)) or None


def _text(statement: str, question: str) -> list[str]:
    whole = unwrapped(without_emphasis(statement))
    statement = re.sub(r"`[^`]* [^`]*`(?= \w)", "it", statement)  # code that it quotes from the question
    if found := YES_OR_NO.match(statement):
        has_rival = re.search(r"\b(?:or|and|maybe) (?:yes|no)\W*$|^\w+\W+(?:yes|no)\W*$", whole, re.IGNORECASE)
        return [whole] if has_rival else [found[1], whole]
    claim = _claim(statement)
    if re.search(r"\b(?:or|either|otherwise)\b", claim, re.IGNORECASE):
        return [whole]
    clause = _ASIDE.sub("", unwrapped(without_emphasis(claim))).rstrip(",. ")
    stressed = _stressed(claim, lambda text: None if plain(text) in question.lower() else text) or _stressed(claim, str)
    quoted = [*re.findall(r"[\"“]([^\"“”]+)[\"”]", clause), *_formulas(clause)]
    moments = [each[0] for each in MOMENT.finditer(clause) if each[0] not in question]
    set_apart = [each[0] for each in (quoted, moments) if len(each) == 1]
    return [stressed or "", *set_apart, _new_part(clause, question), clause, whole]


def _new_part(clause: str, question: str) -> str:
    """What the clause adds to the question: "Lima" in "The capital is Lima" and in "Lima is the capital"."""
    *subject, predicate = _COPULA.split(clause)
    if options_in(question):  # the question holds every answer
        return predicate
    known = set(re.findall(r"\w+", question.lower())) | _FILLER

    def trimmed(text: str) -> str:
        words = text.split()
        new = [index for index, word in enumerate(words) if not known.issuperset(re.findall(r"\w+", word.lower()))]
        return " ".join(words[new[0] : new[-1] + 1]) if new else ""

    if not subject:
        return trimmed(clause)
    if len(predicate.split()) > 1 and not trimmed(predicate):
        return " ".join(subject)
    repeats_the_question = question and predicate.lower().partition(" ")[0] in known - _FILLER
    return (trimmed(predicate) or predicate) if repeats_the_question else predicate


def _claim(statement: str) -> str:
    """What the statement asserts, without its reasons and without what it denies."""
    if re.search(r"(?i)[,;(] ?(?:or|otherwise)\b|\bif\b.*\bif\b", statement):  # a rival may follow the reason
        return statement
    for pattern in (_PREMISE, _REASON, _REJECTED, _DENIED):
        statement = pattern.sub("", statement)
    return statement.strip()


def _stressed(claim: str, read: Callable[[str], str | None]) -> str | None:
    """What stands in bold or italics, if only one such thing can be an answer and no rival stands beside it."""
    pieces = (found[2] for found in EMPHASIS.finditer(claim) if not found[2].endswith(":"))
    answers = set(filter(None, map(read, pieces)))
    return answers.pop() if len(answers) == 1 and not HEDGE.search(claim) else None


def _formulas(text: str) -> list[str]:
    return [_inside(found).strip() for found in _FORMULA.finditer(text)]


def _inside(formula: re.Match[str]) -> str:
    return f" {formula[formula.lastindex or 0]} "
