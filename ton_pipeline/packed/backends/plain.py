"""The backend interface, and its plain implementation, which is correct on any device."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ton_pipeline.packed import head
from ton_pipeline.packed.attention import Branch, Layout, TreeLayout, register_attention
from ton_pipeline.packed.backends import lora
from ton_pipeline.packed.family import ModelFamily
from ton_pipeline.packed.forwards import Forward
from ton_pipeline.packed.kv_cache import KvCache, Prefill
from ton_pipeline.packed.packing import Pack, Row

RunModel = Callable[[Tensor, Tensor, Layout], Tensor]
"""From token ids, their positions and a layout to the last hidden states."""


class Score(Protocol):
    def __call__(self, part: Sequence[Row], **layer_inputs: Any) -> Tensor:
        """The log-probabilities of these rows' completion tokens, joined. `layer_inputs` reach each decoder layer."""


class Backend:
    """A device's subclass overrides the methods that it can do faster, and must compute the same up to rounding.

    No result may depend on an earlier call. Otherwise a resumed run would differ from an unbroken one.
    """

    attention = register_attention("ton")
    """The name of its attention implementation in transformers."""
    fuses_norms = False
    """Each RMS norm is one kernel, which keeps less for the gradient."""

    def __init__(self, model: Any, family: ModelFamily, *, frozen_tower: bool) -> None:
        """Prepares the model's layers. `frozen_tower` promises that the vision tower's weights will not change."""
        self._model = model
        self._language_model = family.decoder(model.model)
        rope_type = str(self._language_model.rotary_emb.rope_type)
        self._rope_follows_length = "dynamic" in rope_type or "longrope" in rope_type
        """Python then sets its frequencies in each pass, so passes can be neither recorded nor run in parallel."""
        model.set_attn_implementation(self.attention)
        lora.fuse_adapters(model)

    def encode_images(self, encode: Callable[[Path], Tensor], images: Sequence[Path]) -> list[Tensor]:
        return [encode(image) for image in images]

    def tree_layout(self, branches: Sequence[Branch], is_image_T: Tensor, device: torch.device) -> TreeLayout:
        """What computes attention over a pack's tree."""
        return TreeLayout(branches, is_image_T, device)

    def run_pass(self, score: Score, rows: Sequence[Row], pack: Pack, *, divisible: bool) -> Tensor:
        """`score(rows)`. `pack` is the tree of all the rows. If it is `divisible`, parts of it may be scored apart."""
        return score(rows)

    def token_log_probs(self, logits_CV: Tensor, tokens_C: Tensor, temperature: float) -> Tensor:
        return head.token_log_probs(logits_CV, tokens_C, temperature)

    def decoding_forwards(self, max_tokens: int) -> dict[nn.Module, Forward]:
        """What stands in for these layers during one call of the decoder, in which no weight changes."""
        return lora.inference_forwards(self._language_model, self._compute_dtype())

    def free_bytes(self) -> float:
        """The memory that limits a batch of decoding. Main memory is no limit: rows never written take none."""
        return math.inf

    def kv_cache(self, prefill: Prefill, rows: int) -> KvCache:
        return KvCache(prefill, rows)

    def decode_step(self, run: RunModel, ids_R: Tensor, positions_AR: Tensor, cache: KvCache) -> Tensor:
        """The last hidden states [R, D] after one more token in each row of a cache from `kv_cache`."""
        return run(ids_R, positions_AR, cache)

    def _compute_dtype(self) -> torch.dtype:
        """The precision in which linear layers multiply at this moment."""
        weight: Tensor = self._model.lm_head.weight
        device = weight.device.type
        return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
