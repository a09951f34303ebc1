"""The declaration of the corpus stage."""

import math

from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.params import Params
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.stage import Planned, Preview, Quality, Stage
from ton_pipeline.runtime.store.artifacts import Artifact
from ton_pipeline.runtime.store.tables import FLAG, TEXT, Table
from ton_pipeline.thoughts.dropout_keys import CorpusKeys, Dropout

CORPUS = Table("corpus", {"example_id": TEXT, "thought": TEXT, "dropped": FLAG})


class CorpusParams(Params):
    corpus: Dropout
    seed: int


class CorpusStage(Stage[CorpusParams]):
    """The SFT corpus, in which thought dropout has turned some thoughts into skips."""

    keys = CorpusKeys
    tables = (CORPUS,)
    preview = Preview(CORPUS, ["thought", "dropped"])
    quality_check = "realised_dropout", "The share of skips is within three standard errors of `corpus.dropout`."

    def plan(self, scope: Scope) -> Planned[CorpusParams] | None:
        if "thoughts" not in scope.nodes:
            return None
        corpus = scope.keys(CorpusKeys).corpus
        params = CorpusParams(corpus=Dropout(dropout=corpus.dropout, adaptive=corpus.adaptive), seed=scope.seed)
        return Planned(params, {name: scope.nodes.get(name) for name in ("thoughts", "pass_rates")})

    def quality(self, params: CorpusParams, artifact: Artifact) -> Quality:
        asked, realised = params.corpus.dropout, artifact.metrics["skip_rate"]
        margin = 3 * math.sqrt(asked * (1 - asked) / artifact.metrics["examples"])
        return Quality(abs(realised - asked) <= margin, {"asked": asked, "realised": realised})

    def run(self, job: Job[CorpusParams]) -> Metrics:
        from ton_pipeline.thoughts.dropout import run

        return run(job)


STAGE = CorpusStage()
