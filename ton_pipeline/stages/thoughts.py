"""The declaration of the thoughts stage."""

from typing import Any

from ton_pipeline.data.schema import REJECTS
from ton_pipeline.example import Example
from ton_pipeline.runtime.footprint import Footprint
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.params import ModelParams, PointFormat
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.stage import Planned, Preview, Stage
from ton_pipeline.runtime.store.tables import TEXT, Table
from ton_pipeline.stages.dataset import kinds_of
from ton_pipeline.stages.scores_keys import ScoresKeys, Scoring
from ton_pipeline.thoughts.settings import Thoughts, ThoughtsKeys
from ton_pipeline.training.settings import SftKeys

THOUGHTS = Table(
    "thoughts",
    {"example_id": TEXT, "thought": TEXT, "origin": TEXT},
    name="thoughts",
    description="The thought of each training example, before dropout.",
    labels=["experiment", "arm"],
)
STYLE = "answer_style.json"
"""How a model that already thinks gives most of its answers. SFT teaches it no other way."""
SHARD = {"vllm": 512, "server": 128, "transformers": 32}


class ThoughtsParams(ModelParams):
    thoughts: Thoughts
    scoring: Scoring | None = None
    """Where thoughts are verified."""

    @property
    def engine(self) -> str:
        return self.thoughts.engine


class ThoughtsStage(Stage[ThoughtsParams]):
    """A thought for each training example. Where the source has none, the base model writes one from the answer."""

    level = "arm"
    keys = ThoughtsKeys
    tables = (THOUGHTS, REJECTS)
    preview = Preview(THOUGHTS, ["thought", "origin"])

    def plan(self, scope: Scope) -> Planned[ThoughtsParams] | None:
        if not scope.keys(SftKeys).sft:
            return None
        params = _params(scope)
        return Planned(
            params,
            {"dataset": scope.nodes["dataset"]},
            [params.thoughts.template, *(kinds_of(scope) if params.thoughts.verify else [])],
            shared=params.as_json() == _params(scope.without_overrides()).as_json(),
        )

    def footprint(self, params: ThoughtsParams) -> Footprint:
        return Footprint("thoughts", SHARD["transformers"], (params.thoughts.max_tokens,), params.thoughts.max_tokens)

    def trial_edits(self, params: ThoughtsParams) -> dict[str, Any]:
        return {"thoughts.max_rejected": 1}

    def work(self, params: ThoughtsParams, examples: list[Example]) -> float:
        return sum(each.split == "train" and not (each.thought and params.thoughts.supplied) for each in examples)


def _params(scope: Scope) -> ThoughtsParams:
    thoughts = scope.keys(ThoughtsKeys).thoughts
    engine = scope.engine("thoughts", "server" if thoughts.teacher else thoughts.engine)
    return ThoughtsParams(
        **scope.model(),
        prompt=PointFormat.of(scope.settings.prompt),
        thoughts=thoughts.model_copy(update={"engine": engine}),
        scoring=scope.keys(ScoresKeys).scoring if thoughts.verify else None,
    )

    def run(self, job: Job[ThoughtsParams]) -> Metrics:
        from ton_pipeline.thoughts.writing import run

        return run(job)


STAGE = ThoughtsStage()
