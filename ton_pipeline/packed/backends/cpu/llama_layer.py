"""The decoder layer of Llama and Qwen2 in four products, where transformers makes seven. It is for a CPU.

h = x + O attention(rotate(Q n), rotate(K n), V n), with n = norm(x)
y = h + Down(silu(Gate m) · Up m), with m = norm(h)
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ton_pipeline.packed.attention import Sight
from ton_pipeline.packed.backends.cpu.llama_ops import norm, rotated_heads, swiglu

Product = Callable[[Tensor], Tensor]
Products = Mapping[nn.Module, Sequence[Product]]
"""For each decoder layer, what computes its `projections`."""


def fits(layer: Any) -> bool:
    return (
        type(layer).__name__ in ("LlamaDecoderLayer", "Qwen2DecoderLayer")
        and layer.mlp.config.hidden_act == "silu"
        and all(weight.is_cpu and weight.is_floating_point() for weight in layer.parameters())
    )


def projections(layer: Any) -> list[tuple[nn.Module, ...]]:
    """Its linear layers, grouped by their input."""
    own, mlp = layer.self_attn, layer.mlp
    return [(own.q_proj, own.k_proj, own.v_proj), (own.o_proj,), (mlp.gate_proj, mlp.up_proj), (mlp.down_proj,)]


def norms(layer: Any) -> tuple[nn.Module, ...]:
    return layer.input_layernorm, layer.post_attention_layernorm


def accept_products(layer: nn.Module) -> None:
    """A call that brings no `products` goes to transformers' own code."""
    vars(layer).update(forward=functools.partial(_forward, layer))


def _forward(layer: Any, hidden_1TD: Tensor, *args: Any, products: Products | None = None, **options: Any) -> Tensor:
    if not products:
        output: Tensor = type(layer).forward(layer, hidden_1TD, *args, **options)
        return output
    (qkv, out, gate_and_up, down), own, hidden_TD = products[layer], layer.self_attn, hidden_1TD.squeeze(0)
    heads_THD = qkv(norm(layer.input_layernorm, hidden_TD)).view(len(hidden_TD), -1, own.head_dim)
    query, key, value = rotated_heads(heads_THD, own.config.num_key_value_heads, *options["position_embeddings"])
    attended = options["layout"].attend(own.layer_idx, query, key, value, Sight(own.scaling))
    hidden_TD = hidden_TD + out(attended.reshape(len(hidden_TD), -1))
    return (hidden_TD + down(swiglu(gate_and_up(norm(layer.post_attention_layernorm, hidden_TD)))))[None]
