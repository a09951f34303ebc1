"""A frozen vision tower on `FusedLinear` layers, with SigLIP's GELU inside the matmul before it."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ton_pipeline.packed.backends.cpu.fused_linear import FusedLinear
from ton_pipeline.packed.forwards import Forward, original_forward

SIGLIP_MLPS = ("Idefics3VisionMLP", "SmolVLMVisionMLP", "SiglipMLP")
SIGLIP_EMBEDDINGS = ("Idefics3VisionEmbeddings", "SmolVLMVisionEmbeddings", "SiglipVisionEmbeddings")


def tower_forwards(towers: Sequence[nn.Module]) -> dict[nn.Module, Forward]:
    """A layer's weights are copied when the first image comes, so a run whose features are all cached copies none."""

    @functools.cache
    def fused(layer: Any) -> FusedLinear:
        return FusedLinear((layer,), layer.weight.dtype)

    def linear(layer: nn.Module, inputs: Tensor) -> Tensor:
        return fused(layer)(inputs)

    def mlp(module: Any, inputs: Tensor) -> Tensor:
        first, second = fused(module.fc1), fused(module.fc2)
        return second.matmul(first.matmul_and_gelu(inputs.flatten(0, -2).to(first.dtype))).view(inputs.shape)

    forwards: dict[nn.Module, Forward] = {}
    for module in (each for tower in towers for each in tower.modules()):
        if type(module) is nn.Linear:
            forwards[module] = functools.partial(linear, module)
        elif _is_siglip_mlp(module):
            forwards[module] = functools.partial(mlp, module)
        elif type(module).__name__ in SIGLIP_EMBEDDINGS:
            forwards[module] = functools.partial(_contiguous, module)
    return forwards


def _contiguous(embeddings: nn.Module, *args: Any, **options: Any) -> Tensor:
    """The patches come transposed, and every layer's residual sum would keep them so."""
    return original_forward(embeddings, *args, **options).contiguous()


def _is_siglip_mlp(module: Any) -> bool:
    known = type(module).__name__ in SIGLIP_MLPS and module.config.hidden_act == "gelu_pytorch_tanh"
    return known and type(module.fc1) is nn.Linear and type(module.fc2) is nn.Linear
