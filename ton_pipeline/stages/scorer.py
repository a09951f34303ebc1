"""How the scorer enters the keys of the stages that call it, and which stored training outlives a change of it."""

from ton_pipeline.answers.scoring import SPATIAL, VERSION, Scorer
from ton_pipeline.data.examples import read_examples
from ton_pipeline.hashing import digest
from ton_pipeline.project import Project
from ton_pipeline.runtime.params import THINK_BLOCK, Json
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.stage import SharedCode
from ton_pipeline.runtime.store.artifacts import Artifact
from ton_pipeline.runtime.store.files import read_json, write_memo
from ton_pipeline.stages.dataset import kinds_of
from ton_pipeline.training.tables import ROLLOUTS

SCORER = SharedCode("the scorer", VERSION)


def scorer_calls(scope: Scope) -> list[str | SharedCode]:
    """For `Planned.calls` of a stage that scores: our scorer, and the user's own kinds of answer."""
    return [SCORER, *kinds_of(scope)]


def without_scorer(parameters: Json) -> Json:
    code = {name: content for name, content in parameters.get("code", {}).items() if name != SCORER.name}
    return parameters | {"code": code}


def rewards_hold(project: Project, dataset: Artifact, grpo: Artifact) -> bool:
    """Whether today's scorer grades every stored rollout as training did. Training again would then repeat that run."""
    memo = project.cache / "regraded" / f"{digest(grpo.key, grpo.content, SCORER.version)}.json"
    if (holds := read_json(memo)) is None:
        write_memo(memo, holds := _graded_alike(project, dataset, grpo))
    return bool(holds)


def _graded_alike(project: Project, dataset: Artifact, grpo: Artifact) -> bool:
    examples = {example.example_id: example for example in read_examples(project, dataset)}
    scorer = Scorer(project, native=THINK_BLOCK in grpo.metrics)
    for rollout in ROLLOUTS.read(grpo):
        example = examples[rollout["example_id"]]
        if example.kind in SPATIAL:  # grading a point needs the model's frame, which a rollout does not record
            continue
        completion, match = scorer.score(
            example.kind, rollout["completion"], example.answer, question=example.question, bare_answers=False
        )
        if (match.correct, completion.format_ok) != (rollout["correct"], rollout["format_ok"]):
            return False
    return True
