"""Stock TRL's trainer: the path for models without a fast one, and the yardstick for those with one."""

from collections.abc import Sequence
from typing import Any

from trl import SFTConfig, SFTTrainer

from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.packing import Row
from ton_pipeline.training.stock import lazy_dataset, opened_images


def stock_sft_trainer(model: Any, prompter: Prompter, rows: Sequence[Row], order: list[int], args: SFTConfig) -> Any:
    def columns(row: int) -> dict[str, Any]:
        prompt, target = rows[row]
        if not prompter.sees:
            return {"input_ids": [*prompt.ids, *target], "labels": [*[-100] * len(prompt.ids), *target]}
        return {"prompt": prompt.text, "completion": prompter.tokenizer.decode(target), "images": opened_images(prompt)}

    args.dataset_kwargs = {"skip_prepare_dataset": True}
    return SFTTrainer(model, args, train_dataset=lazy_dataset(order, columns), processing_class=prompter.processor)
