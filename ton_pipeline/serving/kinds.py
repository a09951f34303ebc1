"""Which kind of answer a question asks for, for a model that was trained on several.

The export's chat template applies the same rule, so the rule uses only what every Jinja engine has: no regular
expressions, and whole numbers.
"""

import math
import string
from collections import Counter
from collections.abc import Collection, Iterable

from ton_pipeline.example import Example

WORDS = 100
SEPARATORS = string.punctuation + string.digits
OPTION_MARKS = [[style.format(letter) for letter in "AB"] for style in ("{}.", "{})", "({})", "{}:")]
UNSEEN = 1e-3
"""The share of a kind's questions that is assumed for a word that none of them has."""
Cues = dict[str, dict[str, int]]
"""For each kind that can be asked without options, the weight of each of its commonest words."""


def cues_of(examples: Iterable[Example]) -> Cues:
    """Naive Bayes: a weight is 100 times the logarithm of how much likelier the word is than an unseen one."""
    questions: dict[str, list[str]] = {}
    for example in examples:
        questions.setdefault(example.kind, []).append(example.question)
    cues = {}
    for kind, own in questions.items():
        if kind != "choice" or sum(map(has_options, own)) <= 0.9 * len(own):
            counts = Counter(word for question in own for word in sorted(_words(question))).most_common(WORDS)
            cues[kind] = {word: round(100 * math.log(1 + n / len(own) / UNSEEN)) for word, n in counts}
    return cues


def likeliest(question: str, kinds: Collection[str], cues: Cues) -> str:
    if "choice" in kinds and has_options(question):
        return "choice"
    words = _words(question)
    return max(cues or kinds, key=lambda kind: sum(cues.get(kind, {}).get(word, 0) for word in words))


def has_options(question: str) -> bool:
    return any(set(marks) <= set(question.split()) for marks in OPTION_MARKS)


def _words(question: str) -> set[str]:
    return set(question.lower().translate(dict.fromkeys(map(ord, SEPARATORS), " ")).split())
