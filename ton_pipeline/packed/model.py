"""The forward pass over a packed row. Shapes: T tokens, D width, A position axes, E completion tokens."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ton_pipeline.packed import backends, head
from ton_pipeline.packed.attention import Layout
from ton_pipeline.packed.backends.plain import Backend
from ton_pipeline.packed.family import ModelFamily
from ton_pipeline.packed.packing import Pack, Row, pack_rows
from ton_pipeline.packed.sequences import Prompt


class FeatureStore(Protocol):
    def get(self, image: Path, encode: Callable[[Path], Tensor]) -> Tensor: ...


class PackedModel:
    """A transformers model of a known family, run on packed rows.

    `end_ids` end a completion, and `pixels` gives the vision tower's inputs for an image.
    `cache` holds the features of a frozen vision tower. Without it the tower runs in each pass, with gradients.
    `backend` is by default the one for the model's device.
    """

    def __init__(
        self,
        model: Any,
        family: ModelFamily,
        end_ids: frozenset[int],
        pixels: Callable[[Path], dict[str, Tensor]],
        cache: FeatureStore | None = None,
        backend: type[Backend] | None = None,
    ) -> None:
        self.model, self.family, self.end_ids, self.pixels, self.cache = model, family, end_ids, pixels, cache
        self.image_id = family.image_id(model.config)
        self.backbone = model.model
        self.language_model = family.decoder(self.backbone)
        self.logit_cap: float | None = getattr(self.language_model.config, "final_logit_softcapping", None)
        model.use_kernels = False  # or each `train` and `eval` would put the Hub's layers, or the plain ones, over ours
        family.prepare(self.language_model)
        backend = backend or backends.backend_for(model.device)
        self.backend = backend(model, family, frozen_tower=cache is not None)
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

    def pack(self, rows: Sequence[Row]) -> Pack:
        return pack_rows(rows, self._positions, self.image_id, self.device, self.backend.tree_layout)

    def log_probs(self, wrapped: nn.Module, rows: Sequence[Row], temperature: float = 1.0) -> list[Tensor]:
        """The log-probability of each completion token. `wrapped` is the model as the trainer holds it."""
        log_probs_E: Tensor = wrapped(packed=lambda: self._log_probs(rows, temperature))
        return list(log_probs_E.split([len(completion) for _, completion in rows]))

    def _log_probs(self, rows: Sequence[Row], temperature: float) -> Tensor:
        whole = self.pack(_inputs(rows))
        features = self._features_of(whole.images)

        def score(part: Sequence[Row], **layer_inputs: Any) -> Tensor:
            pack = whole if part is rows else self.pack(_inputs(part))
            sources = [path[len(prompt.ids) - 1 :] for path, (prompt, _) in zip(pack.paths, part, strict=True)]
            sources_E = torch.cat(sources).to(self.device)
            tokens_E = torch.tensor([token for _, completion in part for token in completion], device=self.device)
            hidden_TD = self.run(pack.ids_T, pack.positions_AT, pack.layout, _in_order(features, pack), **layer_inputs)
            log_softmax = self.backend.token_log_probs
            return head.log_probs(
                self.model.lm_head, hidden_TD, sources_E, tokens_E, temperature, self.logit_cap, log_softmax
            )

        trains_tower = any(each.requires_grad for each in features.values())
        return self.backend.run_pass(score, rows, whole, divisible=not trains_tower)

    def hidden(self, pack: Pack, layout: Layout | None = None) -> Tensor:
        """The last hidden states [T, D] of a pack. Outside decoding every module is called, so hooks see them all."""
        features = _in_order(self._features_of(pack.images), pack)
        return self.run(pack.ids_T, pack.positions_AT, layout or pack.layout, features)

    def run(
        self, ids_T: Tensor, positions_AT: Tensor, layout: Layout, features: Tensor | None = None, **layer_inputs: Any
    ) -> Tensor:
        """The last hidden states [T, D]. `layer_inputs` are a backend's own arguments for each decoder layer."""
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
            **layer_inputs,
            **self.family.language_inputs(positions_AT, is_image_T, features),
            **self.family.token_inputs(self.language_model, ids_T, is_image_T),
        )
        hidden_TD: Tensor = output.last_hidden_state[0]
        return hidden_TD

    def _positions(self, prompt: Prompt) -> Tensor:
        return self.family.positions(self.backbone, torch.tensor(prompt.ids), list(prompt.grids))

    def _features_of(self, images: list[Path]) -> dict[Path, Tensor]:
        images = list(dict.fromkeys(images))
        return dict(zip(images, self.backend.encode_images(self._features, images), strict=True))

    def _features(self, image: Path) -> Tensor:
        if self.cache is None:
            return self._encode(image)
        with torch.no_grad():
            return self.cache.get(image, self._encode).to(self.device)

    def _encode(self, image: Path) -> Tensor:
        return self.family.encode(self.backbone, {k: v.to(self.device) for k, v in self.pixels(image).items()})


def _inputs(rows: Sequence[Row]) -> list[Row]:
    """The rows without each completion's last token, which predicts nothing."""
    return [(prompt, completion[:-1]) for prompt, completion in rows]


def _in_order(features: dict[Path, Tensor], pack: Pack) -> Tensor | None:
    """The features of all the pack's image tokens."""
    return torch.cat([features[image] for image in pack.images], dim=1) if pack.images else None
