"""The sections that the stages add to an experiment file, and the rules that span several sections."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ton_pipeline.answers.points import TOLERANCE
from ton_pipeline.choosing.settings import Choice
from ton_pipeline.runtime.experiment.section import MEMORY_ONLY, Count, Positive, Section
from ton_pipeline.runtime.experiment.settings import EngineName
from ton_pipeline.thoughts.settings import Corpus, Thoughts
from ton_pipeline.training.grpo.settings import Grpo
from ton_pipeline.training.settings import MAX_RANK, Sft, SkipSft, Tuning, Validation

Mode = Literal["auto", "think", "skip"]
Checkpoint = Literal["base", "sft", "grpo", "choice"]


class Scoring(Section):
    tolerance: Positive = TOLERANCE
    """How far a point or click may lie from the answer, with the image's sides as 1."""


class Evaluate(Section):
    engine: EngineName = "auto"
    """What writes the completions, here and for `choice`."""
    checkpoints: Annotated[list[Checkpoint], Field(min_length=1)] = ["base", "sft", "grpo", "choice"]
    """Which of the arm's checkpoints to evaluate. Where it has none called `choice`, that stands for its last."""
    modes: Annotated[list[Mode], Field(min_length=1)] = ["auto", "think", "skip"]
    """`auto` lets the model choose. `think` and `skip` force the choice."""
    direct: bool = True
    """Also ask a base model that does not already think for the answer alone. It appears as the mode `direct`."""
    splits: Annotated[list[str], Field(min_length=1)] | None = None
    """By default every split but `train`."""
    max_tokens: Count = 512
    """The longest completion. One that is cut off is marked `truncated`."""
    batch_size: Annotated[Count, MEMORY_ONLY] = 32
    """Examples that the transformers engine decodes together."""
    timed: Annotated[int, Field(ge=0)] = 20
    """Examples on which the last checkpoint's latency is measured, one request at a time."""


class PipelineKeys(Section):
    """A section that is `null` leaves its stage out."""

    thoughts: Thoughts = Thoughts()
    corpus: Corpus = Corpus()
    tuning: Tuning = Tuning()
    sft: Sft | None = Sft()
    skip_sft: SkipSft | None = SkipSft()
    validation: Validation | None = None
    grpo: Grpo | None = Grpo()
    choice: Choice | None = None
    scoring: Scoring = Scoring()
    evaluate: Evaluate = Evaluate()

    @property
    def thoughts_first(self) -> bool:
        """Whether SFT learns every thought, and leaves the skip to the stage `skip_sft`."""
        return bool(self.choice and self.sft and self.skip_sft and 0 < self.corpus.dropout < 1)

    def checkpoints(self) -> list[Checkpoint]:
        """The checkpoints that exist and are to be evaluated."""
        made: dict[Checkpoint, object] = {
            "base": True,
            "sft": self.sft,
            "grpo": self.grpo,
            "choice": self.choice and not self.grpo,
        }
        present = [name for name, stage in made.items() if stage]
        asked = {present[-1] if name == "choice" else name for name in self.evaluate.checkpoints}
        return [name for name in present if name in asked]

    @model_validator(mode="after")
    def _default_learning_rates(self) -> Self:
        lora = self.tuning.method == "lora"
        if self.sft and self.sft.learning_rate is None:
            self.sft = self.sft.model_copy(update={"learning_rate": 2e-4 if lora else 1e-5})
        if self.grpo and self.grpo.learning_rate is None:
            self.grpo = self.grpo.model_copy(update={"learning_rate": 2e-5 if lora else 1e-6})
        return self

    @model_validator(mode="after")
    def _choice_can_work(self) -> Self:
        price = self.grpo and self.grpo.price_key()
        if price and self.choice is None:
            self.choice = Choice()
        if not self.choice:
            return self
        key = f"grpo.{price}" if price else "choice"
        if self.grpo and (self.grpo.skip_bonus or self.grpo.skip_reward):
            raise ValueError(f"`{key}` takes the place of `skip_bonus` and `skip_reward`. Keep one of them.")
        if self.grpo and (self.grpo.generations < 4 or self.grpo.generations % 2):
            raise ValueError(f"`{key}` halves each group between the modes. Make `grpo.generations` even, from 4.")
        added = 2 if self.choice.stop else 1
        if self.tuning.method == "lora" and self.tuning.rank + added > MAX_RANK:
            raise ValueError(f"`choice` adds {added} to the LoRA rank. Make `tuning.rank` at most {MAX_RANK - added}.")
        return self

    @model_validator(mode="after")
    def _evaluates_something(self) -> Self:
        if not self.checkpoints():
            raise ValueError("`evaluate.checkpoints` names only stages that are `null` here. Add `base`.")
        return self
