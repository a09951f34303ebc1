"""The keys under `grpo`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ton_pipeline.runtime.experiment.section import MEMORY_ONLY, Count, Positive, Rate, Section, named, unset
from ton_pipeline.runtime.experiment.settings import EngineName
from ton_pipeline.training.settings import Trl


class GrpoTrl(Trl):
    loss_type: Literal["grpo", "dr_grpo"] | None = None
    use_bias_correction_kl: bool | None = None
    vllm_importance_sampling_clip_max: Positive | None = None
    num_iterations: Count | None = Field(default=None, exclude_if=unset)
    """Optimizer steps on each batch of rollouts, by default 1. `grpo.steps` counts them all."""
    epsilon: Rate | None = Field(default=None, exclude_if=unset)
    """From a batch's second step on, a token's probability ratio is clipped this far below 1. By default 0.2."""
    epsilon_high: Positive | None = Field(default=None, exclude_if=unset)
    """The same above 1. By default `epsilon`."""

    @model_validator(mode="after")
    def _clipping_can_act(self) -> Self:
        if (self.num_iterations or 1) == 1 and (self.epsilon, self.epsilon_high) != (None, None):
            raise ValueError(
                "with one step on each batch the ratio is 1, and nothing is clipped. Set `num_iterations: 2`."
            )
        return self


class Grpo(Section):
    # The three keys of price and budget are the choice stage's. GRPO itself knows no price.
    engine: EngineName = "auto"
    """What samples the rollouts. `vllm` shares the trainer's GPUs."""
    steps: Count = 100
    """Optimizer steps."""
    prompts_per_step: Count = 8
    """Groups in an optimizer step."""
    prompts_per_pass: Annotated[Count, MEMORY_ONLY] = 1
    """The most groups in one forward pass. More are faster for short completions. Left out on a GPU, as many as fit."""
    generations: Annotated[int, Field(ge=2)] = 8
    """Completions in a group."""
    learning_rate: Positive | None = None
    """By default 2e-5 for LoRA and 1e-6 for full tuning. It is constant."""
    beta: Annotated[float, Field(ge=0)] = 0.04
    """The weight of the KL term, against the model that GRPO starts from."""
    temperature: Positive = 1.0
    """The sampling temperature of the rollouts."""
    max_tokens: Count = 512
    """The longest completion."""
    scale_rewards: bool = True
    """Divide advantages by the group's standard deviation, as the paper does."""
    think_price: Annotated[float, Field(ge=0)] | None = None
    """The price of a thought, for `choice`. At 0.1 the model thinks where that gains over 10 points of accuracy."""
    token_price: Annotated[float, Field(ge=0)] | None = Field(default=None, exclude=True)
    """A price for each token, which adds to `think_price`. At 0.001 a thought of 100 tokens must gain 10 points."""
    token_budget: Positive | None = Field(default=None, exclude=True)
    """The mean of completion tokens that the model may spend. The price of a token is adjusted to meet it."""
    skip_bonus: Annotated[float, Field(ge=0)] = 0.0
    """Extra reward for a skip with a correct answer. The paper has none."""
    skip_reward: Annotated[float, Field(ge=0)] = 0.0
    """Extra reward for any skip, right or wrong: the paper's appendix I."""
    rewards: list[Annotated[str, named()]] = []
    """Your own reward functions, added to format and outcome."""
    min_format_rate: Rate = 0.1
    """GRPO refuses to start from an SFT model that is well-formed less often than this."""
    trl: GrpoTrl = GrpoTrl()

    @model_validator(mode="after")
    def _whole_batches(self) -> Self:
        if self.steps % self.iterations:
            raise ValueError("`steps` must be a multiple of `trl.num_iterations`.")
        return self

    @property
    def iterations(self) -> int:
        return self.trl.num_iterations or 1

    def price_key(self) -> str | None:
        """The first key that sets a price or a budget, if any does."""
        prices = {"think_price": self.think_price, "token_price": self.token_price, "token_budget": self.token_budget}
        return next((key for key, price in prices.items() if price is not None), None)
