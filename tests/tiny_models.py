"""Tiny models of each family, with the real model and processor classes."""

import functools
import random
import shutil
import string
from pathlib import Path

import torch
import transformers

from tests.helpers import example, made_once, model_source
from tests.tiny_gemma import save_gemma
from ton_pipeline.bench.random_qwen import MERGES, byte_vocabulary, chat_template, save_random_qwen
from ton_pipeline.models.families import auto_class
from ton_pipeline.project import Project

FAMILIES = ["smolvlm", "qwen2_5_vl", "qwen3_vl"]
TEXT_FAMILIES = ["llama", "qwen2"]
NEWER_FAMILIES = ["qwen3_5", "qwen3_vl_thinking", "qwen3", "gemma3", "gemma3_text", "gemma4", "smolvlm2", "smollm3"]
WIDE = {"width": 128, "vision_width": 64, "head": 64}
"""vLLM has no kernels for narrower heads."""
QWEN_VARIANTS = {
    "qwen3_5": {"family": "qwen3_5", "template": "qwen3_5_think", "layers": 3},
    "qwen3_vl_thinking": {"family": "qwen3_vl", "template": "qwen3_5_think"},
    "qwen3_vl_instruct": {"family": "qwen3_vl"},
    "wide_thinking": {"family": "qwen3_vl", "template": "qwen3_5_think", **WIDE},
    "wide_instruct": {"family": "qwen3_vl", **WIDE},
}
"""Their think tags are tokens of their own."""
SAYS = "I count big shapes"
TEXT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def builder(root):
    @functools.cache
    def build(family):
        return made_once(root / family, functools.partial(make, family))

    def make(family, folder):
        if family == "talking":
            return _talking(shutil.copytree(build("qwen2_5_vl"), folder))
        if family == "wide":
            save_random_qwen(folder, **WIDE)
        elif family in (*TEXT_FAMILIES, "qwen3", "olmo2", "phi3"):  # the last two have no fast path
            _text_only(folder, family)
        elif family == "smollm3":
            _smollm3(folder)
        elif family in QWEN_VARIANTS:
            save_random_qwen(folder, think_tokens=True, **QWEN_VARIANTS[family])
        elif family.startswith("gemma"):
            save_gemma(folder, family)
        elif family.startswith("qwen"):
            save_random_qwen(folder, family)
        else:
            {"smolvlm": _smolvlm, "smolvlm2": _smolvlm2, "llava": _llava}[family](folder)
        # At their initial scale, attention is almost uniform and would hide wrong positions.
        model = auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder)
        for name, weight in model.named_parameters():
            if weight.ndim == 2 and ("_proj" in name or "lm_head" in name):
                weight.data = weight.data * (3 if family.startswith("wide") else 8)
        model.save_pretrained(folder)
        return folder

    return build


def _tokenizer(special):
    merges = [("Ġ", "<"), ("<", "/"), (">", "<")]
    return transformers.GPT2Tokenizer(
        vocab=byte_vocabulary(merges),
        merges=merges,
        eos_token="<end_of_utterance>",
        pad_token="<pad>",
        extra_special_tokens=["<|im_start|>", "<image>", *special],
    )


def _save(folder, processor, model_type, **config):
    tokenizer = processor.tokenizer
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    text = {**TEXT, **ids, "model_type": "llama", "num_key_value_heads": 2, "vocab_size": len(tokenizer)}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, text_config=text, **config)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)


def _text_only(folder, family, **own):
    tokenizer = transformers.Qwen2Tokenizer(
        vocab=byte_vocabulary(MERGES), merges=MERGES, eos_token="<|im_end|>", extra_special_tokens=["<|im_start|>"]
    )
    tokenizer.chat_template = chat_template({"qwen2": "qwen2_5", "qwen3": "qwen3"}.get(family, "smollm2"))
    tokenizer.add_tokens(["<think>", "</think>"] * (family in ("qwen3", "smollm3")))
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    torch.manual_seed(0)
    sizes = TEXT | {"num_key_value_heads": 2, "vocab_size": len(tokenizer)}
    config = transformers.AutoConfig.for_model(family, **sizes | ids | own)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _smollm3(folder):
    """Its second layer has no rotary positions, and it is meant to be sampled."""
    _text_only(folder, "smollm3", no_rope_layer_interval=2, tie_word_embeddings=False)
    shutil.copyfile(Path(__file__).with_name("tiny_smollm3.jinja"), folder / "chat_template.jinja")
    generation = transformers.GenerationConfig.from_pretrained(folder)
    generation.update(do_sample=True, temperature=0.6, top_p=0.95)
    generation.save_pretrained(folder)


def _smolvlm(folder):
    tokenizer, template = _tokenizer(["<fake_token_around_image>", "<global-img>"]), chat_template("smolvlm")
    images = transformers.Idefics3ImageProcessor()
    _save_smolvlm(folder, transformers.Idefics3Processor(images, tokenizer, 4, chat_template=template), "idefics3")


def _smolvlm2(folder):
    tokenizer, template = _tokenizer(["<fake_token_around_image>", "<global-img>"]), chat_template("smolvlm_v2")
    images, videos = transformers.SmolVLMImageProcessor(), transformers.SmolVLMVideoProcessor()
    _save_smolvlm(
        folder, transformers.SmolVLMProcessor(images, tokenizer, videos, 4, chat_template=template), "smolvlm"
    )


def _save_smolvlm(folder, processor, model_type):
    tokenizer = processor.tokenizer
    _save(
        folder,
        processor,
        model_type,
        vision_config={**VISION, "image_size": 64, "patch_size": 16},
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )


def _llava(folder):
    """A family with no fast path."""
    tokenizer = _tokenizer([])
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    processor = transformers.LlavaProcessor(
        images,
        tokenizer,
        patch_size=16,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=chat_template("smolvlm"),
    )
    vision = {**VISION, "model_type": "clip_vision_model", "image_size": 32, "patch_size": 16}
    _save(
        folder, processor, "llava", vision_config=vision, image_token_index=tokenizer.convert_tokens_to_ids("<image>")
    )


def _talking(folder):
    """Trained to reply with one sentence to anything, so that its reverse thoughts pass the filter."""
    source, rng = model_source(Project(folder.parent), folder), random.Random(0)
    model = source.load()
    packed, optimizer = source.packed(model), torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(200):
        texts = ["".join(rng.choices(string.printable, k=rng.randint(5, 200))) for _ in range(2)]
        prompts = [source.prompter.prompt(example(folder.parent, 0), lambda *_, text=text: text) for text in texts]
        optimizer.zero_grad()
        (-torch.cat(packed.log_probs(model, [(p, source.prompter.target(SAYS)) for p in prompts])).mean()).backward()
        optimizer.step()
    model.save_pretrained(folder)
    return folder
