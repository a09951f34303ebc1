"""A frozen vision tower on a CPU, with weights that are rearranged once and a GELU inside the product before it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ton_pipeline.packed.backends.cpu.projection import Projection

SIGLIP_MLPS = ("Idefics3VisionMLP", "SmolVLMVisionMLP", "SiglipMLP")
SIGLIP_EMBEDDINGS = ("Idefics3VisionEmbeddings", "SmolVLMVisionEmbeddings", "SiglipVisionEmbeddings")


class FrozenTower:
    """It copies a layer's weights when the first image comes, so a run whose features are all cached copies none."""

    def __init__(self, towers: Sequence[nn.Module]) -> None:
        self._towers = towers
        self._projection = functools.cache(lambda layer: Projection([layer], layer.weight.dtype))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        for module, forward in self._forwards.items():
            vars(module).update(forward=forward)
        try:
            yield
        finally:
            for module in self._forwards:
                del module.forward

    @functools.cached_property
    def _forwards(self) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
        forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {}
        for module in (each for tower in self._towers for each in tower.modules()):
            if _is_plain(module):
                forwards[module] = functools.partial(self._linear, module)
            elif _is_siglip_mlp(module):
                forwards[module] = functools.partial(self._mlp, module)
            elif type(module).__name__ in SIGLIP_EMBEDDINGS:
                forwards[module] = functools.partial(_contiguous, module)
        return forwards

    def _linear(self, layer: nn.Module, inputs: Tensor) -> Tensor:
        return self._projection(layer)(inputs, None)

    def _mlp(self, mlp: Any, inputs: Tensor) -> Tensor:
        first, second = self._projection(mlp.fc1), self._projection(mlp.fc2)
        return second.forward(first.with_gelu(inputs.flatten(0, -2).to(first.dtype))).view(inputs.shape)


def _contiguous(embeddings: nn.Module, *args: Any, **options: Any) -> Tensor:
    """The patches come transposed, and every layer's residual sum would keep them so."""
    patches: Tensor = type(embeddings).forward(embeddings, *args, **options)
    return patches.contiguous()


def _is_plain(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) and layer.weight.is_floating_point() and "forward" not in vars(layer)


def _is_siglip_mlp(module: Any) -> bool:
    known = type(module).__name__ in SIGLIP_MLPS and module.config.hidden_act == "gelu_pytorch_tanh"
    return known and _is_plain(module.fc1) and _is_plain(module.fc2)
