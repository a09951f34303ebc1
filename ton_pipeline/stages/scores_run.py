"""The scores stage: parses and scores the completions, with no model."""

from statistics import fmean

from ton_pipeline.answers.paper_style import PaperScorer
from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.data.examples import read_examples
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.params import THINK_BLOCK
from ton_pipeline.runtime.store.tables import Record
from ton_pipeline.stages.predictions import COMPLETIONS
from ton_pipeline.stages.scores import SCORES, ScoresParams


def run(job: Job[ScoresParams]) -> Metrics:
    examples = {example.example_id: example for example in read_examples(job.project, job.inputs["dataset"])}
    scorer = Scorer(job.project, job.params.scoring.tolerance, native=THINK_BLOCK in job.inputs["predictions"].metrics)
    records = COMPLETIONS.read(job.inputs["predictions"])
    with PaperScorer() as paper:
        for done, record in enumerate(records, 1):
            example, frame = examples[record["example_id"]], tuple(record["frame"])
            completion, match = scorer.score(
                example.kind, record["completion"], example.answer, frame, example.question
            )
            record |= {
                "predicted_answer": completion.text.strip() if completion.bare else completion.answer,
                "format_ok": completion.format_ok,
                "skipped": completion.skipped,
                # A bare answer that was cut off is only the start of one.
                "correct": match.correct and not (record["truncated"] and (completion.bare or scorer.native)),
                "correct_type": match.correct_type,
                "correct_paper": paper.correct(example.kind, completion, example.answer, frame, match),
            }
            if done % 100 == 0 or done == len(records):
                job.progress("completions", done, len(records))
    SCORES.write(job.out, records)
    return {**_headline(records), "paper_style_timeouts": paper.timeouts}


def _headline(records: list[Record]) -> Metrics:
    """The last checkpoint, choosing for itself on the test split, or the nearest thing to that."""

    def rank(record: Record) -> tuple[int, bool, bool, str, str]:
        stage = ("base", "sft", "grpo").index(record["checkpoint"])
        return stage, record["mode"] == "auto", record["split"] == "test", record["mode"], record["split"]

    best = max(map(rank, records))
    rows = [record for record in records if rank(record) == best]
    means = {
        "accuracy": "correct",
        "skip_rate": "skipped",
        "format_rate": "format_ok",
        "mean_tokens": "completion_tokens",
    }
    return {
        **{name: rows[0][name] for name in ("checkpoint", "split", "mode")},
        "examples": len(rows),
        **{name: fmean(row[column] for row in rows) for name, column in means.items()},
    }
