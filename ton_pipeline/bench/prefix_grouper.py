"""Log-probabilities through the PrefixGrouper package (arXiv 2506.05433), which computes a group's prompt once."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from prefix_grouper import PrefixGrouper
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.sequences import Ids, Prompt

NAME = "prefix_grouper"


def _attention(_: Any, query: Tensor, key: Tensor, value: Tensor, __: Any, **options: Any) -> tuple[Tensor, None]:
    def masked(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        queries, keys = query.shape[2], key.shape[2]
        causal = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)
        seen = causal & mask.bool()[:, None, None]
        output = scaled_dot_product_attention(query, key, value, seen, scale=options["scaling"], enable_gqa=True)
        return output.transpose(1, 2)

    return options["grouper"].forward(masked, query, key, value), None


AttentionInterface.register(NAME, _attention)


def grouped_log_probs(model: Any, prompter: Prompter, prompt: Prompt, completions: Sequence[Ids]) -> list[Tensor]:
    """For SmolVLM. The image is encoded once, no padding passes a linear layer, and the head sees no prompt."""
    backbone, device = model.model, model.device
    backbone.text_model.config._attn_implementation = NAME
    ids_T = torch.tensor([*prompt.ids, *(token for ids in completions for token in ids)], device=device)
    with torch.no_grad(), Image.open(prompt.images[0]) as image:
        pixels = prompter.processor.image_processor(images=[[image]], return_tensors="pt").to(device)
        features = backbone.get_image_features(**pixels).pooler_output[0]
    embeds_TD = model.get_input_embeddings()(ids_T)
    embeds_TD = embeds_TD.masked_scatter((ids_T == prompter.image_id)[:, None], features.to(embeds_TD))
    start, lengths = len(prompt.ids), [len(ids) for ids in completions]
    positions_T = torch.cat([torch.arange(start), *(start + torch.arange(length) for length in lengths)])
    hidden_TD = backbone.text_model(
        inputs_embeds=embeds_TD[None],
        attention_mask=embeds_TD.new_empty(1, 1, 0, 0),
        position_ids=positions_T.to(device)[None],
        use_cache=False,
        grouper=PrefixGrouper([[start, *lengths]], device),
    ).last_hidden_state[0]
    before = [part for own in hidden_TD[start:].split(lengths) for part in (hidden_TD[start - 1 : start], own[:-1])]
    log_probs_EV = model.lm_head(torch.cat(before)).float().log_softmax(-1)
    return list(log_probs_EV.gather(-1, ids_T[start:, None])[:, 0].split(lengths))
