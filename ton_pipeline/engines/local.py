"""The engine for a model that this process holds."""

from typing import Any

from ton_pipeline.engines.embedded import EmbeddedEngine
from ton_pipeline.engines.interface import Engine
from ton_pipeline.engines.plain import PlainEngine
from ton_pipeline.models.loading import ModelSource


def local_engine(source: ModelSource, checkpoint: str = "base") -> Engine:
    model: Any = source.load(checkpoint).eval().requires_grad_(False)
    if source.prompter.family is None:
        return PlainEngine(model, source.prompter)
    return EmbeddedEngine(source.packed(model, checkpoint))
