"""The keys under `tuning`, `sft`, `skip_sft` and `validation`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ton_pipeline.runtime.experiment.section import MEMORY_ONLY, Count, Positive, Rate, Section, unset

MAX_RANK = 512
"""The highest LoRA rank that vLLM serves."""


class Tuning(Section):
    method: Literal["lora", "full"] = "lora"
    """LoRA on the language model's linear layers, or all of its weights."""
    rank: Annotated[int, Field(ge=1, le=MAX_RANK)] = 16
    """The LoRA rank. Its scale, alpha over rank, is 2."""
    vision: bool = False
    """Also train the vision tower. It turns the feature cache off. With LoRA, GRPO then samples without vLLM."""
    bits: Literal[4] | None = Field(default=None, exclude_if=unset)
    """`4` trains the adapter on a language model that is rounded to 4 bits (QLoRA). It needs the extra `4bit`."""

    @model_validator(mode="after")
    def _bits_need_lora(self) -> Self:
        if self.bits and self.method == "full":
            raise ValueError("`bits: 4` needs `method: lora`: weights of 4 bits cannot be trained.")
        return self


class Trl(Section):
    """The options of TRL's trainers that pass through, under TRL's names. The fast path honours no others."""

    activation_checkpointing: Annotated[bool | None, MEMORY_ONLY] = None
    """By default on for a GPU, and off for a CPU."""
    adam_beta1: Rate | None = None
    adam_beta2: Rate | None = None
    adam_epsilon: Positive | None = None
    lr_scheduler_type: Literal["constant", "constant_with_warmup", "cosine", "linear"] | None = None
    max_grad_norm: Annotated[float, Field(ge=0)] | None = None
    warmup_steps: Annotated[int, Field(ge=0)] | None = None
    weight_decay: Annotated[float, Field(ge=0)] | None = None


class Sft(Section):
    epochs: Positive = 2
    """Passes over the corpus."""
    steps: Count | None = None
    """A number of steps, in place of `epochs`."""
    batch_size: Count = 16
    """Examples in an optimizer step."""
    examples_per_pass: Annotated[Count, MEMORY_ONLY] = 8
    """The most examples in one forward pass. Left out on a GPU, it is as many as fit."""
    learning_rate: Positive | None = None
    """By default 2e-4 for LoRA and 1e-5 for full tuning. It warms up for a tenth of the run, then follows a cosine."""
    max_tokens: Count = 4096
    """An example whose prompt and target are longer is rejected, never cut."""
    trl: Trl = Trl()


class SkipSft(Section):
    """In an arm with `choice`, SFT learns every thought, and this short second phase then teaches the skip.

    `skip_sft: null` teaches both at once, by the paper's thought dropout.
    """

    steps: Count | None = None
    """Optimizer steps, each on `sft.batch_size` examples. By default a fifth as many as SFT takes."""
    learning_rate: Positive | None = None
    """By default a fifth of SFT's. A higher one teaches the skip sooner, and changes the thoughts more."""
    beta: Annotated[float, Field(ge=0)] = 4.0
    """The weight of the KL term, which holds the thoughts to those of the first phase."""


class Validation(Section):
    """Evaluates on the split `validation` during SFT and GRPO. `validation: {}` turns it on."""

    every: Count = 25
    """Steps between two evaluations. The last step has one too, and so has the start of GRPO."""
    examples: Count = 128
    """The most examples in an evaluation."""
    keep: Literal["last", "best"] = "last"
    """The weights that each stage keeps. `best` goes by the utility of the stage's objective."""
