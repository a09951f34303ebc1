"""Stock TRL's trainer: the yardstick for ours, in tests and benchmarks."""

from collections.abc import Callable, Sequence
from typing import Any

from trl import GRPOConfig, GRPOTrainer

from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.sequences import Generation
from ton_pipeline.training.grpo.groups import Group, Task
from ton_pipeline.training.stock import lazy_dataset, opened_images


def stock_grpo_trainer(
    model: Any,
    prompter: Prompter,
    tasks: Sequence[Task],
    order: list[int],
    args: GRPOConfig,
    reward_group: Callable[[int, Task, list[Generation]], Group],
) -> Any:
    def columns(row: int) -> dict[str, Any]:
        prompt = tasks[row].prompt
        images = {"images": opened_images(prompt)} if prompter.sees else {}
        return {"prompt": [{"role": "user", "content": prompt.message}], "row": row, **images}

    def reward(completion_ids: list[list[int]], row: list[int], trainer_state: Any, **_: Any) -> list[float]:
        generations = [Generation(tuple(ids), ids[-1] not in prompter.end_ids) for ids in completion_ids]
        size = args.num_generations
        groups = (
            reward_group(trainer_state.global_step + 1, tasks[row[start]], generations[start : start + size])
            for start in range(0, len(row), size)
        )
        return [value for group in groups for value in group.rewards()]

    dataset = lazy_dataset(order, columns)
    return GRPOTrainer(model, reward, args, train_dataset=dataset, processing_class=prompter.processor)
