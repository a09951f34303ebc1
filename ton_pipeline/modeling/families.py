"""What differs between model families: image size, image features, positions and LoRA targets."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from ton_pipeline.modeling.attention import TOWER

NO_IMAGE = -1
"""The image token of a text-only model, which equals none of its tokens."""
_PROJECTIONS = r"\.layers\.\d+\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj"


class Family:
    """`backbone` is the model without its head. Shapes: T tokens, N image tokens, D width, A position axes."""

    language_model: str
    vision_modules: tuple[str, ...]
    coordinates = "unit"

    @property
    def lora_targets(self) -> str:
        # A bare `q_proj` would also match the vision tower, and spoil the cached features.
        return rf"model\.{self.language_model}{_PROJECTIONS}"

    def decoder(self, backbone: Any) -> Any:
        return getattr(backbone, self.language_model)

    def limit_images(self, processor: Any, config: Any, min_pixels: int, max_pixels: int) -> dict[str, Any]:
        """Sets the processor's image size, and returns the same as arguments for vLLM's copy of it."""
        raise NotImplementedError

    def suits_vllm(self, config: Any, max_pixels: int) -> bool:
        return True

    def patches_per_token(self, config: Any) -> int:
        raise NotImplementedError

    def image_tokens(self, config: Any, max_pixels: int) -> int:
        """The most tokens that one image takes."""
        return int(max_pixels // (config.vision_config.patch_size**2 * self.patches_per_token(config)))

    def encode(self, backbone: Any, pixels: dict[str, Tensor]) -> Tensor:
        """One image's features [layers, N, D]. The first layer takes the place of the image tokens."""
        raise NotImplementedError

    def positions(self, backbone: Any, ids_T: Tensor, grids: list[Tensor]) -> Tensor:
        """Position ids [A, T] of a prompt."""
        return torch.arange(len(ids_T))[None]

    def language_inputs(self, positions_AT: Tensor, is_image_T: Tensor, features: Tensor | None) -> dict[str, Any]:
        return {"position_ids": positions_AT}

    def join_windows(self, backbone: Any) -> None:
        """Makes each layer of the vision tower attend in one call, where it would make one for each window."""

    def vision(self, backbone: Any) -> list[nn.Module]:
        return [getattr(backbone, name) for name in self.vision_modules]


class TextOnly(Family):
    """The backbone is itself the language model."""

    vision_modules = ()

    @property
    def lora_targets(self) -> str:
        return rf"model{_PROJECTIONS}"

    def decoder(self, backbone: Any) -> Any:
        return backbone

    def limit_images(self, processor: Any, config: Any, min_pixels: int, max_pixels: int) -> dict[str, Any]:
        return {}

    def patches_per_token(self, config: Any) -> int:
        return 0

    def image_tokens(self, config: Any, max_pixels: int) -> int:
        return 0


class SmolVlm(Family):
    language_model = "text_model"
    vision_modules = ("vision_model", "connector")

    def limit_images(self, processor: Any, config: Any, min_pixels: int, max_pixels: int) -> dict[str, Any]:
        cell = config.vision_config.patch_size * config.scale_factor
        cells = max(1, min(config.vision_config.image_size, math.isqrt(max_pixels)) // cell)
        edge = {"longest_edge": cells * cell}
        options = {"size": edge, "max_image_size": edge, "do_image_splitting": False}
        processor.image_processor = type(processor.image_processor).from_dict(
            processor.image_processor.to_dict() | options
        )
        processor.image_seq_len = cells**2
        return {**options, "image_seq_len": cells**2}

    def suits_vllm(self, config: Any, max_pixels: int) -> bool:
        """vLLM's engine dies on an image of another size than the tower's own."""
        return bool(max_pixels >= config.vision_config.image_size**2)

    def patches_per_token(self, config: Any) -> int:
        return int(config.scale_factor**2)

    def image_tokens(self, config: Any, max_pixels: int) -> int:
        return super().image_tokens(config, min(max_pixels, config.vision_config.image_size**2))

    def encode(self, backbone: Any, pixels: dict[str, Tensor]) -> Tensor:
        output = backbone.get_image_features(pixels["pixel_values"], pixels.get("pixel_attention_mask"))
        features: Tensor = output.pooler_output[0]
        return features.reshape(1, -1, features.shape[-1])


class QwenVl(Family):
    language_model = "language_model"
    vision_modules = ("visual",)
    coordinates = "pixels"

    def limit_images(self, processor: Any, config: Any, min_pixels: int, max_pixels: int) -> dict[str, Any]:
        size = {"shortest_edge": min_pixels, "longest_edge": max_pixels}
        saved = {k: v for k, v in processor.image_processor.to_dict().items() if not k.endswith("_pixels")}
        processor.image_processor = type(processor.image_processor).from_dict(saved | {"size": size})
        return {"min_pixels": min_pixels, "max_pixels": max_pixels}

    def patches_per_token(self, config: Any) -> int:
        return int(config.vision_config.spatial_merge_size**2)

    def encode(self, backbone: Any, pixels: dict[str, Tensor]) -> Tensor:
        output = backbone.get_image_features(pixels["pixel_values"], pixels["image_grid_thw"])
        deeper = getattr(output, "deepstack_features", None) or []
        return torch.stack([output.pooler_output[0], *(layer[0] for layer in deeper)])

    def positions(self, backbone: Any, ids_T: Tensor, grids: list[Tensor]) -> Tensor:
        is_image_1T = (ids_T == backbone.config.image_token_id).int()[None]
        grid = torch.cat(grids) if grids else None
        positions_A1T: Tensor = backbone.get_rope_index(ids_T[None], is_image_1T, image_grid_thw=grid)[0]
        return positions_A1T[:, 0]

    def language_inputs(self, positions_AT: Tensor, is_image_T: Tensor, features: Tensor | None) -> dict[str, Any]:
        return {"position_ids": positions_AT[:, None]}

    def join_windows(self, backbone: Any) -> None:
        backbone.visual.config._attn_implementation = TOWER


class Qwen3Vl(QwenVl):
    coordinates = "thousandths"

    def language_inputs(self, positions_AT: Tensor, is_image_T: Tensor, features: Tensor | None) -> dict[str, Any]:
        inputs = super().language_inputs(positions_AT, is_image_T, features)
        if features is not None:
            inputs |= {"visual_pos_masks": is_image_T[None], "deepstack_visual_embeds": list(features[1:])}
        return inputs


FAMILIES: dict[str, Family] = {
    "idefics3": SmolVlm(),
    "smolvlm": SmolVlm(),
    "qwen2_5_vl": QwenVl(),
    "qwen3_vl": Qwen3Vl(),
    "llama": TextOnly(),
    "qwen2": TextOnly(),
}


def image_token(config: Any) -> int:
    return int(getattr(config, "image_token_id", NO_IMAGE))


def auto_class(config: Any) -> Any:
    return AutoModelForCausalLM if image_token(config) == NO_IMAGE else AutoModelForImageTextToText


def family_of(config: Any) -> Family | None:
    """None for a model that must take the plain path. Packed attention has no sliding window."""
    if "sliding_attention" in (getattr(config.get_text_config(), "layer_types", None) or ()):
        return None
    return FAMILIES.get(config.model_type)
