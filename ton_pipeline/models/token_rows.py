"""Trains a few tokens' rows of the embedding and of the head, which LoRA on the linear layers cannot reach.

PEFT's trainable tokens copy both matrices in every call, and TRL leaves them out of its reference adapter. Here one
stage learns a change to the rows, and every later one loads it into the weights, beneath an ordinary adapter.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

FILE = "token_rows.safetensors"


def train(model: Any, tokens: list[int]) -> None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tokens_N = model.trained_tokens = torch.tensor(tokens, device=head.weight.device)
    embedding.changes, head.changes = (
        nn.Parameter(head.weight.new_zeros(len(tokens), head.in_features).float()) for _ in "eh"
    )
    if head.weight is embedding.weight:
        head.changes = embedding.changes

    def embedded(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        change: Tensor = (inputs[0][..., None] == tokens_N).float() @ embedding.changes
        return output + (change * getattr(embedding, "embed_scale", 1)).to(output.dtype)

    def scored(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output.index_add(-1, tokens_N, (inputs[0].float() @ head.changes.T).to(output.dtype))

    embedding.register_forward_hook(embedded)
    head.register_forward_hook(scored)


def save(model: Any, folder: Path) -> None:
    """The rows that the model has learned or loaded, if any."""
    if (tokens_N := getattr(model, "trained_tokens", None)) is not None:
        rows = {name: layer.weight[tokens_N] + getattr(layer, "changes", 0) for name, layer in _layers(model).items()}
        save_file({"tokens": tokens_N, **{name: each.detach() for name, each in rows.items()}}, folder / FILE)


def load(model: Any, folder: Path) -> None:
    if (folder / FILE).exists():
        saved = load_file(folder / FILE, device=str(model.device))
        model.trained_tokens = saved["tokens"]
        for name, layer in _layers(model).items():
            layer.weight.data[saved["tokens"]] = saved[name].to(layer.weight.dtype)


def _layers(model: Any) -> dict[str, Any]:
    return {"embedding": model.get_input_embeddings(), "head": model.get_output_embeddings()}
