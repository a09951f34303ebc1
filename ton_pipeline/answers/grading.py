"""Scores an evaluation's completions, strictly and as the paper's scripts do."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from ton_pipeline.answers.agreement import short_answer
from ton_pipeline.answers.paper_style import PaperScorer
from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.example import Example

Record = dict[str, Any]


def grade(
    records: list[Record], examples: Mapping[str, Example], scorer: Scorer, progress: Callable[[int], None]
) -> int:
    """Adds its scores to each completion's record, and returns how often the paper's scorer ran out of time."""
    paper = PaperScorer()
    for done, record in enumerate(records, 1):
        record |= _scores(record, examples[record["example_id"]], scorer, paper)
        if done % 100 == 0 or done == len(records):
            progress(done)
    return paper.timeouts


def _scores(record: Record, example: Example, scorer: Scorer, paper: PaperScorer) -> Record:
    """A row with no gold is neither right nor wrong. It keeps its answer, to be compared with the baseline's."""
    text, frame, kind, gold = record["completion"], tuple(record["frame"]), example.kind, example.answer
    completion, match = scorer.score(kind, text, gold, frame, example.question)
    answer = completion.answer if gold else short_answer(text, example.question)
    # Without a closing tag, an answer that was cut off may be only the start of one.
    cut_short = record["truncated"] and (scorer.native or not re.search("</answer>|</action>", text))
    if elicited := bool(record.get("elicited_answer")) and not cut_short:
        answer = record["elicited_answer"]
        match = scorer.match(kind, answer, gold, frame, example.question)
    scores = {
        "predicted_answer": None if cut_short else answer,
        "format_ok": completion.format_ok,
        "skipped": completion.skipped,
        "stopped": bool(record.get("stopped")),
        "elicited": elicited,
    }
    if not gold:
        return scores | dict.fromkeys(("correct", "correct_type", "correct_paper"))
    return scores | {
        "correct": match.correct and not cut_short,
        "correct_type": match.correct_type,
        "correct_paper": paper.correct(kind, completion, gold, frame, match),
    }
