"""Tiny Gemma models with all that sets the real ones apart: windows, two-way images, shared keys and a soft cap."""

import torch
import transformers

from ton_pipeline.bench.random_qwen import MERGES, byte_vocabulary, chat_template
from ton_pipeline.models.families import auto_class

SLIDING, FULL = "sliding_attention", "full_attention"
TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def save_gemma(folder, family):
    if family == "gemma4":
        named = {"image": "<|image|>", "boi": "<|image>", "eoi": "<image|>"}
        named |= {"audio": "<|audio|>", "boa": "<|audio>", "eoa": "<audio|>"}
        others = ["<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>", "<|video|>"]
    else:
        named = {"image": "<image_soft_token>", "boi": "<start_of_image>", "eoi": "<end_of_image>"}
        others = ["<start_of_turn>", "<end_of_turn>"]
    merges = [*MERGES, ("ĊĊ", "Ċ")]  # Gemma 3's line breaks around an image merge with the template's
    tokenizer = transformers.GPT2Tokenizer(
        vocab=byte_vocabulary(merges),
        merges=merges,
        **{f"{name}_token": f"<{name}>" for name in ("bos", "eos", "pad")},
        extra_special_tokens={f"{name}_token": token for name, token in named.items()},
    )
    tokenizer.add_tokens(others, special_tokens=True)
    text = TOWER | {"num_key_value_heads": 1, "head_dim": 16, "sliding_window": 24, "vocab_size": len(tokenizer)}
    text |= {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    config, processor = {"gemma3": _third, "gemma3_text": _text_only, "gemma4": _fourth}[family](tokenizer, text)
    processor.chat_template = chat_template("gemma4_v5" if family == "gemma4" else "gemma3")
    torch.manual_seed(0)
    model = auto_class(config).from_config(config)
    if family == "gemma3":  # it starts at zero, which would hide the image
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.03)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def _text_only(tokenizer, text):
    layers = {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "query_pre_attn_scalar": 16}
    return transformers.Gemma3TextConfig(**text | layers), tokenizer


def _third(tokenizer, text):
    config = transformers.Gemma3Config(
        text_config=_text_only(tokenizer, text)[0],
        vision_config=TOWER | {"image_size": 32, "patch_size": 8, "vision_use_head": False},
        mm_tokens_per_image=4,
        **{f"{name}_token_index": getattr(tokenizer, f"{name}_token_id") for name in ("image", "boi", "eoi")},
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    return config, transformers.Gemma3Processor(images, tokenizer, image_seq_length=4)


def _fourth(tokenizer, text):
    own = {
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": len(tokenizer),
        "final_logit_softcapping": 30.0,
        "use_bidirectional_attention": "vision",
    }
    config = transformers.Gemma4Config(
        text_config=text | own,
        vision_config=TOWER | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "pooling_kernel_size": 2},
        video_token_id=tokenizer.convert_tokens_to_ids("<|video|>"),
        **{f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("image", "boi", "eoi", "audio")},
    )
    images = transformers.Gemma4ImageProcessor(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70)
    audio, video = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4VideoProcessor()
    return config, transformers.Gemma4Processor(audio, images, tokenizer, video)
