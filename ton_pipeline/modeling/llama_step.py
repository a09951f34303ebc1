"""A decoding step of `llama_layer`'s model on a CPU, in as few operations as it takes.

With a few rows, starting an operation costs more than its arithmetic. So the layers share buffers, whose views are made
once. The hidden state is float32, which spares the norms their casts. The weights and the cache keep their precision.
R rows of W tokens make T tokens.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu

from ton_pipeline.modeling.attention import AMX
from ton_pipeline.modeling.kv_cache import KvCache
from ton_pipeline.modeling.llama_layer import norms
from ton_pipeline.modeling.llama_ops import Norm
from ton_pipeline.modeling.projection import Adapted


class LlamaStep:
    def __init__(self, language_model: Any, products: Mapping[nn.Module, Sequence[Adapted]]) -> None:
        self._model, self._attention = language_model, language_model.layers[0].self_attn
        self._layers = [
            [Norm(each).in_float32 for each in norms(layer)] + [each.of_few_rows for each in products[layer]]
            for layer in language_model.layers
        ]
        self._last_norm = Norm(language_model.norm).in_float32

    @torch.inference_mode()
    @torch.autocast("cpu", enabled=False)
    def __call__(self, embeds_RWD: Tensor, positions_1R: Tensor, cache: KvCache) -> Tensor:
        """The last hidden states [R, W, D]. The positions are those of each row's first token."""
        config, depth, (rows, width, _) = self._model.config, self._attention.head_dim, embeds_RWD.shape
        heads, key_heads = config.num_attention_heads, config.num_key_value_heads
        hidden_TD = embeds_RWD.flatten(0, 1).to(torch.float32, copy=True)
        qkv_TO = hidden_TD.new_empty(rows * width, (heads + 2 * key_heads) * depth)
        heads_THD = qkv_TO.view(rows * width, -1, depth)
        key_and_value_RW2KD = heads_THD[:, heads:].view(rows, width, 2, key_heads, depth)
        positions_1T = (positions_1R[..., None] + torch.arange(width)).flatten(1)
        rotate = _Rotation(heads_THD[:, : heads + key_heads], *self._model.rotary_emb(hidden_TD[None], positions_1T))

        bias, slots = cache.slots(width)
        # One token's heads that share a key are its queries, except with AMX, where that takes a fifth longer.
        grouped = width == 1 and not (AMX and bias.dtype == torch.bfloat16)
        query = heads_THD[:, :heads].view(rows, width, heads, depth)
        query = query.view(rows, key_heads, -1, depth) if grouped else query.transpose(1, 2)
        attend = functools.partial(scaled_dot_product_attention, scale=self._attention.scaling, enable_gqa=True)

        for (norm, mlp_norm, qkv, out, gate_and_up, down), slot in zip(self._layers, slots, strict=True):
            qkv_TO.copy_(qkv(norm(hidden_TD)))
            rotate()
            slot.newest_RW2KD.copy_(key_and_value_RW2KD)
            attended = attend(query.to(bias.dtype), slot.keys_RKCD, slot.values_RKCD, bias)
            hidden_TD += out((attended if grouped else attended.transpose(1, 2)).reshape(rows * width, -1))
            gate_TI, up_TI = gate_and_up(mlp_norm(hidden_TD)).chunk(2, dim=1)
            hidden_TD += down(silu(gate_TI).mul_(up_TI))
        return self._last_norm(hidden_TD).view(rows, width, -1)


class _Rotation:
    """The rotary embedding, in place: (a, b) becomes (a cos - b sin, b cos + a sin)."""

    def __init__(self, heads_THD: Tensor, cos_1TD: Tensor, sin_1TD: Tensor) -> None:
        self._first, self._second = heads_THD.chunk(2, dim=2)
        self._cos, self._sin = (each[0, :, None].chunk(2, dim=2)[0] for each in (cos_1TD, sin_1TD))

    def __call__(self) -> None:
        turned = self._first * self._sin
        self._first.mul_(self._cos).addcmul_(self._second, self._sin, value=-1)
        torch.addcmul(turned, self._second, self._cos, out=self._second)
