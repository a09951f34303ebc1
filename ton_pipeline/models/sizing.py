"""The memory that a stage needs on each device, and the sizes that follow from it. All sizes are in bytes."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from ton_pipeline.experiment.placement import Execution, Vllm
from ton_pipeline.experiment.schema import MICRO_BATCH_KEYS, Choice, Evaluate, Grpo, Sft, Tuning
from ton_pipeline.job import engine_of
from ton_pipeline.modeling import memory
from ton_pipeline.modeling.families import Family
from ton_pipeline.modeling.memory import MicroBatch, Parts, Shape, Training
from ton_pipeline.modeling.sequences import Prompt
from ton_pipeline.models.loading import ModelSource

TEXT_TOKENS, THOUGHT_TOKENS, SKIP_TOKENS = 128, 256, 32
"""Without the data at hand: the length of a prompt's text, of a supplied thought, and of a skip."""
CONTEXT, FRAGMENTATION = 1e9, 0.04
"""What a card loses beside its tensors: a process's CUDA context, and a share that the allocator cannot use."""
VLLM_WORKSPACE = 1.5e9
"""vLLM's own activations and CUDA graphs."""
ENOUGH_TOKENS = 16384
"""A larger micro-batch is no faster."""


def usable(card: float) -> float:
    return card * (1 - FRAGMENTATION) - CONTEXT


def card_bytes() -> int | None:
    """The memory of this process's GPU, if it has one."""
    return torch.cuda.mem_get_info()[1] if torch.cuda.is_available() else None


@dataclass(frozen=True)
class Sizing:
    """One stage of one arm, with its longest prompt."""

    stage: str
    params: dict[str, Any]
    placement: dict[str, Any]
    shape: Shape
    on_gpu: bool
    prompt_tokens: int
    image_tokens: int
    target_tokens: int = THOUGHT_TOKENS

    @classmethod
    def of(
        cls, stage: str, params: dict[str, Any], placement: dict[str, Any], config: Any, family: Family, *, on_gpu: bool
    ) -> Self:
        """For a prompt with one image of the largest size allowed."""
        image = family.image_tokens(config, params["image"]["max_pixels"])
        return cls(stage, params, placement, Shape.of(config, family), on_gpu, image + TEXT_TOKENS, image)

    @classmethod
    def on_this_gpu(cls, stage: str, source: ModelSource, prompts: list[Prompt], target_tokens: int = 0) -> Self:
        """For a stage that is running, and knows its data."""
        job, prompter = source.job, source.prompter
        assert prompter.family
        longest = max(len(prompt.ids) for prompt in prompts)
        image = max(prompt.ids.count(prompter.image_id) for prompt in prompts)
        shape = Shape.of(prompter.config, prompter.family)
        return cls(stage, job.params, job.placement, shape, True, longest, image, target_tokens)

    @property
    def devices(self) -> int:
        if self.stage in MICRO_BATCH_KEYS:
            return self._execution.devices
        return self._vllm.tensor_parallel if engine_of(self.params) == "vllm" else 1

    def peak(self, micro_batch: int) -> Parts:
        """For an engine on a GPU it is the least that it needs: its cache takes what else is free."""
        if self.stage == "choice":
            return self._editing
        if self.stage not in MICRO_BATCH_KEYS:
            return self._engine(loaded=False)
        step = memory.training_step(self.shape, self._training, self._batch(micro_batch))
        if self.stage != "grpo":
            return step
        if engine_of(self.params) == "vllm":  # asleep, it keeps its context
            step |= {"engine": CONTEXT} if self.on_gpu else self._engine(loaded=False)
        elif engine_of(self.params) == "transformers" and self._training.sharded:
            step |= {"engine": self._weights}
        engine = sum(self._engine(loaded=not self._training.sharded).values())
        return max(step, self._between_steps | {"engine": engine}, key=lambda parts: sum(parts.values()))

    def micro_batch(self, card: float) -> int:
        """The experiment's, or where it names none and the device is a GPU, the largest that leaves a fifth free."""
        if self.stage not in MICRO_BATCH_KEYS:
            return 1
        key = MICRO_BATCH_KEYS[self.stage]
        settings = self.params[self.stage]
        share = settings["prompts_per_step" if self.stage == "grpo" else "batch_size"] // self._execution.devices
        sizes = [size for size in range(1, share + 1) if share % size == 0]
        if not self.on_gpu or not self.placement.get("fit_micro_batch"):
            return max((size for size in sizes if size <= settings[key]), default=1)
        roomy = (size for size in sizes if self._batch(size).tokens <= ENOUGH_TOKENS)
        tensors = {size: memory.training_step(self.shape, self._training, self._batch(size)) for size in roomy}
        return max((size for size, parts in tensors.items() if sum(parts.values()) <= 0.8 * usable(card)), default=1)

    def vllm_share(self, card: float) -> float:
        """What the trainer leaves of a card between its steps. It starts with the whole model, sharded or not."""
        held = max(sum(self._between_steps.values()), self._weights)
        return round(min(0.9, max(0.05, (usable(card) - CONTEXT - held) / card)), 3)

    def disk(self) -> Parts:
        """A new checkpoint is written before the old one is removed. Both go when the stage ends."""
        if self.stage == "choice":
            tuning = Tuning(**self.params["tuning"])
            adapter = 4 * (tuning.rank + 1) * self.shape.lora_parameters
            return {"model": adapter if tuning.method == "lora" else self._weights, "checkpoints": 0}
        if self.stage not in MICRO_BATCH_KEYS:
            return {"model": 0, "checkpoints": 0}
        whole = replace(self._training, sharded=False)
        trained = whole.trained(self.shape) * (4 if whole.rank else whole.width)
        state = memory.resident(self.shape, whole)["optimizer"]
        return {"model": trained if whole.rank else self._weights, "checkpoints": 2 * (trained + state)}

    @property
    def _execution(self) -> Execution:
        return Execution(**self.placement["execution"])

    @property
    def _vllm(self) -> Vllm:
        return Vllm(**self.placement["vllm"])

    @property
    def _width(self) -> int:
        return 2 if self.params["precision"] == "bfloat16" else 4

    @property
    def _weights(self) -> float:
        return self.shape.parameters * self._width

    @property
    def _training(self) -> Training:
        tuning, execution = Tuning(**self.params["tuning"]), self._execution
        settings = Grpo(**self.params["grpo"]) if self.stage == "grpo" else Sft(**self.params["sft"])
        checkpointing = settings.trl.activation_checkpointing
        return Training(
            self._width,
            rank=tuning.rank if tuning.method == "lora" else 0,
            vision=tuning.vision,
            reference=isinstance(settings, Grpo) and settings.beta > 0,
            checkpointing=self.on_gpu if checkpointing is None else checkpointing,
            devices=execution.devices,
            sharded=execution.strategy == "fsdp" and execution.devices > 1,
        )

    @property
    def _editing(self) -> Parts:
        """The choice: a prefill of a few prompts, the probe's features, and the hidden states that shape the gate."""
        text, prompts = self.shape.text, 8
        features = 2 * self._width * Choice().examples * (text.layers - text.layers // 2) * text.queries
        states = 24 * text.hidden * 48 * (self.prompt_tokens - self.image_tokens + THOUGHT_TOKENS)
        activations = text.working(prompts * (self.prompt_tokens + THOUGHT_TOKENS), self._width)
        return {"weights": self._weights, "activations": max(activations, states), "probe": features}

    @property
    def _between_steps(self) -> Parts:
        training = self._training
        buckets = training.trained(self.shape) * (4 if training.rank else training.width)
        kept = {"communication": buckets} if training.devices > 1 and not training.sharded else {}
        return memory.resident(self.shape, training) | kept

    def _batch(self, prompts: int) -> MicroBatch:
        """Every thought is taken to reach its limit."""
        if self.stage == "grpo":
            grpo = Grpo(**self.params["grpo"])
            skips = grpo.generations // 2 if grpo.price_key() else 0
            lengths = (grpo.max_tokens,) * (grpo.generations - skips) + (min(SKIP_TOKENS, grpo.max_tokens),) * skips
        elif self.stage == "predictions":
            evaluate = Evaluate(**self.params["evaluate"])
            lengths = (evaluate.max_tokens,) * (len({*evaluate.modes, "skip"}) + evaluate.direct)
        elif self.stage == "pass_rates":
            lengths = (SKIP_TOKENS,) * self.params["pass_rates"]["samples"]
        elif self.stage == "gains":
            lengths = (self.params["grpo"]["max_tokens"],) * 2
        else:
            lengths = (self.params["thoughts"]["max_tokens"] if self.stage == "thoughts" else self.target_tokens,)
        return MicroBatch(prompts, self.prompt_tokens, self.image_tokens, lengths)

    def _engine(self, *, loaded: bool) -> Parts:
        """`loaded` says that the trainer's weights are there for the embedded engine to use."""
        engine, one = engine_of(self.params), self._batch(1)
        if engine == "server":
            return {}
        if engine == "vllm":
            shared = {"vllm_weights": self._weights, "kv_cache": self.shape.cache(one.tokens, self._width)}
            own = VLLM_WORKSPACE + (CONTEXT if self.stage == "grpo" else 0)
            return {name: size / self._vllm.tensor_parallel for name, size in shared.items()} | {"workspace": own}
        settings = self.params.get("evaluate") or self.params.get("grpo") or {}
        together = settings.get("batch_size") or settings.get("prompts_per_step") or Evaluate().batch_size
        batch = one if self.on_gpu else self._batch(together)
        return ({} if loaded else {"weights": self._weights}) | memory.decoding(self.shape, self._width, batch)
