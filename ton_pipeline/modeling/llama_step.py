"""A decoding step of `llama_layer`'s model on a CPU, in as few operations as it takes.

With a few rows, starting an operation costs more than its arithmetic. So the layers share buffers, whose views are made
once. The buffers are float32, which spares the norms their casts and gives the adapters' small products to a library
that starts faster. The weights and the cache keep their precision. R counts rows, K key heads and G queries of a key.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu

from ton_pipeline.modeling.attention import AMX
from ton_pipeline.modeling.kv_cache import KvCache
from ton_pipeline.modeling.projection import Adapted


class LlamaStep:
    def __init__(self, language_model: Any, products: Mapping[nn.Module, Sequence[Adapted]]) -> None:
        self._model, self._attention = language_model, language_model.layers[0].self_attn
        self._layers = [
            (_Norm(layer.input_layernorm), _Norm(layer.post_attention_layernorm), *products[layer])
            for layer in language_model.layers
        ]
        self._last_norm = _Norm(language_model.norm)

    @torch.inference_mode()
    @torch.autocast("cpu", enabled=False)
    def __call__(self, embeds_RD: Tensor, positions_1R: Tensor, cache: KvCache) -> Tensor:
        config, depth, rows = self._model.config, self._attention.head_dim, len(embeds_RD)
        heads, key_heads = config.num_attention_heads, config.num_key_value_heads
        hidden_RD = embeds_RD.to(torch.float32, copy=True)
        change_RD, wide_RI = torch.empty_like(hidden_RD), hidden_RD.new_empty(rows, 2 * config.intermediate_size)
        gate_RI, up_RI = wide_RI.chunk(2, dim=1)
        heads_RHD = hidden_RD.new_empty(rows, heads + 2 * key_heads, depth)
        bias, slots = cache.slots()
        # The heads that share a key are its queries, except with AMX, where single queries take a sixth less time.
        groups = heads if AMX and bias.dtype == torch.bfloat16 else key_heads
        query_RKGD, heads_RO = heads_RHD[:, :heads].view(rows, groups, -1, depth), heads_RHD.view(rows, -1)
        key_and_value_R2KD = heads_RHD[:, heads:].view(rows, 2, key_heads, depth)
        rotate = _Rotation(heads_RHD[:, : heads + key_heads], *self._model.rotary_emb(hidden_RD[None], positions_1R))
        attend = functools.partial(scaled_dot_product_attention, scale=self._attention.scaling, enable_gqa=True)

        for (norm, mlp_norm, qkv, out, gate_and_up, down), slot in zip(self._layers, slots, strict=True):
            qkv.write(heads_RO, norm(hidden_RD))
            rotate()
            slot.newest_R2KD.copy_(key_and_value_R2KD)
            attended = attend(query_RKGD.to(bias.dtype), slot.keys_RKCD, slot.values_RKCD, bias)
            hidden_RD += out.write(change_RD, attended.reshape(rows, -1))
            gate_and_up.write(wide_RI, mlp_norm(hidden_RD))
            hidden_RD += down.write(change_RD, silu(gate_RI).mul_(up_RI))
        return self._last_norm(hidden_RD)


class _Norm:
    """w x / sqrt(mean(x²) + ε) = sqrt(D) w x / hypot(|x|, sqrt(D ε))."""

    def __init__(self, layer: Any) -> None:
        self._weight_D = layer.weight.detach().float() * math.sqrt(len(layer.weight))
        self._floor = torch.tensor(math.sqrt(len(layer.weight) * layer.variance_epsilon))

    def __call__(self, hidden_RD: Tensor) -> Tensor:
        length_R1 = torch.linalg.vector_norm(hidden_RD, dim=1, keepdim=True)
        return (hidden_RD * self._weight_D).div_(length_R1.hypot_(self._floor))


class _Rotation:
    """The rotary embedding, in place: (a, b) becomes (a cos - b sin, b cos + a sin)."""

    def __init__(self, heads_RHD: Tensor, cos_1RD: Tensor, sin_1RD: Tensor) -> None:
        self._first, self._second = heads_RHD.chunk(2, dim=2)
        self._cos, self._sin = (each[0, :, None].chunk(2, dim=2)[0] for each in (cos_1RD, sin_1RD))

    def __call__(self) -> None:
        turned = self._first * self._sin
        self._first.mul_(self._cos).addcmul_(self._second, self._sin, value=-1)
        torch.addcmul(turned, self._second, self._cos, out=self._second)
