"""The memory that tensors take on one device, by arithmetic on a model's configuration. All sizes are in bytes."""

import re
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

import torch

from ton_pipeline.models import four_bit
from ton_pipeline.models.families import Family, auto_class
from ton_pipeline.packed.backends.cuda.norms import can_fuse
from ton_pipeline.packed.head import LOGITS
from ton_pipeline.packed.kv_cache import CacheSize

Parts = dict[str, float]


@dataclass(frozen=True)
class Tower:
    """The widths of a stack of transformer layers."""

    layers: int
    hidden: int
    intermediate: int
    queries: int
    keys: int
    gated: bool
    """The MLP has a gate, and the norms are RMS norms that work in float32."""
    head_norms: bool = False
    norms: int = 2
    recurrent: float = 0
    """The bytes that a layer with linear attention keeps of one token, beyond those of any other."""
    recurrent_share: float = 0
    widest: int = 0
    """The intermediate width of the widest MLP, where they differ."""

    def kept(self, width: int, *, trained: bool, fused: bool) -> float:
        """What one layer keeps of one token for the gradient. `trained` is whether its own weights are."""
        normed = self.norms * self.hidden + (self.queries + self.keys) * self.head_norms
        norms = normed * (4 + width * trained if self.gated and not fused else width)
        attention = width * (self.hidden + 2 * self.queries + 2 * self.keys)
        return norms + attention + width * (self.hidden + self.intermediate * (4 if self.gated else 2))

    def activations(self, tokens: int, width: int, *, trained: bool, checkpointing: bool, fused: bool) -> float:
        """With checkpointing a layer keeps only its input, and one layer at a time is run again."""
        whole = self.kept(width, trained=trained, fused=fused) + self.recurrent * self.recurrent_share
        return tokens * self.layers * (self.hidden * width if checkpointing else whole)

    def backward(self, tokens: int, width: int, *, trained: bool, checkpointing: bool, fused: bool) -> float:
        """What one layer's backward pass adds: the gradients inside its MLP, and all that it computes again."""
        layer = replace(self, intermediate=self.widest or self.intermediate)
        again = checkpointing * (layer.kept(width, trained=trained, fused=fused) + self.recurrent)
        return tokens * (again + 2 * width * layer.intermediate)

    def working(self, tokens: int, width: int) -> float:
        """What is alive in the middle of a layer, with no gradient."""
        return tokens * width * (4 * self.hidden + 3 * self.intermediate)


@dataclass(frozen=True)
class Shape:
    """The sizes of a model that its memory depends on."""

    text: Tower
    vision: Tower
    cached: CacheSize
    vocabulary: int
    patches_per_token: int
    parameters: int
    vision_parameters: int
    layer_parameters: int
    """Of all the language model's layers."""
    lora_parameters: int
    """For each unit of rank."""
    vision_lora_parameters: int
    unused_parameters: int
    plain_norms: bool
    """Its norms can be fused."""

    @classmethod
    def of(cls, config: Any, family: Family) -> Self:
        with torch.device("meta"):
            model = auto_class(config).from_config(config)
        decoder, towers = family.decoder(model.model), family.vision(model.model)
        layers, text = decoder.layers, config.get_text_config()
        adapted = (module for name, module in model.named_modules() if re.fullmatch(family.lora_targets, name))
        return cls(
            _text_tower(layers, text.hidden_size),
            _vision_tower(config, towers),
            CacheSize.of(decoder),
            text.vocab_size,
            family.patches_per_token(config),
            _count(model),
            sum(map(_count, towers)),
            _count(layers),
            sum(module.in_features + module.out_features for module in adapted),
            sum(
                sum(each.weight.shape)
                for tower in towers
                for each in tower.modules()
                if isinstance(each, torch.nn.Linear)
            ),
            sum(map(_count, family.unused(model.model))),
            can_fuse(decoder.norm),
        )

    def weights(self, width: int, *, in_four_bits: bool = False) -> float:
        return self.parameters * width - in_four_bits * self.layer_parameters * (width - four_bit.BYTES)

    def cache(self, tokens: int, width: int) -> float:
        """The keys and values of that many tokens."""
        return tokens * 2 * self.cached.keys * width


def _text_tower(layers: Any, hidden: int) -> Tower:
    """Where layers differ, it has their mean widths."""
    attending = [layer.self_attn for layer in layers if hasattr(layer, "self_attn")]
    recurrent = [layer.linear_attn for layer in layers if hasattr(layer, "linear_attn")]
    return Tower(
        len(layers),
        hidden,
        round(fmean(layer.mlp.down_proj.in_features for layer in layers)),
        round(fmean(each.o_proj.in_features for each in attending)),
        round(fmean(each.o_proj.in_features / each.num_key_value_groups for each in attending)),
        gated=True,
        head_norms=hasattr(attending[0], "q_norm"),
        norms=sum(name.endswith("norm") for name, _ in layers[0].named_children()),
        recurrent=max(map(_delta_rule_bytes, recurrent), default=0),
        recurrent_share=len(recurrent) / len(layers),
        widest=max(layer.mlp.down_proj.in_features for layer in layers),
    )


def _delta_rule_bytes(layer: Any) -> float:
    """transformers computes it in float32, in chunks of 64 tokens. The counts of copies are fitted to measurements."""
    head = 10 * layer.head_k_dim + 4 * layer.head_v_dim + 5 * 64 + layer.head_k_dim * layer.head_v_dim / 64
    return float(4 * (layer.num_v_heads * head + 2 * layer.conv_dim))


def _vision_tower(config: Any, modules: list[torch.nn.Module]) -> Tower:
    if not modules:
        return Tower(0, 0, 0, 0, 0, False)
    vision = config.vision_config
    depth = getattr(vision, "depth", None) or vision.num_hidden_layers
    gated = any(name.endswith("0.mlp.gate_proj") for module in modules for name, _ in module.named_modules())
    return Tower(depth, vision.hidden_size, vision.intermediate_size, vision.hidden_size, vision.hidden_size, gated)


def _count(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


@dataclass(frozen=True)
class Training:
    """The settings of a training run that its memory depends on."""

    width: int
    """Bytes in a weight and in an activation: 2 for bfloat16, and 4 for float32."""
    rank: int = 0
    """Of the LoRA adapter, or 0 for full tuning."""
    vision: bool = False
    reference: bool = False
    checkpointing: bool = True
    devices: int = 1
    sharded: bool = False
    fused: bool = False
    """Each norm is one kernel, as on a GPU."""
    four_bit: bool = False

    def trained(self, shape: Shape) -> int:
        whole = shape.parameters - shape.unused_parameters - (0 if self.vision else shape.vision_parameters)
        return self.rank * (shape.lora_parameters + self.vision * shape.vision_lora_parameters) or whole


@dataclass(frozen=True)
class MicroBatch:
    """`prompts` prompts, each with these completions. A prompt's length includes its `image_tokens`."""

    prompts: int
    prompt_tokens: int
    image_tokens: int
    completions: tuple[int, ...]

    @property
    def completion_tokens(self) -> int:
        return self.prompts * sum(self.completions)

    @property
    def tokens(self) -> int:
        return self.prompts * self.prompt_tokens + self.completion_tokens


def resident(shape: Shape, training: Training) -> Parts:
    """What stays on the device between steps. An adapter is float32, and its reference is a second adapter."""
    trained, share = training.trained(shape), training.devices if training.sharded else 1
    adapter = 4 * trained if training.rank else 0
    weights = shape.weights(training.width, in_four_bits=training.four_bit)
    # Adam's two moments are float32. A bfloat16 weight also has its rounding error carried.
    state = 10 if training.width == 2 and not training.rank else 8
    return {
        "weights": (weights + adapter) / share,
        "reference": (adapter or weights) / share if training.reference else 0,
        "optimizer": state * trained / share,
    }


def training_step(shape: Shape, training: Training, batch: MicroBatch) -> Parts:
    """The peak of a step: early in a backward pass, while the gradients of an earlier micro-batch are there."""
    width = training.width
    fused = training.fused and shape.plain_norms
    options = {"trained": not training.rank, "checkpointing": training.checkpointing, "fused": fused}
    gradients = training.trained(shape) * (4 if training.rank else width)
    parts = resident(shape, training) | {"gradients": gradients / (training.devices if training.sharded else 1)}
    if training.sharded:  # all outside the layers is one unit, and a layer is fetched while another runs
        whole = shape.parameters - shape.layer_parameters + 2 * shape.layer_parameters / shape.text.layers
        parts["communication"] = whole * width * (3 + training.reference)
    elif training.devices > 1:  # DDP's buckets
        parts["communication"] = gradients

    # Each branch of the tree attends to its own copy of its prompt's keys and values.
    copies = shape.cache(batch.prompts * (len(batch.completions) - 1) * batch.prompt_tokens, width)
    activations = shape.text.activations(batch.tokens, width, **options) + (0 if training.checkpointing else copies)
    layer = shape.text.backward(batch.tokens, width, **options) + copies / shape.text.layers
    patches = batch.prompts * batch.image_tokens * shape.patches_per_token
    if training.vision:
        activations += shape.vision.activations(patches, width, **options)
        layer = max(layer, shape.vision.backward(patches // batch.prompts, width, **options))
    logits = 12 * min(LOGITS, batch.completion_tokens * shape.vocabulary)  # their log-softmax and two gradients
    head = 0 if training.rank else shape.vocabulary * shape.text.hidden * width  # its gradient, before it is added
    encoding = shape.vision.working(patches // batch.prompts, width)
    return parts | {"activations": max(activations + max(logits, logits / 3 + head, layer), encoding)}


def decoding(shape: Shape, width: int, batch: MicroBatch) -> Parts:
    """Beside the weights, for the embedded engine. Its cache has a row for each completion, as long as the longest."""
    rows = batch.prompts * len(batch.completions)
    cache = rows * shape.cached.row(batch.prompt_tokens + max(batch.completions), width)
    prefill = shape.text.working(batch.prompts * batch.prompt_tokens, width)
    encoding = shape.vision.working(batch.image_tokens * shape.patches_per_token, width)
    # While the cache grows, the old one and the new one exist together.
    return {"kv_cache": 2 * cache, "activations": max(prefill, encoding, 16 * rows * shape.vocabulary)}
