"""The keys under `thoughts` and `corpus`."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from ton_pipeline.runtime.experiment.section import Count, Rate, Section, named
from ton_pipeline.runtime.experiment.settings import EngineName


class Thoughts(Section):
    engine: EngineName = "auto"
    """`auto` is vLLM where it is installed beside a CUDA GPU, or where `vllm.python` is set."""
    supplied: bool = Field(default=True, exclude_if=bool)
    """Use the thoughts that rows bring. With `false`, the model writes them all."""
    teacher: str | None = None
    """Another model, by its name on `server`, that writes the thoughts in place of the base model."""
    template: Annotated[str, named("reverse")] = "reverse"
    """The prompt that asks for a thought."""
    max_tokens: Count = 256
    """A thought that is longer is tried again, then rejected."""
    temperature: Annotated[float, Field(ge=0)] = 0.7
    """The sampling temperature."""
    attempts: Count = 3
    """Tries for each example before it is rejected."""
    verify: bool = False
    """Keep a thought only if the model, given the image, the question and that thought, reaches the answer."""
    max_rejected: Rate = 0.5
    """The stage fails above this share of examples without a usable thought."""
    seed: int = 0
    """Seeds the sampling. Every arm and training seed shares the thoughts."""

    @model_validator(mode="after")
    def _teacher_is_served(self) -> Self:
        if self.teacher and self.engine not in ("auto", "server"):
            raise ValueError("`teacher` is a model on the server. Remove `thoughts.engine`.")
        return self


class Dropout(Section):
    dropout: Rate = 0.5
    """The probability that an example's thought is replaced by a skip."""
    adaptive: bool = False
    """Drop more where the base model answers well without a thought. `dropout` is then the mean rate."""


class Corpus(Dropout):
    samples: Count = 8
    """Direct answers that measure each example's pass rate, for `adaptive`."""
