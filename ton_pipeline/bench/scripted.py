"""Our GRPO trainer or TRL's, made to generate given rollouts, so that both do the same work."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from trl import GRPOConfig

from ton_pipeline.bench.stock_grpo import stock_grpo_trainer
from ton_pipeline.engines.generate import GenerateEngine, Steering
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.models.plain import PlainModel
from ton_pipeline.packed.decoding import PackedDecoder
from ton_pipeline.packed.sequences import Engine, Generation, Ids, Request
from ton_pipeline.training import ranks
from ton_pipeline.training.grpo.groups import GroupRewards, Task
from ton_pipeline.training.grpo.trainer import PackedGrpoTrainer
from ton_pipeline.training.settings import Tuning


class _ScriptedEngine:
    """It decodes and samples every token as usual, and then takes the script's."""

    def __init__(self, engine: Engine, script: Iterator[Ids]) -> None:
        self.engine, self.script = engine, script

    def generate(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Generation]:
        return self.engine.generate([replace(r, forced=next(self.script)) for r in requests], max_tokens, temperature)


def scripted_trainer(
    model: Any,
    source: ModelSource,
    tuning: Tuning,
    tasks: Sequence[Task],
    completions: Sequence[Ids],
    args: GRPOConfig,
    rewards: GroupRewards,
    *,
    ours: bool,
    sharded: bool = False,
) -> Any:
    """Each task comes once, in order. `completions` has each task's group in turn."""
    share = args.generation_batch_size // ranks.count()
    script = (ids for index, ids in enumerate(completions) if index // share % ranks.count() == ranks.own())
    order = list(range(len(tasks)))
    if ours:
        packed = source.runnable(model, train_vision=tuning.vision)
        decoding = source.packed(source.load(), train_vision=tuning.vision) if sharded else packed
        plain = GenerateEngine(decoding.model, source.prompter)
        inner = plain if isinstance(decoding, PlainModel) else PackedDecoder(decoding)
        engine = _ScriptedEngine(inner, script)
        return PackedGrpoTrainer(model, packed, source.prompter, engine, tasks, order, args, rewards, sharded=sharded)
    generate = model.generate

    def steered(**inputs: Any) -> Any:
        requests = [Request(tasks[0].prompt, forced=next(script)) for _ in inputs["input_ids"]]
        return generate(**inputs, logits_processor=[Steering(requests)])

    model.generate = steered
    return stock_grpo_trainer(model, source.prompter, tasks, order, args, rewards)
