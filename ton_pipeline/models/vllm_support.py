"""What vLLM cannot do with a model, known before vLLM starts."""

from ton_pipeline import machine
from ton_pipeline.models.prompter import Prompter


def vllm_obstacle(prompter: Prompter, precision: str, max_pixels: int) -> str | None:
    """A sentence that says why vLLM cannot run the model with these settings, or None if it can."""
    if prompter.family and not prompter.family.suits_vllm(prompter.config, max_pixels):
        return "vLLM takes this model's images at their full size only, and `image.max_pixels` is lower."
    layer_types = getattr(prompter.config.get_text_config(), "layer_types", None) or ()
    if precision == "float32" and "linear_attention" in layer_types:
        return "vLLM's kernels for this model's linear attention need `precision: bfloat16`, and it is float32."
    return None


def vllm_takes_adapters(prompter: Prompter, precision: str) -> bool:
    """Whether vLLM can apply a LoRA adapter itself. If not, it is given the weights with the adapter merged in.

    Its CUDA kernels for LoRA take 16 bits only. Outside the known families, its model may lack LoRA or name its layers
    otherwise, and vLLM passes over an adapter's unknown layers in silence.
    """
    return prompter.family is not None and not (precision == "float32" and machine.gpu_capabilities())
