"""transformers' own forward pass: for models without a fast path, and the yardstick for the others."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.packing import Row


class PlainModel:
    """What training needs of a `PackedModel`, with each sequence computed whole."""

    def __init__(self, model: Any, prompter: Prompter) -> None:
        self.model, self.prompter, self.image_id = model, prompter, prompter.image_id
        self.language_model = model.get_decoder()

    def log_probs(self, wrapped: Any, rows: Sequence[Row], temperature: float = 1.0) -> list[Tensor]:
        inputs, longest = self.inputs(rows), max(len(ids) for _, ids in rows)
        logits_BCV = wrapped(**inputs, logits_to_keep=longest + 1, use_cache=False).logits[:, -longest - 1 : -1]
        tokens_BC = inputs["input_ids"][:, -longest:]
        return [
            (logits_CV[: len(ids)].float() / temperature).log_softmax(-1).gather(-1, tokens_C[: len(ids), None])[:, 0]
            for logits_CV, tokens_C, (_, ids) in zip(logits_BCV, tokens_BC, rows, strict=True)
        ]

    def inputs(self, rows: Sequence[Row]) -> dict[str, Any]:
        """Prompts are padded on the left, and completions on the right."""
        texts, images = [prompt.text for prompt, _ in rows], [prompt.images for prompt, _ in rows]
        inputs = self.prompter.inputs(texts, images, padding=True, return_tensors="pt")
        completions, padding = (
            [torch.tensor(ids, dtype=torch.long) for _, ids in rows],
            self.prompter.tokenizer.pad_token_id,
        )
        added = {
            "input_ids": pad_sequence(completions, batch_first=True, padding_value=padding),
            "attention_mask": pad_sequence(list(map(torch.ones_like, completions)), batch_first=True),
        }
        for name in inputs:
            if name in added:
                inputs[name] = torch.cat([inputs[name], added[name]], dim=1)
            elif name.endswith("token_type_ids"):
                inputs[name] = pad(inputs[name], (0, added["input_ids"].shape[1]))
        return dict(inputs.to(self.model.device))
