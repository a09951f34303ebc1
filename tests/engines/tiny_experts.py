"""A tiny mixture of experts that thinks, with heads and experts wide enough for vLLM's kernels."""

import torch
import transformers

from tests.helpers import made_once


def tiny_experts(shared, tiny):
    def make(folder):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tiny("qwen3"))
        config = transformers.Qwen3MoeConfig(
            vocab_size=len(tokenizer),
            hidden_size=128,
            num_hidden_layers=2,
            num_attention_heads=2,
            num_key_value_heads=1,
            head_dim=64,
            num_experts=4,
            num_experts_per_tok=2,
            moe_intermediate_size=64,
            initializer_range=0.06,
            eos_token_id=tokenizer.eos_token_id,
        )
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    return made_once(shared / "experts", make)
