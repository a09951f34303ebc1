"""The stages, in order."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stage:
    module: str
    """Has `run(job)`."""
    version: int
    """Raise it with any change of code that changes the stage's output. That makes stored outputs stale."""
    uses_model: bool
    description: str
    trains: bool = False


STAGES = {
    "dataset": Stage(
        "ton_pipeline.dataset.stage",
        1,
        False,
        "The source's rows in one schema, with each image normalised once, the splits made and bad rows set aside.",
    ),
    "thoughts": Stage(
        "ton_pipeline.thoughts.stage",
        1,
        True,
        "A thought for each training example. Where the source has none, the base model writes one from the answer.",
    ),
    "pass_rates": Stage(
        "ton_pipeline.corpus.pass_rates",
        1,
        True,
        "How often the base model answers each training example correctly without a thought. It sets adaptive dropout.",
    ),
    "corpus": Stage(
        "ton_pipeline.corpus.stage",
        1,
        False,
        "The SFT corpus, in which thought dropout has turned some thoughts into skips.",
    ),
    "sft": Stage(
        "ton_pipeline.training.sft",
        1,
        True,
        "The model after SFT, which knows both forms: thought and skip.",
        trains=True,
    ),
    "grpo": Stage(
        "ton_pipeline.training.grpo", 1, True, "The model after GRPO, which has learned from rewards.", trains=True
    ),
    "gains": Stage(
        "ton_pipeline.choice.gains",
        1,
        True,
        "What a thought gains and costs on each example of a sample, for the model after GRPO.",
    ),
    "choice": Stage(
        "ton_pipeline.choice.stage",
        1,
        True,
        "The model after GRPO, edited to think where that is worth its price. Its checkpoint is named `grpo`.",
        trains=True,
    ),
    "predictions": Stage(
        "ton_pipeline.evaluation.predictions",
        1,
        True,
        "Each checkpoint's greedy completions on the held-out splits: choosing freely, made to think and made to skip.",
    ),
    "scores": Stage(
        "ton_pipeline.evaluation.scores", 1, False, "The completions, scored for correctness, format and skipping."
    ),
}
