"""Scores an evaluation's completions, strictly and as the paper's scripts do."""

from collections.abc import Callable, Mapping
from typing import Any

from ton_pipeline.answers.paper_style import PaperScorer
from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.example import Example

Record = dict[str, Any]


def grade(
    records: list[Record], examples: Mapping[str, Example], scorer: Scorer, progress: Callable[[int], None]
) -> int:
    """Adds its scores to each completion's record, and returns how often the paper's scorer ran out of time."""
    with PaperScorer() as paper:
        for done, record in enumerate(records, 1):
            example, frame = examples[record["example_id"]], tuple(record["frame"])
            completion, match = scorer.score(
                example.kind, record["completion"], example.answer, frame, example.question
            )
            # Without a closing tag, an answer that was cut off may be only the start of one.
            cut_short = record["truncated"] and (completion.bare or scorer.native)
            record |= {
                "predicted_answer": completion.text.strip() if completion.bare else completion.answer,
                "format_ok": completion.format_ok,
                "skipped": completion.skipped,
                "correct": match.correct and not cut_short,
                "correct_type": match.correct_type,
                "correct_paper": paper.correct(example.kind, completion, example.answer, frame, match),
            }
            if done % 100 == 0 or done == len(records):
                progress(done)
    return paper.timeouts
