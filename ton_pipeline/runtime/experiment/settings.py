"""The keys of an experiment file that belong to no one stage. Each stage adds its own."""

import datetime
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ton_pipeline.runtime.experiment.section import Count, Positive, Section, named, unset

Precision = Literal["auto", "float32", "bfloat16"]
Coordinates = Literal["auto", "unit", "pixels", "thousandths"]
EngineName = Literal["auto", "vllm", "server", "transformers"]
ImageLimit = Literal["min_pixels", "max_pixels"]


class Image(Section):
    min_pixels: Count = 3136
    """A smaller image is enlarged to this area. If you leave it out, the model keeps its own minimum."""
    max_pixels: Annotated[int, Field(ge=4096)] = 501760
    """The largest area that the model sees. SmolVLM takes a square: 65536 is 256 px, 262144 and up 512 px. If you
    leave it out, the default holds for SmolVLM and Qwen, and other models keep their own size."""
    enforced: list[ImageLimit] | None = Field(default=None, exclude_if=unset)
    """The limits that overrule the model's own sizes. Each limit that you set is one, so you need not set this."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_pixels > self.max_pixels:
            raise ValueError("`min_pixels` is above `max_pixels`. Lower it.")
        return self


class Prompt(Section):
    template: Annotated[str, named("think", "hybrid", "verbatim")] = "think"
    """`think` asks for a thought and an answer. `hybrid` also invites the model to skip easy questions.
    `verbatim` adds no word to the question."""
    coordinates: Coordinates = "auto"
    """How the model writes points. `auto` is what its family was trained on."""
    system: Annotated[str, Field(pattern=r"\S")] | None = Field(default=None, exclude_if=unset)
    """A system prompt, for training, evaluation and the export. A row's own takes its place."""
    thinks: bool | None = Field(default=None, exclude_if=unset)
    """Whether `model` already thinks before it answers. By default its chat template decides."""
    date: datetime.date | None = Field(default=None, exclude_if=unset)
    """The date, for a chat template that writes today's. By default the day when the project first used the model."""


class Report(Section):
    margin: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """The loss of accuracy that you accept. Set it before you look at the test split."""
    token_budget: Positive | None = None
    """Mean completion tokens that the dial's threshold may spend. Without it, it follows `choice.max_loss`."""
    arm: str | None = None
    """The arm that the report judges and `ton export` takes. By default the first."""
    baseline: str | Literal[False] | None = None
    """The arm that it is judged against. By default `model` untouched if that already thinks, and otherwise the same
    arm trained on all its thoughts, which is added where the file lacks it. With `false` there is no verdict."""


class Settings(Section):
    """What one arm runs."""

    model: Annotated[str, Field(min_length=1)]
    """A Hugging Face Hub name, or a folder."""
    revision: str | None = None
    """A branch, tag or commit of the Hub model. The commit that it names at first use is kept."""
    trust_remote_code: bool = False
    """Let the model's repository run its own Python code."""
    precision: Precision = "auto"
    """`auto` is bfloat16 where the first run's GPU or processor is faster in it. An adapter is always float32."""
    seeds: Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1)] = [0]
    """The arm runs once for each seed, from its corpus on."""
    image: Image = Image()
    prompt: Prompt = Prompt()

    @model_validator(mode="after")
    def _seeds_differ(self) -> Self:
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("`seeds` repeats a number. List each once.")
        return self
