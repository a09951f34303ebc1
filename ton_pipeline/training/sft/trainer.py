"""TRL's SFT trainer on packed rows."""

from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from trl import SFTConfig, SFTTrainer

from ton_pipeline.models.plain import PlainModel
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.model import PackedModel
from ton_pipeline.packed.packing import Row


class PackedSftTrainer(SFTTrainer):
    """The loss is the mean over a step's completion tokens, as TRL's is. Nothing is padded or truncated."""

    loss_is_scaled_for_ga = True

    def __init__(
        self,
        model: Any,
        packed: PackedModel | PlainModel,
        prompter: Prompter,
        rows: Sequence[Row],
        order: list[int],
        args: SFTConfig,
    ) -> None:
        self.packed, self.rows = packed, rows
        args.dataset_kwargs = {"skip_prepare_dataset": True}
        super().__init__(
            model,
            args,
            data_collator=self._collate,
            train_dataset=Dataset.from_dict({"row": order}),
            processing_class=prompter.processor,
        )

    def _collate(self, batch: list[dict[str, int]]) -> dict[str, Tensor]:
        return {"rows": torch.tensor([item["row"] for item in batch])}

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Tensor:
        tokens = sum(len(self.rows[row][1]) for batch in batch_samples for row in batch["rows"].tolist())
        mean: Tensor = self.accelerator.reduce(torch.tensor(float(tokens), device=device), "mean")
        return mean

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        log_probs = self.packed.log_probs(model, [self.rows[row] for row in inputs["rows"].tolist()])
        return -torch.cat(log_probs).sum() / num_items_in_batch
