"""The plain computation: each sequence whole, with its own copy of the image, through transformers' own code."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence
from transformers.utils import is_flash_attn_2_available

from ton_pipeline.gpu_check.workload import FAMILY, Rollouts
from ton_pipeline.packed.backends.cuda.attention import join_windows
from ton_pipeline.packed.backends.cuda.varlen import kernel_for
from ton_pipeline.packed.packing import Row
from ton_pipeline.packed.sequences import Branching, Ids

_UNPLANNED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class PlainComputation:
    """It shares the model's weights, and must be made before the fast path changes the model's layers.

    Without the flash-attn package, transformers makes a call for each window of each image, and that would take most
    of the time. So unless it is to be a `yardstick` of correctness, its vision tower gets the fast path's kernel.
    """

    def __init__(self, model: Any, *, yardstick: bool = False) -> None:
        self.model = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
        packaged = is_flash_attn_2_available() and model.device.type == "cuda" and not yardstick
        self.attention = "flash_attention_2" if packaged else "sdpa"
        self.model.set_attn_implementation(self.attention)
        depth = model.model.visual.blocks[0].attn.head_dim
        if not yardstick and not packaged and kernel_for(model.device, model.dtype, depth):
            join_windows(FAMILY.windowed_towers(self.model.model))

    def log_probs(self, rollouts: Rollouts, group: Sequence[Row], *, as_decoded: bool = False) -> list[Tensor]:
        """A group is one batch. Its padding is at the end, where causal attention needs no mask and is at its fastest.

        `as_decoded` leaves the image token out of the vocabulary, as an engine does.
        """
        ids_BT = pad_sequence([torch.tensor(prompt.ids + ids) for prompt, ids in group], batch_first=True)
        inputs, longest = self._inputs(rollouts, group, ids_BT), max(len(ids) for _, ids in group)
        logits_BCV = self.model(**inputs, logits_to_keep=longest + 1, use_cache=False).logits[:, :-1].float()
        if as_decoded:
            logits_BCV[..., self.model.config.image_token_id] = -torch.inf
        scored_BC = logits_BCV.log_softmax(-1).gather(-1, inputs["input_ids"][:, -longest:, None])[..., 0]
        return [row[: len(ids)] for row, (_, ids) in zip(scored_BC, group, strict=True)]

    def generate(self, rollouts: Rollouts, rows: Sequence[Row], tokens: int, *, sampled: bool) -> list[Ids]:
        """The tokens that follow each row, from one batch."""
        starts = [torch.tensor(prompt.ids + ids) for prompt, ids in rows]
        ids_BT = pad_sequence(starts, batch_first=True, padding_side="left")
        mask_BT = pad_sequence(list(map(torch.ones_like, starts)), batch_first=True, padding_side="left")
        inputs = self._inputs(rollouts, rows, ids_BT) | {"attention_mask": mask_BT.to(self.model.device)}
        options = {"do_sample": sampled, "suppress_tokens": [self.model.config.image_token_id]}
        options |= {"top_k": 0} if sampled else {}
        with sdpa_kernel(_UNPLANNED):  # cuDNN would make a plan for each length
            output_BT = self.model.eval().generate(**inputs, max_new_tokens=tokens, pad_token_id=0, **options)
        return list(map(tuple, output_BT[:, -tokens:].tolist()))

    def answers(self, rollouts: Rollouts, thoughts: Sequence[Ids], branching: Branching) -> list[tuple[Ids, ...]]:
        """Each thought's answers, by prompting again at each paragraph. The thoughts are equally long."""
        by_point = []
        for end in range(len(thoughts[0])):
            if branching.is_point(thoughts[0][:end]):
                starts = [thought[:end] + branching.forced for thought in thoughts]
                rows = list(zip(rollouts.prompts, starts, strict=True))
                by_point.append(self.generate(rollouts, rows, branching.max_tokens, sampled=False))
        return list(zip(*by_point, strict=True))

    def _inputs(self, rollouts: Rollouts, rows: Sequence[Row], ids_BT: Tensor) -> dict[str, Tensor]:
        device = self.model.device
        once = {image: rollouts.pixels[image] for prompt, _ in rows for image in prompt.images}
        moved = {image: {name: each.to(device) for name, each in pixels.items()} for image, pixels in once.items()}
        images = [moved[image] for prompt, _ in rows for image in prompt.images]
        ids_BT = ids_BT.to(device)
        return {
            "input_ids": ids_BT,
            "mm_token_type_ids": (ids_BT == self.model.config.image_token_id).int(),
            **{name: torch.cat([each[name] for each in images]) for name in images[0]},
        }
