"""A LoRA layer in three matmuls and nothing else: y = (b + (x A) B) + x Wᵀ. Shapes are those of `backends/lora.py`.

The base layer's matmul comes last and adds to the rest, so no pass over the wide output is spent on the sum. A
checkpointed layer that is run again also stops before its last such matmul, whose result no gradient needs.
"""

from typing import Any

from torch import Tensor, nn

from ton_pipeline.packed.backends import lora
from ton_pipeline.packed.forwards import set_forward


def add_adapters_first(model: nn.Module) -> None:
    """For the adapters on plain linear layers. A 4-bit layer has a matmul of its own."""
    for layer in filter(lora.is_lora, model.modules()):
        if type(layer.base_layer) is nn.Linear:
            set_forward(layer, _forward)


def _forward(layer: Any, inputs: Tensor, *args: Any, **options: Any) -> Tensor:
    base = layer.base_layer
    if args or options or inputs.dtype != base.weight.dtype or not lora.has_one_plain_adapter(layer):
        return lora.fused_forward(layer, inputs, *args, **options)
    (name,) = layer.active_adapters
    rows_NI = inputs.reshape(-1, inputs.shape[-1])
    low_NR = nn.functional.linear(rows_NI, layer.lora_A[name].weight) * layer.scaling[name]
    sum_NO = nn.functional.linear(low_NR, layer.lora_B[name].weight, base.bias)
    return sum_NO.addmm_(rows_NI, base.weight.T).view(*inputs.shape[:-1], -1)
