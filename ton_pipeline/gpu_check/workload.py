"""A Qwen2.5-VL with random weights, and groups of rollouts for it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ton_pipeline.capacity.memory import MicroBatch
from ton_pipeline.models.families import FAMILIES
from ton_pipeline.packed.backends.plain import Backend
from ton_pipeline.packed.model import PackedModel
from ton_pipeline.packed.sequences import Branching, Ids, Prompt
from ton_pipeline.training import losses

FAMILY = FAMILIES["qwen2_5_vl"]
ROLLOUTS, QUESTION_TOKENS, OPENING = 8, 48, (1, 2, 3)
PARAGRAPHS, CUE, ANSWER_TOKENS = 10, (4, 5, 6, 7), 4
"""A thought's answer is read before each of its paragraphs: the cue asks for it."""


@dataclass(frozen=True)
class Size:
    name: str
    text: dict[str, Any]
    vision: dict[str, Any]
    rope_sections: list[int]
    grid: tuple[int, int]
    """An image's rows and columns of tokens."""
    prompts: tuple[int, ...] = (2,)
    """The numbers of prompts in a pass that are timed."""
    decoded: int = 16
    """The tokens of each completion when decoding is timed."""


REAL = Size(
    "Qwen2.5-VL-3B",
    {
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 11008,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
    },
    {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16},
    [16, 24, 24],
    (20, 30),
    (2, 8),
    128,
)
TINY = Size(
    "a tiny Qwen2.5-VL",
    {
        "vocab_size": 2048,
        "hidden_size": 128,
        "intermediate_size": 640,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
    },
    {"depth": 2, "hidden_size": 64, "intermediate_size": 160, "num_heads": 2},
    [4, 6, 6],
    (6, 8),
)


def random_model(size: Size, device: torch.device, dtype: torch.dtype, layers: int | None = None) -> Any:
    """The vision tower is frozen, and activations are checkpointed. `layers` cuts both towers short."""
    top, depth = size.text["vocab_size"], layers or size.vision["depth"]
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": size.rope_sections}
    text = size.text | {"num_key_value_heads": 2, "rope_parameters": rope, "bos_token_id": None, "eos_token_id": None}
    text["num_hidden_layers"] = layers or text["num_hidden_layers"]
    vision = size.vision | {"depth": depth, "out_hidden_size": text["hidden_size"]}
    vision["fullatt_block_indexes"] = [*range(7, depth - 1, 8), depth - 1]
    special = {
        f"{role}_token_id": top - n for n, role in enumerate(("image", "video", "vision_start", "vision_end"), 1)
    }
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=True, **special)
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)
    # Near-uniform attention would hide a wrong position or mask, so its scores get a spread of about 2 at any width.
    for name, weight in model.model.language_model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            torch.nn.init.normal_(weight, std=(2 / weight.shape[1]) ** 0.5)
    # With a head that is tied to the embeddings, it would otherwise repeat its last token whatever came before.
    model.model.language_model.norm.weight.data[::2] = -1
    model.model.visual.requires_grad_(False)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.train()


class Rollouts:
    """Prompts of unequal length, each with its own image. The completions share their opening tag and nothing else."""

    def __init__(self, size: Size, config: Any, prompts: int, tokens: int) -> None:
        generator, (rows, columns) = torch.Generator().manual_seed(1), size.grid

        def words(count: int) -> Ids:
            return tuple(torch.randint(10, size.text["vocab_size"] - 10, (count,), generator=generator).tolist())

        self.pixels: dict[Path, dict[str, Tensor]] = {}
        self.rows: list[tuple[Prompt, Ids]] = []
        for index in range(prompts):
            grid, image = torch.tensor([[1, 2 * rows, 2 * (columns - index % 2)]]), Path(str(index))
            values = torch.randn(int(grid.prod()), 3 * 2 * 14**2, generator=generator)
            self.pixels[image] = {"pixel_values": values, "image_grid_thw": grid}
            slot = (
                config.vision_start_token_id,
                *[config.image_token_id] * (len(values) // 4),
                config.vision_end_token_id,
            )
            prompt = Prompt("", "", (image,), (*OPENING, *slot, *words(QUESTION_TOKENS - index)), (grid,), (1, 1))
            self.rows += [(prompt, OPENING + words(tokens - len(OPENING) - n % 3)) for n in range(ROLLOUTS)]
        self.groups = [self.rows[start : start + ROLLOUTS] for start in range(0, len(self.rows), ROLLOUTS)]
        self.prompts = [group[0][0] for group in self.groups]
        self.advantage_B = torch.randn(len(self.rows), generator=generator)
        self.batch = MicroBatch(prompts, len(self.rows[0][0].ids), rows * columns, (tokens,) * ROLLOUTS)

    def packed(self, model: Any, backend: type[Backend] | None = None) -> PackedModel:
        return PackedModel(model, FAMILY, frozenset(), self.pixels.__getitem__, backend=backend)

    def branching(self, paragraph_tokens: int) -> Branching:
        return Branching(lambda ids: len(ids) % paragraph_tokens == 0, CUE, ANSWER_TOKENS)

    def loss(self, log_probs: list[Tensor]) -> Tensor:
        log_probs_BC = pad_sequence(log_probs, batch_first=True)
        sampled_BC = pad_sequence([torch.ones_like(row) for row in log_probs], batch_first=True)
        token_loss_BC = losses.policy_loss(log_probs_BC, self.advantage_B[: len(log_probs)].to(log_probs_BC))
        return losses.grpo_loss(token_loss_BC, sampled_BC, sampled_BC.sum(-1))
