"""The sizes of any decoder, for the memory estimate. Outside the known families they come from its configuration."""

from typing import Any

import torch

from ton_pipeline.capacity.memory import Shape, Tower
from ton_pipeline.errors import TonError
from ton_pipeline.models.families import auto_class, family_of
from ton_pipeline.packed.kv_cache import CacheSize


class NoEstimateError(TonError):
    """The model's configuration does not load, or does not give its sizes."""


def shape_of(config: Any, *, remote_code: bool = False) -> Shape:
    if family := family_of(config):
        return Shape.of(config, family)
    text = config.get_text_config()
    try:
        tower, vision = _text_tower(text), _vision_tower(getattr(config, "vision_config", None))
        with torch.device("meta"):
            model = auto_class(config).from_config(config, trust_remote_code=remote_code)
    except (AttributeError, ValueError) as error:
        raise NoEstimateError(
            f"model: the configuration of this `{config.model_type}` model does not give a decoder's sizes. "
            f"{str(error).splitlines()[0]}. `ton run --trial` measures what it needs."
        ) from error
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    language = {*decoder.parameters(), *head.parameters()}
    embeddings = {*model.get_input_embeddings().parameters(), *head.parameters()}
    linear = {module for module in model.modules() if isinstance(module, torch.nn.Linear)} - {head}
    return Shape(
        text=tower,
        vision=vision,
        cached=CacheSize(keys=tower.layers * tower.keys, states=0),
        vocabulary=text.vocab_size,
        patches_per_token=_patches_per_token(config),
        parameters=sum(weight.numel() for weight in model.parameters()),
        vision_parameters=sum(weight.numel() for weight in model.parameters() if weight not in language),
        layer_parameters=sum(weight.numel() for weight in language - embeddings),
        lora_parameters=sum(sum(each.weight.shape) for each in linear if each.weight in language),
        vision_lora_parameters=sum(sum(each.weight.shape) for each in linear if each.weight not in language),
        unused_parameters=0,
        plain_norms=False,
    )


def image_tokens(config: Any, max_pixels: int) -> int:
    """The most tokens that one image takes."""
    if family := family_of(config):
        return family.image_tokens(config, max_pixels)
    if not (vision := getattr(config, "vision_config", None)):
        return 0
    fixed = getattr(config, "image_seq_length", None) or getattr(config, "vision_soft_tokens_per_image", None)
    return int(fixed or max_pixels // (getattr(vision, "patch_size", 14) ** 2 * _patches_per_token(config)))


def _patches_per_token(config: Any) -> int:
    return int(getattr(getattr(config, "vision_config", None), "spatial_merge_size", 1) ** 2)


def _text_tower(text: Any) -> Tower:
    """A mixture of experts is as wide as the experts that one token runs through."""
    heads = text.num_attention_heads
    head = getattr(text, "head_dim", None) or text.hidden_size // heads
    width = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None)
    intermediate = (width or 4 * text.hidden_size) * (getattr(text, "num_experts_per_tok", None) or 1)
    keys = (getattr(text, "num_key_value_heads", None) or heads) * head
    return Tower(text.num_hidden_layers, text.hidden_size, intermediate, heads * head, keys, gated=True)


def _vision_tower(vision: Any) -> Tower:
    if vision is None:
        return Tower(0, 0, 0, 0, 0, gated=False)
    hidden = getattr(vision, "embed_dim", None) or vision.hidden_size
    layers = getattr(vision, "depth", None) or vision.num_hidden_layers
    return Tower(layers, hidden, getattr(vision, "intermediate_size", 4 * hidden), hidden, hidden, gated=False)
