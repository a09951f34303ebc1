"""A new LoRA adapter on the model after GRPO, which is trained on the one token that opens a skip."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from transformers import set_seed

from ton_pipeline.choice.objective import Floats
from ton_pipeline.experiment.schema import CHOICE_RANK
from ton_pipeline.models.loading import ModelSource, is_adapter
from ton_pipeline.models.packing import Row
from ton_pipeline.models.prompter import Prompt
from ton_pipeline.store.files import read_json, write_json

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


def choice_loss(log_odds_B: Tensor, skip_pays_B: Tensor, tilt: float) -> Tensor:
    """The cross-entropy of sigmoid(z - tilt) for each example, where z is the log-odds of a skip.

    Over balanced batches it is least where z = log(E[gain of skipping | prompt] / E[gain of thinking | prompt]), which
    is positive just where a thought does not pay on average.
    """
    return binary_cross_entropy_with_logits(log_odds_B - tilt, skip_pays_B.to(log_odds_B), reduction="none")


def kl_penalty(log_probs: Tensor, reference: Tensor) -> Tensor:
    """exp(d) - d - 1 for each token, where d = reference - log_probs. It and its gradient are zero where they agree."""
    difference = reference - log_probs
    return torch.expm1(difference) - difference


class ChoiceAdapter:
    """It generates nothing, so a label is cheap however often it is used."""

    def __init__(self, source: ModelSource, seed: int, per_pass: int) -> None:
        assert source.prompter.family
        set_seed(seed)
        config = LoraConfig(
            r=CHOICE_RANK, lora_alpha=2 * CHOICE_RANK, target_modules=source.prompter.family.lora_targets
        )
        self.model = get_peft_model(source.load("grpo"), config).train()
        self.weights: list[Tensor] = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._packed, self._per_pass, self._dtype = source.packed(self.model, "grpo"), per_pass, source.dtype
        self._forcing = source.prompter.forcing
        if self._packed.device.type != "cpu":  # a CPU is short of time, a GPU of memory
            self.model.gradient_checkpointing_enable({"use_reentrant": False})

    @torch.no_grad()
    def margins(self, prompts: Sequence[Prompt]) -> Floats:
        """Greedy decoding skips where the margin is positive."""
        parts = (self._logits(prompts[at : at + self._per_pass]) for at in range(0, len(prompts), self._per_pass))
        return np.array(torch.cat([skip_B - others_BV.amax(-1) for skip_B, others_BV in parts]).tolist())

    def backward(self, prompts: Sequence[Prompt], term: Callable[[Tensor, slice], Tensor]) -> float:
        """Sets the gradient of the mean of `term`, which gets the log-odds of a skip for a slice of `prompts`."""
        self.model.zero_grad()
        total = 0.0
        for at in range(0, len(prompts), self._per_pass):
            part = slice(at, at + self._per_pass)
            skip_B, others_BV = self._logits(prompts[part])
            share = term(skip_B - others_BV.logsumexp(-1), part).sum() / len(prompts)
            share.backward()
            total += share.item()
        return total

    def hold(self, rows: Sequence[Row]) -> float:
        """Adds the gradient of a KL term on each completion after its deciding token, and returns that term.

        The adapter acts at every position. Left free, it could win the choice and spoil the thoughts and answers.
        """
        first, total = len(self._forcing.opening) + 1, 0.0
        for at in range(0, len(rows), self._per_pass):
            part = rows[at : at + self._per_pass]
            with self._autocast(), torch.no_grad(), self.model.disable_adapter():
                before = torch.cat([row[first:] for row in self._packed.log_probs(self._packed.model, part)])
            with self._autocast():
                now = torch.cat([row[first:] for row in self._packed.log_probs(self._packed.model, part)])
            share = kl_penalty(now, before).sum() / len(rows)
            share.backward()
            total += share.item()
        return total

    def shift(self, prompts: Sequence[Prompt], amount: float) -> None:
        """The smallest change of the weights that adds `amount` to the mean log-odds of `prompts`, to first order."""
        self.backward(prompts, lambda log_odds_B, _: log_odds_B)
        slopes = [(weight, weight.grad) for weight in self.weights if weight.grad is not None]
        squared = sum(slope.square().sum().item() for _, slope in slopes)
        for weight, slope in slopes:
            weight.data.add_(slope, alpha=amount / max(squared, 1e-12))

    def snapshot(self) -> list[Tensor]:
        return [weight.detach().clone() for weight in self.weights]

    def restore(self, snapshot: list[Tensor]) -> None:
        for weight, saved in zip(self.weights, snapshot, strict=True):
            weight.data.copy_(saved)

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder, save_embedding_layers=False)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._packed.device.type, self._dtype, enabled=self._dtype != torch.float32)

    def _logits(self, prompts: Sequence[Prompt]) -> tuple[Tensor, Tensor]:
        """After the opening tag: the logit of the token that starts a skip, and those of all others."""
        opening, token = self._forcing.opening, self._forcing.skip[len(self._forcing.opening)]
        with self._autocast():
            logits_BV = self._packed.next_logits([(prompt, opening) for prompt in prompts])
        return logits_BV[:, token], torch.cat([logits_BV[:, :token], logits_BV[:, token + 1 :]], dim=1)


def fold_in(source: ModelSource, adapter: Path, folder: Path) -> None:
    """Saves the model after GRPO with `adapter` added, in that model's own form: one adapter, or whole weights."""
    before = source.saved("grpo")
    if not is_adapter(before):
        whole = PeftModel.from_pretrained(source.load("grpo", dtype=torch.float32), adapter).merge_and_unload()
        whole.save_pretrained(folder)
        source.prompter.processor.save_pretrained(folder)
        return
    # Both adapters have a scale of 2, so side by side they are one adapter of the summed rank.
    shutil.copytree(before, folder)
    old, new, config = load_file(before / WEIGHTS), load_file(adapter / WEIGHTS), read_json(before / CONFIG)
    joined = {name: torch.cat([old[name], new[name]], dim=0 if "lora_A" in name else 1) for name in old}
    save_file(joined, folder / WEIGHTS, {"format": "pt"})
    rank = config["r"] + CHOICE_RANK
    write_json(folder / CONFIG, config | {"r": rank, "lora_alpha": 2 * rank})
