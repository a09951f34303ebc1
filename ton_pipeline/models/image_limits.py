"""Makes a model's processor obey the `image` limits, or refuses a limit that it cannot."""

import math
from typing import Any

from PIL import Image as Pillow

from ton_pipeline.errors import TonError
from ton_pipeline.models.families import QwenVl, family_of
from ton_pipeline.runtime.experiment.settings import Image

GEMMA_BUDGETS = (70, 140, 280, 560, 1120)
"""The numbers of tokens that Gemma 4 can spend on an image."""


def limit_images(processor: Any, config: Any, limits: Image) -> dict[str, Any]:
    """Sets the processor's image size, and returns the same as arguments for vLLM's copy of it."""
    family, enforced, images = family_of(config), limits.enforced or (), processor.image_processor
    has_minimum = "min_pixels" in enforced or limits.min_pixels != Image().min_pixels
    min_pixels = limits.min_pixels if has_minimum else None
    options = family.limit_images(processor, config, min_pixels, limits.max_pixels) if family else {}
    if isinstance(family, QwenVl) or not enforced:
        return options
    if hasattr(images, "merge_size"):  # Qwen's processor, which other families have taken over, scales by area
        max_pixels = limits.max_pixels if "max_pixels" in enforced else images.size["longest_edge"]
        return QwenVl().limit_images(processor, config, min_pixels, max_pixels)
    if hasattr(images, "max_soft_tokens"):
        options = _set_token_budget(images, limits)
    _refuse_a_broken_limit(processor.image_processor, config.model_type, limits)
    return options


def _set_token_budget(images: Any, limits: Image) -> dict[str, Any]:
    """Gemma 4 scales every image to its budget. It gets the nearest to its own that lies within the limits."""
    token_area, own = (images.patch_size * images.pooling_kernel_size) ** 2, images.max_soft_tokens
    enforced = limits.enforced or ()
    least = limits.min_pixels if "min_pixels" in enforced else 0
    most = limits.max_pixels if "max_pixels" in enforced else math.inf
    fitting = [budget for budget in GEMMA_BUDGETS if least <= budget * token_area <= most]
    if not fitting:
        areas = ", ".join(str(budget * token_area) for budget in GEMMA_BUDGETS)
        keys = " and ".join(f"image.{limit}" for limit in enforced)
        raise TonError(f"{keys}: Gemma 4 scales every image to one of these areas: {areas}. Allow one of them.")
    images.max_soft_tokens = min(fitting, key=lambda budget: abs(budget - own))
    return {} if images.max_soft_tokens == own else {"max_soft_tokens": images.max_soft_tokens}


def _refuse_a_broken_limit(images: Any, model_type: str, limits: Image) -> None:
    def area_seen(side: int) -> int:
        pixels = images(images=[[Pillow.new("RGB", (side, side))]], return_tensors="pt")["pixel_values"]
        return int(pixels.numel()) // 3

    enforced = limits.enforced or ()
    if "max_pixels" in enforced and (area := area_seen(2 * math.isqrt(limits.max_pixels))) > limits.max_pixels:
        raise TonError(
            f"image.max_pixels: this `{model_type}` model sees a large image at {area} pixels, and that cannot be "
            "lowered. Remove the key."
        )
    if "min_pixels" in enforced and (area := area_seen(28)) < limits.min_pixels:
        raise TonError(
            f"image.min_pixels: this `{model_type}` model sees a small image at {area} pixels, and that cannot be "
            "raised. Remove the key."
        )
