"""The stage `skip_sft`."""

import math
from dataclasses import replace
from typing import Any

from ton_pipeline.example import Example
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.plan import Node
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.stage import Planned, Preview
from ton_pipeline.stages.corpus import CORPUS
from ton_pipeline.stages.inputs import scorer_of, training_run_of
from ton_pipeline.stages.keys import PipelineKeys, Scoring
from ton_pipeline.stages.params import TRIAL_STEPS
from ton_pipeline.stages.pass_rates import pass_rates_of
from ton_pipeline.stages.sft import SftParams, SftStage, corpus_of
from ton_pipeline.thoughts.settings import Dropout
from ton_pipeline.training.settings import SkipSft
from ton_pipeline.training.tables import STEPS, TIMINGS, VALIDATIONS

SHARE_OF_STEPS, SHARE_OF_RATE = 1 / 5, 1 / 5
"""The default steps and learning rate, against those of SFT. A higher rate changes the thoughts despite the KL term."""


class SkipSftParams(SftParams):
    skip_sft: SkipSft
    corpus: Dropout


class SkipSftStage(SftStage):
    """The model after a short second phase of SFT, which teaches the skip and holds the thoughts as they were."""

    version = 2
    tables = (STEPS, TIMINGS, VALIDATIONS)
    preview = Preview(CORPUS, ["thought"], parent="corpus", curves=["loss", "kl"])

    def plan(self, scope: Scope) -> Planned[SftParams] | None:
        keys, first = scope.keys(PipelineKeys), super().plan(scope)
        if not (first and keys.skip_sft and keys.thoughts_first):
            return None
        dropout = Dropout(dropout=keys.corpus.dropout, adaptive=keys.corpus.adaptive)
        params = SkipSftParams(**dict(first.params), skip_sft=keys.skip_sft, corpus=dropout)
        parents = {name: scope.nodes.get(name) for name in ("dataset", "corpus", "pass_rates", "sft")}
        return replace(first, params=params, parents=parents)

    def run(self, job: Job[Any]) -> Metrics:
        from ton_pipeline.thoughts.dropout import dropout_rates
        from ton_pipeline.training.sft.run import train_skip

        params, run = job.params, training_run_of(job)
        targets = corpus_of(job, replace(run, warn=lambda text: None)).targets  # SFT has warned of its rejects
        rates = dropout_rates([target.example_id for target in targets], params.corpus.dropout, pass_rates_of(job))
        own = {
            "steps": params.skip_sft.steps or math.ceil(SHARE_OF_STEPS * job.inputs["sft"].metrics["steps"]),
            "learning_rate": params.skip_sft.learning_rate or SHARE_OF_RATE * params.sft.learning_rate,
        }
        scorer = scorer_of(run.source, params.scoring or Scoring())
        return train_skip(run, params.sft.model_copy(update=own), targets, scorer, rates, params.skip_sft.beta)

    def trial_edits(self, params: SftParams) -> dict[str, Any]:
        return super().trial_edits(params) | {"skip_sft.steps": TRIAL_STEPS}

    def work(self, params: Any, examples: list[Example]) -> float:
        return float(params.skip_sft.steps or SHARE_OF_STEPS * super().work(params, examples))


def model_after_sft(scope: Scope) -> Node | None:
    """The arm's last phase of SFT, if it has any."""
    return scope.nodes.get("skip_sft") or scope.nodes.get("sft")


STAGE = SkipSftStage()
