"""The keys of an experiment file. Those of `dataset` are in `dataset_keys.py`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ton_pipeline.answers.points import TOLERANCE
from ton_pipeline.experiment.placement import Execution, Server, Tracker, Vllm
from ton_pipeline.experiment.section import Count, Positive, Rate, Section, named

EngineName = Literal["auto", "vllm", "server", "transformers"]
Mode = Literal["auto", "think", "skip"]
Checkpoint = Literal["base", "sft", "grpo"]
MAX_RANK = 512
"""The highest LoRA rank that vLLM serves."""
MICRO_BATCH_KEYS = {"sft": "examples_per_pass", "grpo": "prompts_per_pass"}
PRICES = ("think_price", "token_price", "token_budget")


class Image(Section):
    min_pixels: Count = 3136
    """Qwen models enlarge a smaller image to this area."""
    max_pixels: Annotated[int, Field(ge=4096)] = 501760
    """The largest area that the model sees. SmolVLM takes a square: 65536 is 256 px, 262144 and up 512 px."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_pixels > self.max_pixels:
            raise ValueError("`min_pixels` is above `max_pixels`. Lower it.")
        return self


class Prompt(Section):
    template: Annotated[str, named("think", "hybrid")] = "think"
    """`think` asks for a thought and an answer. `hybrid` also invites the model to skip easy questions."""
    coordinates: Literal["auto", "unit", "pixels", "thousandths"] = "auto"
    """How the model writes points. `auto` is what its family was trained on."""


class Thoughts(Section):
    engine: EngineName = "auto"
    """`auto` is vLLM where it is installed beside a CUDA GPU, or where `vllm.python` is set."""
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


class Corpus(Section):
    dropout: Rate = 0.5
    """The probability that an example's thought is replaced by a skip."""
    adaptive: bool = False
    """Drop more where the base model answers well without a thought. `dropout` is then the mean rate."""
    samples: Count = 8
    """Direct answers that measure each example's pass rate, for `adaptive`."""


class Tuning(Section):
    method: Literal["lora", "full"] = "lora"
    """LoRA on the language model's linear layers, or all of its weights."""
    rank: Annotated[int, Field(ge=1, le=MAX_RANK)] = 16
    """The LoRA rank. Its scale, alpha over rank, is 2."""
    vision: bool = False
    """Also train the vision tower. It needs `method: full`, and turns the feature cache off."""

    @model_validator(mode="after")
    def _vision_needs_full(self) -> Self:
        if self.vision and self.method == "lora":
            raise ValueError("`vision: true` needs `method: full`: LoRA adapts the language model only.")
        return self


class Trl(Section):
    """The options of TRL's trainers that pass through, under TRL's names. The fast path honours no others."""

    activation_checkpointing: bool | None = None
    """By default on for a GPU, and off for a CPU."""
    adam_beta1: Rate | None = None
    adam_beta2: Rate | None = None
    adam_epsilon: Positive | None = None
    lr_scheduler_type: Literal["constant", "constant_with_warmup", "cosine", "linear"] | None = None
    max_grad_norm: Annotated[float, Field(ge=0)] | None = None
    warmup_steps: Annotated[int, Field(ge=0)] | None = None
    weight_decay: Annotated[float, Field(ge=0)] | None = None


class GrpoTrl(Trl):
    loss_type: Literal["grpo", "dr_grpo"] | None = None
    use_bias_correction_kl: bool | None = None
    vllm_importance_sampling_clip_max: Positive | None = None


class Sft(Section):
    epochs: Positive = 2
    """Passes over the corpus."""
    steps: Count | None = None
    """A number of steps, in place of `epochs`."""
    batch_size: Count = 16
    """Examples in an optimizer step."""
    examples_per_pass: Count = 8
    """The most examples in one forward pass. Left out on a GPU, it is as many as fit."""
    learning_rate: Positive | None = None
    """By default 2e-4 for LoRA and 1e-5 for full tuning. It warms up for a tenth of the run, then follows a cosine."""
    max_tokens: Count = 4096
    """An example whose prompt and target are longer is rejected, never cut."""
    trl: Trl = Trl()


class Grpo(Section):
    engine: EngineName = "auto"
    """What samples the rollouts. `vllm` shares the trainer's GPUs."""
    steps: Count = 100
    """Optimizer steps."""
    prompts_per_step: Count = 8
    """Groups in an optimizer step."""
    prompts_per_pass: Count = 1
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
    """Turns on the routed objective. At 0.1 the model learns to think where that gains over 10 points of accuracy."""
    token_price: Annotated[float, Field(ge=0)] | None = None
    """A price for each token, which adds to `think_price`. At 0.001 a thought of 100 tokens must gain 10 points."""
    token_budget: Positive | None = None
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
    def _routable(self) -> Self:
        key = self.price_key()
        if key and (self.skip_bonus or self.skip_reward):
            raise ValueError(f"`{key}` takes the place of `skip_bonus` and `skip_reward`. Keep one of them.")
        if key and (self.generations < 4 or self.generations % 2):
            raise ValueError(f"`{key}` halves each group between the modes. Make `generations` even, from 4.")
        return self

    def price_key(self) -> str | None:
        """The key that turns on the routed objective, if any does."""
        return next((key for key in PRICES if getattr(self, key) is not None), None)


class Choice(Section):
    """Fits the choice after GRPO. `choice: {}` turns it on, and so do `grpo.token_price` and `grpo.token_budget`."""

    examples: Annotated[int, Field(ge=2, le=4096)] = 1024
    """The most training examples on which a thought's gain is measured."""


class Scoring(Section):
    tolerance: Positive = TOLERANCE
    """How far a point or click may lie from the answer, with the image's sides as 1."""


class Evaluate(Section):
    engine: EngineName = "auto"
    """What writes the completions."""
    checkpoints: Annotated[list[Checkpoint], Field(min_length=1)] = ["base", "sft", "grpo"]
    """Which checkpoints to evaluate, of those that the arm has."""
    modes: Annotated[list[Mode], Field(min_length=1)] = ["auto", "think", "skip"]
    """`auto` lets the model choose. `think` and `skip` force the choice."""
    direct: bool = True
    """Also ask the base model for the answer alone, with no tags. It appears as the mode `direct`."""
    splits: Annotated[list[str], Field(min_length=1)] | None = None
    """By default every split but `train`."""
    max_tokens: Count = 512
    """The longest completion. One that is cut off is marked `truncated`."""
    batch_size: Count = 32
    """Examples that the transformers engine decodes together."""
    timed: Annotated[int, Field(ge=0)] = 20
    """Examples on which the last checkpoint's latency is measured, one request at a time."""


class Report(Section):
    margin: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """The loss of accuracy that you accept. Set it before you look at the test split."""
    token_budget: Positive | None = None
    """Mean completion tokens that the dial's threshold may spend. Without it, the threshold follows `margin`."""
    arm: str | None = None
    """The arm that the report judges and `ton export` takes. By default the first."""
    baseline: str | None = None
    """The arm that it is judged against. By default itself, forced to think."""


class Settings(Section):
    """What one arm runs."""

    model: Annotated[str, Field(min_length=1)]
    """A Hugging Face Hub name, or a folder."""
    revision: str | None = None
    """A branch, tag or commit of the Hub model. The commit that it names at first use is kept."""
    trust_remote_code: bool = False
    """Let the model's repository run its own Python code."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 where the GPU or processor is faster in it. An adapter is always float32."""
    seeds: Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1)] = [0]
    """The arm runs once for each seed, from its corpus on."""
    image: Image = Image()
    prompt: Prompt = Prompt()
    thoughts: Thoughts = Thoughts()
    corpus: Corpus = Corpus()
    tuning: Tuning = Tuning()
    sft: Sft | None = Sft()
    grpo: Grpo | None = Grpo()
    choice: Choice | None = None
    scoring: Scoring = Scoring()
    evaluate: Evaluate = Evaluate()
    execution: Execution = Execution()
    vllm: Vllm = Vllm()
    server: Server = Server()
    report_to: list[Tracker] = []
    """Trackers that also get the training curves. Install each one's package."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        lora = self.tuning.method == "lora"
        if self.sft and self.sft.learning_rate is None:
            self.sft = self.sft.model_copy(update={"learning_rate": 2e-4 if lora else 1e-5})
        if self.grpo and self.grpo.learning_rate is None:
            self.grpo = self.grpo.model_copy(update={"learning_rate": 2e-5 if lora else 1e-6})
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("`seeds` repeats a number. List each once.")
        for name in ("thoughts", "grpo", "evaluate"):
            section = getattr(self, name)
            if section and not self.server.url and (section.engine == "server" or getattr(section, "teacher", None)):
                raise ValueError(f"`{name}` asks for a server. Give its address in `server.url`.")
        if self.thoughts.teacher and self.thoughts.engine not in ("auto", "server"):
            raise ValueError("`thoughts.teacher` is a model on the server. Remove `thoughts.engine`.")
        if self.execution.strategy == "fsdp" and lora:
            raise ValueError("`execution.strategy: fsdp` is for `tuning.method: full`. LoRA has little to shard.")
        if not self.checkpoints():
            raise ValueError("`evaluate.checkpoints` names only stages that are `null` here. Add `base`.")
        return self

    @model_validator(mode="after")
    def _choice_has_a_price(self) -> Self:
        if self.choice is None and self.grpo and (self.grpo.token_price is not None or self.grpo.token_budget):
            self.choice = Choice()
        if self.choice and not (self.grpo and self.grpo.price_key()):
            raise ValueError(
                "`choice` needs a price to train towards. Set `grpo.think_price`, `grpo.token_price` or "
                "`grpo.token_budget` beside it, or move `choice` into the arms that have one."
            )
        if self.choice and self.tuning.method == "lora" and self.tuning.rank == MAX_RANK:
            raise ValueError(f"`choice` adds one to the LoRA rank. Make `tuning.rank` at most {MAX_RANK - 1}.")
        return self

    def checkpoints(self) -> list[Checkpoint]:
        """The checkpoints that exist and are to be evaluated."""
        present: dict[Checkpoint, object] = {"base": self.model, "sft": self.sft, "grpo": self.grpo}
        return [name for name, stage in present.items() if stage and name in self.evaluate.checkpoints]
