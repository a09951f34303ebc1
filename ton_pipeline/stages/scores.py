"""The declaration of the scores stage."""

from ton_pipeline.project import Project
from ton_pipeline.runtime.experiment.loading import Experiment
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.params import Params
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.stage import Planned, Preview, Quality, Stage
from ton_pipeline.runtime.store.artifacts import Artifact
from ton_pipeline.runtime.store.tables import FLAG, REAL, TEXT, Table
from ton_pipeline.stages.baseline import with_baseline
from ton_pipeline.stages.checks import WELL_FORMED, well_formed
from ton_pipeline.stages.dataset import kinds_of
from ton_pipeline.stages.predictions import COMPLETION_KEY, TOKEN_COUNTS
from ton_pipeline.stages.scores_keys import ScoresKeys, Scoring


def _with_answers(artifact: Artifact) -> str:
    """Release 0.1 stored scores without their parsed answer."""
    if "predicted_answer" in SCORES.open(artifact).schema_arrow.names:
        return f"FROM {SCORES.scan(artifact)}"
    answer = r"regexp_extract(completion, '(?s)<(?:answer|action)>\s*(.*?)\s*</a', 1)"
    return f"SELECT *, if(format_ok, {answer}, NULL) AS predicted_answer FROM {SCORES.scan(artifact)}"


SCORES: Table = Table(
    "scores",
    {
        **COMPLETION_KEY,
        "completion": TEXT,
        **dict.fromkeys(("format_ok", "correct", "correct_paper", "correct_type", "skipped", "truncated"), FLAG),
        **TOKEN_COUNTS,
        "p_skip": REAL,
        "predicted_answer": TEXT,
    },
    name="predictions",
    description="Each checkpoint's greedy completion for each held-out example and mode, scored.",
    select=_with_answers,
)


class ScoresParams(Params):
    scoring: Scoring


class ScoresStage(Stage[ScoresParams]):
    """The completions, scored for correctness, format and skipping."""

    keys = ScoresKeys
    tables = (SCORES,)
    preview = Preview(SCORES, ["checkpoint", "mode", "completion", "correct"])
    quality_check = WELL_FORMED

    def with_needed_arms(self, project: Project, experiment: Experiment) -> Experiment:
        return with_baseline(project, experiment)

    def plan(self, scope: Scope) -> Planned[ScoresParams]:
        parents = {name: scope.nodes[name] for name in ("dataset", "predictions")}
        return Planned(ScoresParams(scoring=scope.keys(ScoresKeys).scoring), parents, kinds_of(scope))

    def quality(self, params: ScoresParams, artifact: Artifact) -> Quality:
        return well_formed(artifact)

    def run(self, job: Job[ScoresParams]) -> Metrics:
        from ton_pipeline.stages.scores_run import run

        return run(job)


STAGE = ScoresStage()
