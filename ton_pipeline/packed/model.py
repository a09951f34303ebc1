"""The forward pass over a packed row."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ton_pipeline.models.families import Family, image_token
from ton_pipeline.packed import attention, head
from ton_pipeline.packed.backends.cpu.lean_layers import LeanLayers
from ton_pipeline.packed.backends.cpu.linear import onednn_is_faster, use_onednn
from ton_pipeline.packed.backends.cpu.llama_layer import Products
from ton_pipeline.packed.backends.cpu.threads import at_once, side_by_side
from ton_pipeline.packed.lora import fuse_adapters
from ton_pipeline.packed.norms import fuse_norms
from ton_pipeline.packed.packing import Pack, Row, divide, pack_rows
from ton_pipeline.packed.sequences import Prompt
from ton_pipeline.packed.varlen import Kernel

FEWEST_TOKENS = 128
"""In a part of a divided pass. With fewer, its time goes on reading the weights."""


class FeatureStore(Protocol):
    def get(self, image: Path, encode: Callable[[Path], Tensor]) -> Tensor: ...


class PackedModel:
    """A transformers model of a known family, run on packed rows.

    `end_ids` end a completion, and `pixels` gives the vision tower's inputs for an image.
    `cache` holds the features of a frozen vision tower. Without it the tower runs in each pass, with gradients.
    """

    def __init__(
        self,
        model: Any,
        family: Family,
        end_ids: frozenset[int],
        pixels: Callable[[Path], dict[str, Tensor]],
        cache: FeatureStore | None = None,
    ) -> None:
        self.model, self.family, self.end_ids, self.pixels, self.cache = model, family, end_ids, pixels, cache
        self.image_id = image_token(model.config)
        self.kernel: Kernel | None = None
        self.launch_bound = False
        """Whether a call costs more than its arithmetic, as on a GPU."""
        self.backbone = model.model
        self.language_model = family.decoder(self.backbone)
        self.lean = LeanLayers(model, self.language_model, family.vision(self.backbone) if cache is not None else ())
        self.logit_cap: float | None = getattr(self.language_model.config, "final_logit_softcapping", None)
        model.use_kernels = False  # or each `train` and `eval` would put the Hub's layers, or the plain ones, over ours
        rope_type = str(self.language_model.rotary_emb.rope_type)
        self.rope_follows_length = "dynamic" in rope_type or "longrope" in rope_type
        """Python then sets its frequencies in each pass, so passes can be neither recorded nor run side by side."""
        model.set_attn_implementation(attention.NAME)
        family.prepare(self.language_model)
        if model.device.type == "cpu" and onednn_is_faster():
            use_onednn(model)
        if model.device.type == "cuda":
            self.work_as_on_a_gpu()
        fuse_adapters(model)
        plain_forward = model.forward

        # DDP and FSDP act around `forward`, so packed passes enter through it.
        @functools.wraps(plain_forward)
        def forward(*args: Any, packed: Callable[[], Tensor] | None = None, **kwargs: Any) -> Any:
            return packed() if packed else plain_forward(*args, **kwargs)

        model.forward = forward

    @property
    def device(self) -> torch.device:
        device: torch.device = self.model.device
        return device

    def work_as_on_a_gpu(self, kernel: Kernel | None = None) -> None:
        """Few calls, and decoding steps of one shape. With a `kernel` for attention, any device can work so."""
        self.kernel, self.launch_bound = kernel, True
        self.family.join_windows(self.backbone)
        fuse_norms(self.model)

    def pack(self, rows: Sequence[Row]) -> Pack:
        return pack_rows(rows, self._positions, self.image_id, self.device, self.kernel)

    def log_probs(self, wrapped: nn.Module, rows: Sequence[Row], temperature: float = 1.0) -> list[Tensor]:
        """The log-probability of each completion token. `wrapped` is the model as the trainer holds it."""
        log_probs_E: Tensor = wrapped(packed=lambda: self._log_probs(rows, temperature))
        return list(log_probs_E.split([len(completion) for _, completion in rows]))

    def _log_probs(self, rows: Sequence[Row], temperature: float) -> Tensor:
        """Where a CPU trains only adapters, parts of the tree run side by side."""
        whole, products = self.pack(_inputs(rows)), None if self.launch_bound else self.lean.for_a_pass()
        features = self._features_of(whole.images)

        def score(pack: Pack, own: Sequence[Row]) -> Tensor:
            sources = [path[len(prompt.ids) - 1 :] for path, (prompt, _) in zip(pack.paths, own, strict=True)]
            sources_E = torch.cat(sources).to(self.device)
            tokens_E = torch.tensor([token for _, completion in own for token in completion], device=self.device)
            hidden_TD = self._hidden(pack, features, None, products)
            return head.log_probs(self.model.lm_head, hidden_TD, sources_E, tokens_E, temperature, self.logit_cap)

        def score_part(part: list[int]) -> Tensor:
            own = [rows[row] for row in part]
            return score(self.pack(_inputs(own)), own)

        apart = products and not self.rope_follows_length and not any(each.requires_grad for each in features.values())
        parts = divide(whole, at_once(len(whole.ids_T) // FEWEST_TOKENS)) if apart else []
        if len(parts) < 2:
            return score(whole, rows)
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        order = [row for part in parts for row in part]
        scored = torch.cat(side_by_side(score_part, parts, trained)).split([len(rows[row][1]) for row in order])
        return torch.cat([scored[place] for place in sorted(range(len(rows)), key=order.__getitem__)])

    def hidden(self, pack: Pack, layout: attention.Layout | None = None, products: Products | None = None) -> Tensor:
        return self._hidden(pack, self._features_of(pack.images), layout, products)

    def _hidden(
        self, pack: Pack, features: dict[Path, Tensor], layout: attention.Layout | None, products: Products | None
    ) -> Tensor:
        joined = torch.cat([features[image] for image in pack.images], dim=1) if pack.images else None
        return self.run(pack.ids_T, pack.positions_AT, layout or pack.layout, joined, products)

    def run(
        self,
        ids_T: Tensor,
        positions_AT: Tensor,
        layout: attention.Layout,
        features: Tensor | None = None,
        products: Products | None = None,
    ) -> Tensor:
        """The last hidden states [T, D]."""
        embeds_TD = self.model.get_input_embeddings()(ids_T)
        is_image_T = ids_T == self.image_id
        if features is not None:
            features = features.to(embeds_TD)
            embeds_TD = embeds_TD.masked_scatter(is_image_T[:, None], features[0])
        output = self.language_model(
            inputs_embeds=embeds_TD[None],
            attention_mask=self.family.no_mask(embeds_TD),
            use_cache=False,
            layout=layout,
            **({"products": products} if products else {}),
            **self.family.language_inputs(positions_AT, is_image_T, features),
            **self.family.token_inputs(self.language_model, ids_T, is_image_T),
        )
        hidden_TD: Tensor = output.last_hidden_state[0]
        return hidden_TD

    def _positions(self, prompt: Prompt) -> Tensor:
        return self.family.positions(self.backbone, torch.tensor(prompt.ids), list(prompt.grids))

    def _features_of(self, images: list[Path]) -> dict[Path, Tensor]:
        images = list(dict.fromkeys(images))
        apart = self.device.type == "cpu" and (self.cache is not None or not torch.is_grad_enabled())
        with self.lean.for_a_frozen_tower():
            encoded = side_by_side(self._features, images) if apart else map(self._features, images)
            return dict(zip(images, encoded, strict=True))

    def _features(self, image: Path) -> Tensor:
        if self.cache is None:
            return self._encode(image)
        with torch.no_grad():
            return self.cache.get(image, self._encode).to(self.device)

    def _encode(self, image: Path) -> Tensor:
        return self.family.encode(self.backbone, {k: v.to(self.device) for k, v in self.pixels(image).items()})


def _inputs(rows: Sequence[Row]) -> list[Row]:
    """A completion's last token predicts nothing."""
    return [(prompt, completion[:-1]) for prompt, completion in rows]
