"""Stock TRL on our examples: the path for models without a fast one, and the yardstick for those with one."""

from collections.abc import Callable, Sequence
from typing import Any

from datasets import Dataset
from PIL import Image as Pillow
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from ton_pipeline.modeling.packing import Row
from ton_pipeline.modeling.sequences import Generation, Prompt
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.training.groups import Group, Task


def _dataset(order: list[int], columns: Callable[[int], dict[str, Any]]) -> Dataset:
    def load(batch: dict[str, list[int]]) -> dict[str, list[Any]]:
        rows = [columns(row) for row in batch["row"]]
        return {name: [row[name] for row in rows] for name in rows[0]}

    return Dataset.from_dict({"row": order}).with_transform(load)


def _images(prompt: Prompt) -> list[Pillow.Image]:
    return [Pillow.open(image).convert("RGB") for image in prompt.images]


def stock_sft_trainer(model: Any, prompter: Prompter, rows: Sequence[Row], order: list[int], args: SFTConfig) -> Any:
    def columns(row: int) -> dict[str, Any]:
        prompt, target = rows[row]
        return {"prompt": prompt.text, "completion": prompter.tokenizer.decode(target), "images": _images(prompt)}

    return SFTTrainer(model, args, train_dataset=_dataset(order, columns), processing_class=prompter.processor)


def stock_grpo_trainer(
    model: Any,
    prompter: Prompter,
    tasks: Sequence[Task],
    order: list[int],
    args: GRPOConfig,
    judge: Callable[[int, Task, list[Generation]], Group],
) -> Any:
    def columns(row: int) -> dict[str, Any]:
        prompt = tasks[row].prompt
        return {"prompt": [{"role": "user", "content": prompt.message}], "images": _images(prompt), "row": row}

    def reward(completion_ids: list[list[int]], row: list[int], trainer_state: Any, **_: Any) -> list[float]:
        generations = [Generation(tuple(ids), ids[-1] not in prompter.end_ids) for ids in completion_ids]
        size = args.num_generations
        groups = (
            judge(trainer_state.global_step + 1, tasks[row[start]], generations[start : start + size])
            for start in range(0, len(row), size)
        )
        return [value for group in groups for value in group.rewards()]

    dataset = _dataset(order, columns)
    return GRPOTrainer(model, reward, args, train_dataset=dataset, processing_class=prompter.processor)
