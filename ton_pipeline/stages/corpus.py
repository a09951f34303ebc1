"""The stage `corpus`."""

import math
import shutil

from ton_pipeline.answers.completion import SKIP
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.params import Params
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.stage import Planned, Preview, Quality, Stage
from ton_pipeline.runtime.store.artifacts import Artifact
from ton_pipeline.runtime.store.tables import FLAG, TEXT, Record, Table
from ton_pipeline.stages.keys import PipelineKeys
from ton_pipeline.stages.pass_rates import pass_rates_of
from ton_pipeline.stages.thoughts import STYLE, THOUGHTS
from ton_pipeline.thoughts.settings import Dropout

CORPUS = Table("corpus", {"example_id": TEXT, "thought": TEXT, "dropped": FLAG})


class CorpusParams(Params):
    corpus: Dropout
    seed: int


class CorpusStage(Stage[CorpusParams]):
    """The SFT corpus, in which thought dropout has turned some thoughts into skips, unless `skip_sft` follows."""

    keys = PipelineKeys
    tables = (CORPUS,)
    preview = Preview(CORPUS, ["thought", "dropped"])
    quality_check = "realised_dropout", "The share of skips is within three standard errors of `corpus.dropout`."

    def plan(self, scope: Scope) -> Planned[CorpusParams] | None:
        if "thoughts" not in scope.nodes:
            return None
        keys, thoughts = scope.keys(PipelineKeys), scope.nodes["thoughts"]
        if keys.thoughts_first:
            return Planned(CorpusParams(corpus=Dropout(dropout=0), seed=scope.seed), {"thoughts": thoughts})
        dropout = Dropout(dropout=keys.corpus.dropout, adaptive=keys.corpus.adaptive)
        parents = {"thoughts": thoughts, "pass_rates": scope.nodes.get("pass_rates")}
        return Planned(CorpusParams(corpus=dropout, seed=scope.seed), parents)

    def quality(self, params: CorpusParams, artifact: Artifact) -> Quality:
        asked, realised = params.corpus.dropout, artifact.metrics["skip_rate"]
        margin = 3 * math.sqrt(asked * (1 - asked) / artifact.metrics["examples"])
        return Quality(abs(realised - asked) <= margin, {"asked": asked, "realised": realised})

    def run(self, job: Job[CorpusParams]) -> Metrics:
        from ton_pipeline.thoughts.dropout import dropout_rates, thought_dropout

        thoughts = {row["example_id"]: row["thought"] for row in THOUGHTS.read(job.inputs["thoughts"])}
        records: list[Record] = []
        for name, rate in dropout_rates(list(thoughts), job.params.corpus.dropout, pass_rates_of(job)).items():
            thought = thought_dropout(name, thoughts[name], rate, job.params.seed)
            records.append({"example_id": name, "thought": thought, "dropped": thought == SKIP})
        CORPUS.write(job.out, records)
        if (style := job.inputs["thoughts"].folder / STYLE).exists():
            shutil.copyfile(style, job.out / STYLE)
        job.progress("examples", len(records), len(records))
        skips = sum(record["dropped"] for record in records)
        return {"examples": len(records), "skips": skips, "skip_rate": skips / len(records)}


STAGE = CorpusStage()
