"""Random-weight Qwen-VL models of any size, with their real processor classes. Building one needs no network."""

from importlib import resources
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import pre_tokenizers

SPECIAL = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
# Enough merges to share tokens between tags and their neighbours, as Qwen's own vocabulary does.
MERGES = [("Ċ", "Ċ"), (">", "ĊĊ"), ("<", "/"), (">", "<")]


def byte_vocabulary(merges: list[tuple[str, str]]) -> dict[str, int]:
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in merges)]
    return {token: index for index, token in enumerate(tokens)}


def chat_template(name: str) -> str:
    return (resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def save_random_qwen(
    folder: Path,
    family: str = "qwen2_5_vl",
    *,
    width: int = 32,
    layers: int = 2,
    vision_width: int = 32,
    vision_layers: int = 2,
    head: int = 16,
    bpe: tuple[dict[str, int], list[tuple[str, str]]] | None = None,
    template: str | None = None,
    think_tokens: bool = False,
) -> Path:
    vocabulary, merges = bpe or (byte_vocabulary(MERGES), MERGES)
    tokenizer = transformers.Qwen2Tokenizer(
        vocab=vocabulary, merges=merges, eos_token="<|im_end|>", extra_special_tokens=SPECIAL
    )
    tokenizer.add_tokens(["<think>", "</think>"] * think_tokens)
    third, patch = head // 8 * 3 // 2, 14 if family == "qwen2_5_vl" else 16
    text = {
        "vocab_size": len(tokenizer),
        "hidden_size": width,
        "intermediate_size": 5 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": width // head,
        "num_key_value_heads": max(1, width // head // 4),
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "mrope_section": [head // 2 - 2 * third, third, third],
        },
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    vision: dict[str, Any] = {
        "depth": vision_layers,
        "hidden_size": vision_width,
        "intermediate_size": 8 * vision_width // 3,
        "num_heads": vision_width // head,
        "out_hidden_size": width,
        "patch_size": patch,
    }
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    ids = {f"{role}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>") for role, name in names.items()}
    if family == "qwen2_5_vl":
        vision["fullatt_block_indexes"] = [vision_layers - 1]
        classes: tuple[Any, Any] = transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor
    else:
        text["head_dim"] = head
        text["rope_parameters"] |= {"mrope_interleaved": True}  # transformers assumes it, and vLLM has to be told
        if family == "qwen3_5":
            text |= {"layer_types": ["linear_attention"] * (layers - 1) + ["full_attention"]}
            text |= {"linear_num_key_heads": width // head, "linear_num_value_heads": 2 * width // head}
            text |= {"linear_key_head_dim": head, "linear_value_head_dim": head}
            text["rope_parameters"] |= {"partial_rotary_factor": 1.0}
        else:
            vision["deepstack_visual_indexes"] = [0]
        classes = transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision, **ids)
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    images = transformers.Qwen2VLImageProcessor(patch_size=patch)
    classes[0](images, tokenizer, classes[1](), chat_template=chat_template(template or family)).save_pretrained(folder)
    return folder
