"""A model's last MLP, final norm and head, which can be run alone. Shapes: B positions, H the hidden size."""

from typing import Any

import torch
from torch import Tensor, nn

from ton_pipeline.models.families import auto_class


def has_gated_mlp(config: Any, remote_code: bool) -> bool:
    with torch.device("meta"):
        decoder = auto_class(config).from_config(config, trust_remote_code=remote_code).get_decoder()
    layer = getattr(decoder, "layers", [None])[-1]
    parts = (hasattr(getattr(layer, "mlp", None), name) for name in ("gate_proj", "up_proj", "down_proj", "act_fn"))
    return all(parts) and hasattr(layer, "post_attention_layernorm") and not getattr(layer, "enable_moe_block", False)


class LastLayer:
    """Llama puts a norm before the MLP, OLMo 2 one after it, and Gemma both."""

    def __init__(self, decoder: Any, head: Any) -> None:
        self._layer, self.norm, self.head = decoder.layers[-1], decoder.norm, head
        self.mlp, self.after = self._layer.mlp, getattr(self._layer, "post_feedforward_layernorm", None)
        usual = nn.Identity() if self.after else self._layer.post_attention_layernorm
        self.before = getattr(self._layer, "pre_feedforward_layernorm", usual)
        self.entry: nn.Module = self.mlp if isinstance(self.before, nn.Identity) else self.before
        """The module whose input is the hidden state before the MLP."""
        self.token_input_P: Tensor | None = None
        """What Gemma 4 gives the layer of the token itself. One token's stands for all."""

    def output(self, hidden_BH: Tensor, push_H: Tensor | None = None) -> Tensor:
        """`push_H` is added to the MLP's output, as a further neuron would add it."""
        layer, added_BH = self._layer, self.mlp(self.before(hidden_BH))
        added_BH = added_BH if push_H is None else added_BH + push_H
        output_BH: Tensor = hidden_BH + (self.after(added_BH) if self.after else added_BH)
        if self.token_input_P is not None:
            gated_BP = layer.act_fn(layer.per_layer_input_gate(output_BH)) * self.token_input_P
            output_BH = output_BH + layer.post_per_layer_input_norm(layer.per_layer_projection(gated_BP))
        return output_BH

    def logits(self, hidden_BH: Tensor, push_H: Tensor | None = None) -> Tensor:
        """Before any soft cap, which keeps their order."""
        logits_BV: Tensor = self.head(self.norm(self.output(hidden_BH, push_H))).float()
        return logits_BV

    def scale(self, ones_H: Tensor) -> Tensor:
        """What the norms multiply each part of the MLP's output by, apart from their division."""
        scale_H: Tensor = self.norm(ones_H).double() * (self.after(ones_H).double() if self.after else 1)
        return scale_H

    def rival_size(self, hidden_BH: Tensor) -> float:
        """The mean RMS of what a neuron's output is added to before the next norm."""
        return float(_size(self.mlp(self.before(hidden_BH)) if self.after else self.output(hidden_BH)).mean())

    def divisor(self, hidden_BH: Tensor) -> Tensor:
        """[B, 1]: what the norms divide the MLP's output by."""
        size_B1 = _size(self.output(hidden_BH))
        return size_B1 * _size(self.mlp(self.before(hidden_BH))) if self.after else size_B1


def _size(values_BH: Tensor) -> Tensor:
    return values_BH.double().square().mean(-1, keepdim=True).sqrt()
