"""The trainer of SFT's second phase, which teaches the skip and leaves the thoughts as they are."""

from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor
from trl import SFTConfig

from ton_pipeline.models.plain import PlainModel
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.model import PackedModel
from ton_pipeline.training import losses, ranks
from ton_pipeline.training.sft.targets import Target
from ton_pipeline.training.sft.trainer import PackedSftTrainer


@torch.no_grad()
def reference_log_probs(
    runnable: PackedModel | PlainModel, model: Any, targets: Sequence[Target], args: SFTConfig
) -> list[Tensor]:
    """The log-probabilities of each target's thought before any step, so that training needs no second model."""
    size, own = args.per_device_train_batch_size, []
    model.eval()
    for start in range(ranks.own() * size, len(targets), ranks.count() * size):
        rows = [(target.prompt, target.ids) for target in targets[start : start + size]]
        with torch.autocast(runnable.model.device.type, torch.bfloat16, enabled=args.bf16):
            own.append([each.cpu() for each in runnable.log_probs(model, rows)])
    model.train()
    return [each for passes in zip(*ranks.gather(own), strict=True) for scored in passes for each in scored]


class SkipTrainer(PackedSftTrainer):
    """Each example's thought and skip go through the model together, and share their prompt."""

    def __init__(
        self,
        model: Any,
        runnable: PackedModel | PlainModel,
        prompter: Prompter,
        targets: Sequence[Target],
        args: SFTConfig,
        reference: Sequence[Tensor],
        rates: Mapping[str, float],
        beta: float,
    ) -> None:
        """`targets` and `reference` have an entry for each place that remains in the run."""
        thoughts = [(target.prompt, target.ids) for target in targets]
        super().__init__(model, runnable, prompter, thoughts, list(range(len(targets))), args)
        self._targets, self._reference, self._rates, self._beta = targets, reference, rates, beta
        self._kl: list[Tensor] = []

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        places = inputs["rows"].tolist()
        targets = [self._targets[place] for place in places]
        rows = [(target.prompt, ids) for target in targets for ids in (target.ids, target.skip_ids)]
        log_probs, terms = self.packed.log_probs(model, rows), []
        for place, target, thought_T, skip_S in zip(places, targets, log_probs[::2], log_probs[1::2], strict=True):
            deciding = len(commonprefix([target.ids, target.skip_ids]))
            reference_T, rate = self._reference[place].to(thought_T), self._rates[target.example_id]
            terms.append(losses.skip_loss(skip_S, thought_T, reference_T, deciding, rate, self._beta))
            self._kl.append(losses.thought_kl(skip_S, thought_T, reference_T, deciding).detach())
        return torch.stack(terms).sum() / num_items_in_batch

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        tokens, self._kl = self._kl, []
        kl = {"kl": float(self.accelerator.reduce(torch.cat(tokens).mean(), "mean"))} if tokens else {}
        super().log(logs | kl, start_time)
