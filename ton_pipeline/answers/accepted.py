"""A gold with several accepted answers is a JSON list of texts. Its first is the one that the model is taught."""

import json
from collections.abc import Sequence


def write_gold(answers: Sequence[str]) -> str:
    return answers[0] if len(answers) == 1 else json.dumps(list(answers), ensure_ascii=False)


def accepted(gold: str) -> list[str]:
    if gold.startswith('["'):
        try:
            answers = json.loads(gold)
        except (ValueError, RecursionError):
            return [gold]
        if all(isinstance(answer, str) for answer in answers):
            return list(answers)
    return [gold]
