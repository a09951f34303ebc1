"""Which kind of answer a question asks for, for a model that was trained on several."""

import math
import re
from collections import Counter
from collections.abc import Iterable

from ton_pipeline.answers.choices import options_in
from ton_pipeline.example import Example

WORDS = 100
Cues = dict[str, dict[str, float]]
"""For each kind, the share of its questions that have each of its commonest cues."""


def cues_of(examples: Iterable[Example]) -> Cues:
    counts: dict[str, Counter[str]] = {}
    for example in examples:
        counts.setdefault(example.kind, Counter()).update(["", *sorted(_cues(example.question))])
    return {
        kind: {cue: round(n / each[""], 4) for cue, n in each.most_common(WORDS) if cue}
        for kind, each in counts.items()
    }


def likeliest(question: str, cues: Cues) -> str:
    """By naive Bayes. Lettered options decide by themselves."""
    if "choice" in cues and options_in(question):
        return "choice"
    own = _cues(question)

    def score(kind: str) -> float:
        lacks_options = cues[kind].get("A.", 0) > 0.9
        return sum(math.log(cues[kind].get(cue, 0) + 1e-3) for cue in own) - 1e6 * lacks_options

    return max(cues, key=score)


def _cues(question: str) -> set[str]:
    return {*re.findall(r"[^\W\d]+", question.casefold()), *["A."] * bool(options_in(question))}
