"""The pipeline, in order. A stage is a folder: `stage.py` declares it, and `run.py` computes it."""

from ton_pipeline.runtime.stage import load_stages

STAGES = load_stages(
    __name__,
    [
        "dataset",
        "thoughts",
        "pass_rates",
        "corpus",
        "sft",
        "grpo",
        "gains",
        "choice",
        "predictions",
        "scores",
    ],
)
