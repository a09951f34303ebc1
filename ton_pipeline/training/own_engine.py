"""Decoding with the weights that are being trained, in the trainer's own process."""

from collections.abc import Sequence
from typing import Any

import torch

from ton_pipeline.engines.generate import GenerateEngine
from ton_pipeline.models.loading import unwrapped
from ton_pipeline.packed.decoding import PackedDecoder
from ton_pipeline.packed.model import PackedModel
from ton_pipeline.packed.sequences import Engine, Generation, Request
from ton_pipeline.training import ranks
from ton_pipeline.training.run import TrainingRun
from ton_pipeline.training.weights import whole_weights


def own_engine(run: TrainingRun, model: Any, packed: PackedModel | None) -> Engine:
    source, start = run.source, run.start
    if packed is None:
        return GenerateEngine(unwrapped(model), source.prompter)
    if run.sharded:
        return _OnACopy(model, source.packed(source.load(start).eval(), start, train_vision=run.tuning.vision))
    return PackedDecoder(packed)


class _OnACopy:
    """Ranks decode for unequal times, which they cannot do on weights that they must gather together."""

    def __init__(self, model: Any, copy: PackedModel) -> None:
        self._model, self._copy, self._engine = model, copy, PackedDecoder(copy)

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Generation]:
        for name, weight in whole_weights(self._model).items():
            self._copy.model.get_parameter_or_buffer(name).copy_(ranks.whole(weight))
        return self._engine.generate(requests, max_tokens, temperature)
