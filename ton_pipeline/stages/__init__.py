"""The pipeline, in order. A stage is one file: its keys, parents, version and tables, and how it is run."""

from ton_pipeline.runtime.stage import load_stages

STAGES = load_stages(
    __name__,
    [
        "dataset",
        "thoughts",
        "pass_rates",
        "corpus",
        "sft",
        "skip_sft",
        "grpo",
        "gains",
        "stops",
        "choice",
        "predictions",
        "scores",
        "alternatives",
    ],
)
