"""What differs between model families: image size, image features, positions and LoRA targets."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from ton_pipeline.packed.linear_attention import follow_layouts

NO_IMAGE = -1
"""The image token of a text-only model, which equals none of its tokens."""
ADAPTED = "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj in_proj_qkv in_proj_z out_proj"
"""The names of all the layers that a family's `lora_targets` can match."""
_PROJECTIONS = r"\.layers\.\d+\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj"
_LINEAR_ATTENTION = r"\.layers\.\d+\.linear_attn\.(in_proj_qkv|in_proj_z|out_proj)"


class Family:
    """The models of one architecture, as the fast path and the processor must treat them.

    `backbone` is the model without its head. Shapes: T tokens, N image tokens, D width, A position axes.
    """

    language_model: str
    vision_modules: tuple[str, ...]
    unused_modules: tuple[str, ...] = ()
    coordinates = "unit"
    layer_types: tuple[str, ...] = ("full_attention",)
    """The kinds of layer that the fast path has been checked with, for this family."""

    @property
    def lora_targets(self) -> str:
        # A bare `q_proj` would also match the vision tower, and spoil the cached features.
        return rf"model\.{self.language_model}{_PROJECTIONS}"

    def decoder(self, backbone: Any) -> Any:
        """The language model."""
        return getattr(backbone, self.language_model)

    def limit_images(self, processor: Any, config: Any, min_pixels: int | None, max_pixels: int) -> dict[str, Any]:
        """Sets the processor's image size, and returns the same as arguments for vLLM's copy of it.

        Without `min_pixels` the model's own minimum holds.
        """
        return {}

    def with_image_tokens(self, processor: Any, text: str) -> str | None:
        """The prompt as the processor expands it, where an image's tokens can merge with their neighbours."""
        return None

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
        """The language model's arguments for positions, and for any deeper image features."""
        return {"position_ids": positions_AT}

    def token_inputs(self, decoder: Any, ids_T: Tensor, is_image_T: Tensor) -> dict[str, Any]:
        """What the language model takes from the tokens, besides their embeddings."""
        return {}

    def no_mask(self, like: Tensor) -> Any:
        """An `attention_mask` that stops transformers from building a dense one."""
        return dict.fromkeys(self.layer_types) if len(self.layer_types) > 1 else like.new_empty(1, 1, 0, 0)

    def prepare(self, decoder: Any) -> None:
        """Makes the layers ready for packed rows."""

    def windowed_towers(self, backbone: Any) -> list[nn.Module]:
        """The vision towers that attend within windows, and can pass them all to one variable-length kernel."""
        return []

    def image_id(self, config: Any) -> int:
        return image_token(config)

    def never_sampled(self, config: Any) -> list[int]:
        return placeholders(config)

    def unused(self, backbone: Any) -> list[nn.Module]:
        """The parts that no text or image runs through."""
        return [module for name in self.unused_modules if (module := getattr(backbone, name))]

    def vision(self, backbone: Any) -> list[nn.Module]:
        """The vision tower, and what projects its output for the language model."""
        return [module for name in self.vision_modules if (module := getattr(backbone, name))]


class TextOnly(Family):
    """The backbone is itself the language model."""

    vision_modules = ()

    @property
    def lora_targets(self) -> str:
        return rf"model{_PROJECTIONS}"

    def decoder(self, backbone: Any) -> Any:
        return backbone

    def patches_per_token(self, config: Any) -> int:
        return 0

    def image_tokens(self, config: Any, max_pixels: int) -> int:
        return 0


class SmolVlm(Family):
    language_model = "text_model"
    vision_modules = ("vision_model", "connector")

    def limit_images(self, processor: Any, config: Any, min_pixels: int | None, max_pixels: int) -> dict[str, Any]:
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

    def limit_images(self, processor: Any, config: Any, min_pixels: int | None, max_pixels: int) -> dict[str, Any]:
        min_pixels = min_pixels or min(processor.image_processor.size["shortest_edge"], max_pixels)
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

    def windowed_towers(self, backbone: Any) -> list[nn.Module]:
        return [backbone.visual]


class Qwen3Vl(QwenVl):
    coordinates = "thousandths"

    def language_inputs(self, positions_AT: Tensor, is_image_T: Tensor, features: Tensor | None) -> dict[str, Any]:
        inputs = super().language_inputs(positions_AT, is_image_T, features)
        if features is not None:
            inputs |= {"visual_pos_masks": is_image_T[None], "deepstack_visual_embeds": list(features[1:])}
        return inputs


class Qwen35(QwenVl):
    coordinates = "thousandths"
    layer_types = ("full_attention", "linear_attention")

    @property
    def lora_targets(self) -> str:
        return rf"model\.language_model({_PROJECTIONS}|{_LINEAR_ATTENTION})"

    def prepare(self, decoder: Any) -> None:
        follow_layouts(decoder)


class Gemma3Text(TextOnly):
    layer_types = ("full_attention", "sliding_attention")


class Gemma3(Family):
    """Its processor gives every image the same number of tokens."""

    language_model = "language_model"
    vision_modules: tuple[str, ...] = ("vision_tower", "multi_modal_projector")
    layer_types = Gemma3Text.layer_types

    def with_image_tokens(self, processor: Any, text: str) -> str | None:
        return text.replace(processor.boi_token, processor.full_image_sequence)

    def patches_per_token(self, config: Any) -> int:
        return int(
            (config.vision_config.image_size // config.vision_config.patch_size) ** 2 // config.mm_tokens_per_image
        )

    def image_tokens(self, config: Any, max_pixels: int) -> int:
        return int(config.mm_tokens_per_image)

    def encode(self, backbone: Any, pixels: dict[str, Tensor]) -> Tensor:
        features: Tensor = backbone.get_image_features(pixels["pixel_values"]).pooler_output
        return features

    def prepare(self, decoder: Any) -> None:
        for layer in decoder.layers:
            layer.self_attn.sees_whole_images = True


class Gemma4(Family):
    """Its processor scales every image to a budget of tokens."""

    language_model = "language_model"
    vision_modules = ("vision_tower", "embed_vision")
    unused_modules = ("audio_tower", "embed_audio")
    layer_types = Gemma3Text.layer_types

    def patches_per_token(self, config: Any) -> int:
        return int(config.vision_config.pooling_kernel_size**2)

    def image_tokens(self, config: Any, max_pixels: int) -> int:
        return int(getattr(config, "vision_soft_tokens_per_image", 280))

    def encode(self, backbone: Any, pixels: dict[str, Tensor]) -> Tensor:
        output = backbone.get_image_features(pixels["pixel_values"], pixels["image_position_ids"])
        features: Tensor = output.pooler_output[0][None]
        return features

    def token_inputs(self, decoder: Any, ids_T: Tensor, is_image_T: Tensor) -> dict[str, Any]:
        if not decoder.hidden_size_per_layer_input:
            return {}
        ids_1T = ids_T.masked_fill(is_image_T, decoder.config.pad_token_id)[None]
        return {"per_layer_inputs": decoder.get_per_layer_inputs(ids_1T, None)}

    def prepare(self, decoder: Any) -> None:
        two_way = decoder.config.use_bidirectional_attention == "vision"
        for layer in decoder.layers:
            layer.self_attn.sees_whole_images = two_way and layer.self_attn.is_sliding


FAMILIES: dict[str, Family] = {
    "idefics3": SmolVlm(),
    "smolvlm": SmolVlm(),
    "qwen2_5_vl": QwenVl(),
    "qwen3_vl": Qwen3Vl(),
    "qwen3_5": Qwen35(),
    "gemma3": Gemma3(),
    "gemma4": Gemma4(),
    "llama": TextOnly(),
    "qwen2": TextOnly(),
    "qwen3": TextOnly(),
    "smollm3": TextOnly(),
    "gemma3_text": Gemma3Text(),
}


def image_token(config: Any) -> int:
    return int(getattr(config, "image_token_id", NO_IMAGE))


def placeholders(config: Any) -> list[int]:
    """The tokens that stand for media, which no engine samples. Gemma 4 would read each of its own as padding."""
    others = [config.video_token_id, config.audio_token_id] if config.model_type == "gemma4" else []
    return [token for token in (image_token(config), *others) if token not in (NO_IMAGE, None)]


def auto_class(config: Any) -> Any:
    return AutoModelForCausalLM if image_token(config) == NO_IMAGE else AutoModelForImageTextToText


def family_of(config: Any) -> Family | None:
    """None for a model that must take the plain path, as one with a mixture of experts does."""
    family, text = FAMILIES.get(config.model_type), config.get_text_config()
    if not family or getattr(text, "enable_moe_block", False):
        return None
    return family if set(getattr(text, "layer_types", None) or ()) <= set(family.layer_types) else None
