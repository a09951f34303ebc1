"""The stage `thoughts`."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ton_pipeline.data.examples import training_examples
from ton_pipeline.data.schema import REJECTS
from ton_pipeline.example import Example
from ton_pipeline.hashing import digest
from ton_pipeline.project import Project
from ton_pipeline.runtime.footprint import Footprint
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.params import THINK_BLOCK, Json, ModelParams, PointFormat, edited
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.stage import Planned, Preview, Stage
from ton_pipeline.runtime.store.artifacts import Artifact, Store
from ton_pipeline.runtime.store.files import write_json
from ton_pipeline.runtime.store.tables import TEXT, Table
from ton_pipeline.stages.inputs import examples_of, runner_of
from ton_pipeline.stages.keys import PipelineKeys, Scoring
from ton_pipeline.stages.params import engine_for_sampling
from ton_pipeline.stages.scorer import scorer_calls
from ton_pipeline.thoughts.settings import Thoughts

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
    scoring: Scoring
    """For `thoughts.verify`, and for the samples of a model that already thinks."""

    @property
    def engine(self) -> str:
        return self.thoughts.engine


class ThoughtsStage(Stage[ThoughtsParams]):
    """A thought for each training example. Where the source has none, the base model writes one from the answer."""

    level = "arm"
    keys = PipelineKeys
    tables = (THOUGHTS, REJECTS)
    preview = Preview(THOUGHTS, ["thought", "origin"])

    def plan(self, scope: Scope) -> Planned[ThoughtsParams] | None:
        if not scope.keys(PipelineKeys).sft:
            return None
        params = _params(scope)
        return Planned(
            params,
            {"dataset": scope.nodes["dataset"]},
            [params.thoughts.template, *scorer_calls(scope)],
            shared=params.as_json() == _params(scope.without_overrides()).as_json(),
        )

    def essential(self, parameters: Json) -> Json:
        """All but the scoring, which most thoughts never meet."""
        template = parameters.get("code", {}).get(parameters["thoughts"]["template"])
        return parameters | {"scoring": None, "code": template}

    def still_holds(self, project: Project, stored: Artifact, parents: Mapping[str, Artifact]) -> bool:
        return not _were_scored(project, stored)

    def run(self, job: Job[ThoughtsParams]) -> Metrics:
        from ton_pipeline.thoughts.writing import check_losses, thoughts_for

        settings, runner, examples = job.params.thoughts, runner_of(job), training_examples(examples_of(job))
        engine = "server" if settings.teacher else str(runner.source.engine)
        cache = job.project.cache / "thoughts" / digest(edited(job.params, {"thoughts.max_rejected": 0}).keyed())
        records = thoughts_for(runner, examples, settings, job.params.scoring.tolerance, cache, SHARD[engine])
        check_losses(records, settings, job.warn)
        kept = [record for record in records if not record["fault"]]
        rejects = [{"source_row": r["example_id"], "reason": f"thought {r['fault']}"} for r in records if r["fault"]]
        THOUGHTS.write(job.out, kept)
        REJECTS.write(job.out, rejects)
        generated = sum(record["origin"] == "reverse" for record in kept)
        metrics = {"thoughts": len(kept), "by_reverse_thinking": generated, "rejected": len(rejects), "engine": engine}
        if styles := Counter(record["style"] for record in kept if record["origin"] == "own"):
            write_json(job.out / STYLE, styles.most_common(1)[0][0])
            metrics["own_samples"] = styles.total()
        return metrics

    def footprint(self, params: ThoughtsParams) -> Footprint:
        return Footprint("thoughts", SHARD["transformers"], (params.thoughts.max_tokens,), params.thoughts.max_tokens)

    def trial_edits(self, params: ThoughtsParams) -> dict[str, Any]:
        return {"thoughts.max_rejected": 1}

    def work(self, params: ThoughtsParams, examples: list[Example]) -> float:
        return sum(each.split == "train" and not (each.thought and params.thoughts.supplied) for each in examples)


def _were_scored(project: Project, stored: Artifact) -> bool:
    """Whether the scorer picked any of the thoughts: by verifying them, or among a thinking model's own samples."""
    metrics, parameters = stored.metrics, stored.parameters
    if "own_samples" in metrics:
        return True
    if not metrics["by_reverse_thinking"] + metrics["rejected"]:
        return False
    # Where no sample of a thinking model was right, only a later stage has recorded that it is one.
    trained = (sft for sft in Store(project.store).outputs_of("sft") if sft.parameters["model"] == parameters["model"])
    return parameters["thoughts"]["verify"] or any(THINK_BLOCK in sft.metrics for sft in trained)


def _params(scope: Scope) -> ThoughtsParams:
    thoughts = scope.keys(PipelineKeys).thoughts
    if thoughts.teacher:
        engine = scope.engine("thoughts", "server")
    else:
        engine = engine_for_sampling(scope, "thoughts", thoughts.engine, thoughts.temperature)
    return ThoughtsParams(
        **scope.model(),
        prompt=PointFormat.of(scope.settings.prompt),
        thoughts=thoughts.model_copy(update={"engine": engine}),
        scoring=scope.keys(PipelineKeys).scoring,
    )


STAGE = ThoughtsStage()
