"""The memory that a stage needs on each device, and the sizes that follow from it. All sizes are in bytes."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Self

from ton_pipeline.capacity import memory
from ton_pipeline.capacity.memory import MicroBatch, Parts, Shape, Training
from ton_pipeline.capacity.shapes import shape_of
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.packed.sequences import Prompt
from ton_pipeline.runtime.experiment.placement import Placement
from ton_pipeline.runtime.footprint import Footprint
from ton_pipeline.runtime.params import ModelParams
from ton_pipeline.runtime.stage import Stage

TEXT_TOKENS, THOUGHT_TOKENS = 128, 256
"""The lengths assumed for a prompt's text and for a supplied thought, where the data is not at hand."""
CUDA_CONTEXT, FRAGMENTATION = 1e9, 0.04
"""GPU memory that holds no tensors: the bytes of a process's context, and the share that the allocator wastes."""
VLLM_WORKSPACE = 1.5e9
"""vLLM's own activations and CUDA graphs."""
SATURATING_TOKENS = 16384
"""A micro-batch of more tokens than this is no faster."""


def usable(card: float) -> float:
    """The bytes left for tensors on a GPU of this size."""
    return card * (1 - FRAGMENTATION) - CUDA_CONTEXT


@dataclass(frozen=True)
class Sizing:
    """The memory that one stage needs for its longest prompt, and the batch size and vLLM share that then fit."""

    stage: Stage[Any]
    params: ModelParams
    placement: Placement
    shape: Shape
    on_gpu: bool
    prompt_tokens: int
    image_tokens: int
    target_tokens: int = THOUGHT_TOKENS
    packed: bool = True
    """The model takes the fast path. If not, each completion has its own copy of its prompt, and all its logits."""
    scales_images: bool = True
    """A lower `image.max_pixels` gives it fewer image tokens."""

    @classmethod
    def on_this_gpu(
        cls,
        stage: Stage[Any],
        params: ModelParams,
        placement: Placement,
        source: ModelSource,
        prompts: list[Prompt],
        target: int = 0,
    ) -> Self:
        """The sizing of a running stage, from its real prompts. `target` is the tokens of SFT's longest completion."""
        prompter = source.prompter
        longest = max(len(prompt.ids) for prompt in prompts)
        image = max(prompt.ids.count(prompter.image_id) for prompt in prompts)
        shape = shape_of(prompter.config, remote_code=params.trust_remote_code)
        return cls(stage, params, placement, shape, True, longest, image, target, packed=prompter.family is not None)

    @functools.cached_property
    def footprint(self) -> Footprint:
        footprint = self.stage.footprint(self.params)
        assert footprint
        return footprint

    @property
    def devices(self) -> int:
        if self.footprint.steps:
            return self.placement.execution.devices
        return self.placement.vllm.tensor_parallel if self.params.engine == "vllm" else 1

    def peak(self, micro_batch: int) -> Parts:
        """The parts of the peak memory. An engine on a GPU counts with its minimum: its cache takes what is free."""
        if self.footprint.probed:
            return self._probe_fitting
        # On a CPU, our decoder keeps a second copy of the layers' weights, laid out for its matmuls.
        rearranges = self.packed and not self.on_gpu and self.params.engine in (None, "transformers")
        copy = {"rearranged_weights": self.shape.layer_parameters * self._width} if rearranges else {}
        return self._peak(micro_batch) | copy

    def _peak(self, micro_batch: int) -> Parts:
        if not self.footprint.steps:
            return self._engine(loaded=False)
        step = self._step(micro_batch)
        if self.params.engine is None:
            return step
        if self.params.engine == "vllm":  # a sleeping vLLM keeps its CUDA context
            step |= {"engine": CUDA_CONTEXT} if self.on_gpu else self._engine(loaded=False)
        elif self.params.engine == "transformers" and self._training.sharded:
            step |= {"engine": self._weights}
        engine = sum(self._engine(loaded=not self._training.sharded).values())
        return max(step, self._between_steps | {"engine": engine}, key=lambda parts: sum(parts.values()))

    def micro_batch(self, card: float) -> int:
        """Prompts in a forward pass: as the experiment says, or by default on a GPU the most that leave 20% free."""
        if not (steps := self.footprint.steps):
            return 1
        share = self.footprint.prompts // self.placement.execution.devices
        sizes = [size for size in range(1, share + 1) if share % size == 0]
        if not self.on_gpu or not self.packed or not steps.fit_micro_batch:
            return max((size for size in sizes if size <= steps.micro_batch), default=1)
        useful = (size for size in sizes if self._batch(size).tokens <= SATURATING_TOKENS)
        tensors = {size: self._step(size) for size in useful}
        return max((size for size, parts in tensors.items() if sum(parts.values()) <= 0.8 * usable(card)), default=1)

    def vllm_share(self, card: float) -> float:
        """The share of a GPU that the trainer leaves to vLLM between its steps."""
        # Even a trainer that shards the model starts with all of it.
        held = max(sum(self._between_steps.values()), self._weights)
        return round(min(0.9, max(0.05, (usable(card) - CUDA_CONTEXT - held) / card)), 3)

    def disk(self) -> Parts:
        """The disk for its model, and for two checkpoints: a new one is written before the old one is removed."""
        if not (trained := self.footprint.trained):
            return {"model": 0, "checkpoints": 0}
        model = 4 * trained.rank * self.shape.lora_parameters if trained.rank else self._weights
        if not self.footprint.steps:
            return {"model": model, "checkpoints": 0}
        whole = replace(self._training, sharded=False)
        weights = whole.trained(self.shape) * (4 if whole.rank else whole.width)
        return {"model": model, "checkpoints": 2 * (weights + memory.resident(self.shape, whole)["optimizer"])}

    @property
    def _width(self) -> int:
        return 2 if self.params.precision == "bfloat16" else 4

    @property
    def _weights(self) -> float:
        return self.shape.parameters * self._width

    @property
    def _training(self) -> Training:
        trained, steps, execution = self.footprint.trained, self.footprint.steps, self.placement.execution
        assert trained and steps
        return Training(
            self._width,
            rank=trained.rank,
            vision=trained.vision,
            reference=steps.reference,
            checkpointing=self.on_gpu if steps.checkpointing is None else steps.checkpointing,
            devices=execution.devices,
            sharded=execution.strategy == "fsdp" and execution.devices > 1,
            fused=self.on_gpu,
            four_bit=trained.four_bit,
        )

    @property
    def _probe_fitting(self) -> Parts:
        """The stage `choice`: a prefill of a few prompts, the probe's features, and the states that fit the neuron."""
        text, footprint = self.shape.text, self.footprint
        features = 2 * self._width * footprint.probed * (text.layers - text.layers // 2) * text.queries
        states = 24 * text.hidden * 48 * (self.prompt_tokens - self.image_tokens + THOUGHT_TOKENS)
        activations = text.working(footprint.prompts * (self.prompt_tokens + THOUGHT_TOKENS), self._width)
        return {"weights": self._weights, "activations": max(activations, states), "probe": features}

    @property
    def _between_steps(self) -> Parts:
        training = self._training
        buckets = training.trained(self.shape) * (4 if training.rank else training.width)
        kept = {"communication": buckets} if training.devices > 1 and not training.sharded else {}
        return memory.resident(self.shape, training) | kept

    def _step(self, prompts: int) -> Parts:
        batch = self._batch(prompts)
        if self.packed:
            return memory.training_step(self.shape, self._training, batch)
        rows = replace(batch, prompts=prompts * len(batch.completions), completions=(max(batch.completions),))
        logits = rows.completion_tokens * self.shape.vocabulary * (2 * self._width + 4)  # and their log-softmax
        return memory.training_step(self.shape, self._training, rows) | {"logits": logits}

    def _batch(self, prompts: int) -> MicroBatch:
        """A micro-batch in which every completion is as long as its limit."""
        lengths = self.footprint.completions or (self.target_tokens,)
        return MicroBatch(prompts, self.prompt_tokens, self.image_tokens, lengths)

    def _engine(self, *, loaded: bool) -> Parts:
        """The memory of generating. With `loaded`, our own decoder uses the trainer's weights and needs no copy."""
        if self.params.engine == "server":
            return {}
        if self.params.engine == "vllm":
            shared = {"vllm_weights": self._weights, "kv_cache": self.shape.cache(self._batch(1).tokens, self._width)}
            own = VLLM_WORKSPACE + (CUDA_CONTEXT if self.footprint.steps else 0)
            per_device = {name: size / self.placement.vllm.tensor_parallel for name, size in shared.items()}
            return per_device | {"workspace": own}
        batch = self._batch(1 if self.on_gpu else self.footprint.prompts)
        return ({} if loaded else {"weights": self._weights}) | memory.decoding(self.shape, self._width, batch)
