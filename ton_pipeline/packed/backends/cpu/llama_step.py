"""A decoding step of `llama_layer`'s model on a CPU: torch makes the products, and `llama_step.c` does the rest.

With a few rows, starting one of torch's operations costs more than its arithmetic, and its attention reads each key
once for every query head. R rows of W tokens make T tokens.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from ton_pipeline.packed.backends.cpu.compiling import Library, compiled
from ton_pipeline.packed.backends.cpu.llama_layer import norms
from ton_pipeline.packed.backends.cpu.projection import Adapted
from ton_pipeline.packed.kv_cache import KvCache

TYPES = {torch.float32: "float32", torch.bfloat16: "bfloat16"}
AdaptedProducts = Mapping[nn.Module, Sequence[Adapted]]


class LlamaStep:
    def __init__(self, language_model: Any, products: AdaptedProducts, library: Library, dtype: torch.dtype) -> None:
        self._model, self._dtype, self._cached = language_model, dtype, next(iter(products.values()))[0].dtype
        self._layers = [
            ([*map(_weight, norms(layer))], [each.of_few_rows for each in products[layer]])
            for layer in language_model.layers
        ]
        self._add_and_norm, self._attend, self._swiglu = map(library.function, ("add_and_norm", "attend", "swiglu"))

    @classmethod
    def of(cls, language_model: Any, products: AdaptedProducts) -> Self | None:
        """None without a compiler, or where the products do not all give one type that the C code knows."""
        config, every = language_model.config, [product for own in products.values() for product in own]
        cached, dtypes = every[0].dtype, {product.few_rows_dtype for product in every}
        if cached not in TYPES or len(dtypes) > 1:
            return None
        (dtype,) = dtypes
        library = compiled(
            Path(__file__).with_suffix(".c"),
            HIDDEN=config.hidden_size,
            INTERMEDIATE=config.intermediate_size,
            KEY_HEADS=config.num_key_value_heads,
            GROUP=config.num_attention_heads // config.num_key_value_heads,
            DEPTH=language_model.layers[0].self_attn.head_dim,
            Cached=TYPES[cached],
            Value=TYPES[dtype],
        )
        return cls(language_model, products, library, dtype) if library else None

    @torch.inference_mode()
    @torch.autocast("cpu", enabled=False)
    def __call__(self, embeds_RWD: Tensor, positions_1R: Tensor, cache: KvCache) -> Tensor:
        """The last hidden states [R, W, D]. The positions are those of each row's first token."""
        config, (rows, width, _), (store, visible_RC) = self._model.config, embeds_RWD.shape, cache.contents()
        tokens, epsilon, (room, depth) = rows * width, float(config.rms_norm_eps), store.shape[-2:]
        hidden_TD = embeds_RWD.flatten(0, 1).to(torch.float32, copy=True)
        change_TD, normed_TD, attended_TO, gated_TI = (
            torch.zeros(tokens, size, dtype=self._dtype)
            for size in (*2 * [config.hidden_size], config.num_attention_heads * depth, config.intermediate_size)
        )
        angles = self._model.rotary_emb(hidden_TD[None], (positions_1R[..., None] + torch.arange(width)).flatten(1))
        assert (store.dtype, angles[0].shape) == (self._cached, (1, tokens, depth))
        sizes = rows, width, visible_RC.shape[1], room, torch.get_num_threads()

        for (weights, (qkv, out, gate_and_up, down)), keys, values in zip(self._layers, *store.unbind(1), strict=True):
            self._add_and_norm(hidden_TD, change_TD, weights[0], normed_TD, tokens, epsilon)
            self._attend(qkv(normed_TD), *angles, keys, values, visible_RC, attended_TO, *sizes)
            self._add_and_norm(hidden_TD, out(attended_TO), weights[1], normed_TD, tokens, epsilon)
            self._swiglu(gate_and_up(normed_TD), gated_TI, tokens)
            change_TD = down(gated_TI)
        self._add_and_norm(hidden_TD, change_TD, _weight(self._model.norm), normed_TD, tokens, epsilon)
        return normed_TD.view(rows, width, -1)


def _weight(norm: Any) -> Tensor:
    weight_D: Tensor = norm.weight.detach().float()
    return weight_D
