"""The decoder layer of Llama and Qwen2 in four matmuls, where transformers makes seven.

h = x + O attention(rotate(Q n), rotate(K n), V n), with n = norm(x)
y = h + Down(silu(Gate m) · Up m), with m = norm(h)
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ton_pipeline.packed.attention import AttentionSpec
from ton_pipeline.packed.backends.cpu.fused_linear import LinearGroup
from ton_pipeline.packed.backends.cpu.fused_ops import rms_norm, rotated_heads, swiglu
from ton_pipeline.packed.forwards import Forward, original_forward

LayerLinears = Mapping[nn.Module, Sequence[Forward]]
"""For each decoder layer, a function for each of its `linear_groups`."""


def fits(layer: Any) -> bool:
    return (
        type(layer).__name__ in ("LlamaDecoderLayer", "Qwen2DecoderLayer")
        and layer.mlp.config.hidden_act == "silu"
        and all(weight.is_floating_point() for weight in layer.parameters())
    )


def linear_groups(layer: Any) -> list[LinearGroup]:
    """Its linear layers, grouped by their input."""
    attn, mlp = layer.self_attn, layer.mlp
    return [(attn.q_proj, attn.k_proj, attn.v_proj), (attn.o_proj,), (mlp.gate_proj, mlp.up_proj), (mlp.down_proj,)]


def norms(layer: Any) -> tuple[nn.Module, ...]:
    return layer.input_layernorm, layer.post_attention_layernorm


def forward(layer: Any, hidden_1TD: Tensor, *args: Any, linears: LayerLinears | None = None, **options: Any) -> Tensor:
    """A call that brings no `linears` goes to transformers' own code.

    They come as an argument so that a layer which activation checkpointing runs again gets them again.
    """
    if not linears:
        return original_forward(layer, hidden_1TD, *args, **options)
    qkv, out, gate_and_up, down = linears[layer]
    attn, hidden_TD = layer.self_attn, hidden_1TD.squeeze(0)

    heads_THD = qkv(rms_norm(layer.input_layernorm, hidden_TD)).view(len(hidden_TD), -1, attn.head_dim)
    query, key, value = rotated_heads(heads_THD, attn.config.num_key_value_heads, *options["position_embeddings"])
    attended = options["layout"].attend(attn.layer_idx, query, key, value, AttentionSpec(attn.scaling))
    hidden_TD = hidden_TD + out(attended.reshape(len(hidden_TD), -1))

    gated_TI = swiglu(gate_and_up(rms_norm(layer.post_attention_layernorm, hidden_TD)))
    return (hidden_TD + down(gated_TI))[None]
