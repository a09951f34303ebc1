"""The stage `scores`."""

from statistics import fmean
from typing import get_args

from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.project import Project
from ton_pipeline.runtime.experiment.loading import Experiment
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.params import THINK_BLOCK, Params
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.stage import Planned, Preview, Quality, Stage
from ton_pipeline.runtime.store.artifacts import Artifact
from ton_pipeline.runtime.store.tables import FLAG, REAL, TEXT, Record, Table
from ton_pipeline.stages.baseline import with_baseline
from ton_pipeline.stages.checks import WELL_FORMED, well_formed
from ton_pipeline.stages.inputs import examples_of
from ton_pipeline.stages.keys import Checkpoint, PipelineKeys, Scoring
from ton_pipeline.stages.predictions import COMPLETION_KEY, COMPLETIONS, TOKEN_COUNTS
from ton_pipeline.stages.scorer import scorer_calls

SCORES = Table(
    "scores",
    {
        **COMPLETION_KEY,
        "completion": TEXT,
        **dict.fromkeys(("format_ok", "correct", "correct_paper", "correct_type", "skipped", "truncated"), FLAG),
        **TOKEN_COUNTS,
        "p_skip": REAL,
        "predicted_answer": TEXT,
        "stopped": FLAG,
        "elicited": FLAG,
    },
    name="predictions",
    description="Each checkpoint's completion for each held-out example and mode, scored.",
)


class ScoresParams(Params):
    scoring: Scoring


class ScoresStage(Stage[ScoresParams]):
    """The completions, scored for correctness, format and skipping."""

    keys = PipelineKeys
    tables = (SCORES,)
    preview = Preview(SCORES, ["checkpoint", "mode", "completion", "correct"])
    quality_check = WELL_FORMED

    def with_needed_arms(self, project: Project, experiment: Experiment) -> Experiment:
        return with_baseline(project, experiment)

    def plan(self, scope: Scope) -> Planned[ScoresParams]:
        parents = {name: scope.nodes[name] for name in ("dataset", "predictions")}
        return Planned(ScoresParams(scoring=scope.keys(PipelineKeys).scoring), parents, scorer_calls(scope))

    def quality(self, params: ScoresParams, artifact: Artifact) -> Quality:
        return well_formed(artifact)

    def run(self, job: Job[ScoresParams]) -> Metrics:
        from ton_pipeline.answers.grading import grade

        predictions, examples = job.inputs["predictions"], {each.example_id: each for each in examples_of(job)}
        scorer = Scorer(job.project, job.params.scoring.tolerance, native=THINK_BLOCK in predictions.metrics)
        records = COMPLETIONS.read(predictions)
        timeouts = grade(records, examples, scorer, lambda done: job.progress("completions", done, len(records)))
        SCORES.write(job.out, records)
        return {**_headline(records), "paper_style_timeouts": timeouts}


def _headline(records: list[Record]) -> Metrics:
    """The last checkpoint, choosing for itself on the test split, or the nearest thing to that."""

    def rank(record: Record) -> tuple[int, bool, bool, str, str]:
        stage = get_args(Checkpoint).index(record["checkpoint"])
        return stage, record["mode"] == "auto", record["split"] == "test", record["mode"], record["split"]

    best = max(map(rank, records))
    rows = [record for record in records if rank(record) == best]
    graded = [row["correct"] for row in rows if row["correct"] is not None]
    means = {"skip_rate": "skipped", "format_rate": "format_ok", "mean_tokens": "completion_tokens"}
    return {
        **{name: rows[0][name] for name in ("checkpoint", "split", "mode")},
        "examples": len(rows),
        **({"accuracy": fmean(graded)} if graded else {}),
        **{name: fmean(row[column] for row in rows) for name, column in means.items()},
    }


STAGE = ScoresStage()
