"""Thought dropout: some thoughts become skips, so that SFT teaches both forms."""

from ton_pipeline.answers.completion import SKIP
from ton_pipeline.experiment.schema import Corpus
from ton_pipeline.hashing import draw
from ton_pipeline.job import Figures, Job
from ton_pipeline.store.tables import read_table, write_table


def thought_dropout(example_id: str, thought: str, rate: float, seed: int) -> str:
    """The draw depends on seed and example alone, so those dropped at one rate are dropped at every higher one."""
    return SKIP if draw("dropout", seed, example_id) < rate else thought.strip()


def run(job: Job) -> Figures:
    rate, records = job.section(Corpus).dropout, []
    for record in read_table(job.inputs["thoughts"], "thoughts"):
        thought = thought_dropout(record["example_id"], record["thought"], rate, job.params["seed"])
        records.append({"example_id": record["example_id"], "thought": thought, "dropped": thought == SKIP})
    write_table(job.out, "corpus", records)
    job.progress("examples", len(records), len(records))
    skips = sum(record["dropped"] for record in records)
    return {"examples": len(records), "skips": skips, "skip_rate": skips / len(records)}
