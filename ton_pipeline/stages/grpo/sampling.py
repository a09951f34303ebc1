"""The engine that samples GRPO's rollouts, kept at the weights that are being trained."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ton_pipeline.engines.loading import ModelSource
from ton_pipeline.engines.opening import RequestLimits, vllm_engine
from ton_pipeline.engines.server import ServerEngine
from ton_pipeline.engines.vllm_offline import VllmEngine
from ton_pipeline.modeling.packed import PackedModel
from ton_pipeline.modeling.sequences import Engine, Generation, Prompt, Request
from ton_pipeline.runtime.job import Job
from ton_pipeline.stages.common import ranks, sizing
from ton_pipeline.stages.common.own_engine import own_engine
from ton_pipeline.stages.common.weights import save_weights
from ton_pipeline.stages.grpo.stage import GrpoParams

CPU_SHARE = 0.3
"""vLLM's share of main memory, beside a trainer."""


@contextmanager
def sampler(
    job: Job[GrpoParams], source: ModelSource, start: str, model: Any, packed: PackedModel | None, prompts: list[Prompt]
) -> Iterator[Engine]:
    tuning = job.params.tuning
    if source.engine == "transformers" or not packed:
        yield own_engine(job, source, start, model, packed)
        return
    span = ranks.count() if source.engine == "server" else job.placement.vllm.tensor_parallel
    own = ranks.gather(_own_gpu())[ranks.own() : ranks.own() + span]
    engine: ServerEngine | VllmEngine | None = None
    folder = job.project.cache / "sampling" / job.key
    try:
        if ranks.own() % span == 0 and source.engine == "server":
            engine = ServerEngine(job.placement.server, source)
        elif ranks.own() % span == 0:
            rank, gpus = tuning.rank if tuning.method == "lora" else 0, [gpu for gpu in own if gpu]
            card, limits = sizing.card_bytes(), RequestLimits.of(prompts, job.params.grpo.max_tokens)
            share = sizing.Sizing.on_this_gpu(job, source, prompts).vllm_share(card) if card else CPU_SHARE
            engine = vllm_engine(
                source, job.placement.vllm, source.folder, limits, rank, share_beside_trainer=share, gpus=gpus
            )
            engine.sleep()
        ranks.gather(None)  # no rank takes more of its card while an engine is measuring what is free there
        yield _OnVllm(model, engine, span, folder)
    finally:
        if engine:
            engine.close()
        shutil.rmtree(folder, ignore_errors=True)


def _own_gpu() -> str | None:
    if not torch.cuda.is_available():
        return None
    index, visible = torch.cuda.current_device(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[index] if visible else str(index)


class _OnVllm:
    """The weights reach vLLM as files. Of each `span` ranks, the first has the engine and asks for all."""

    def __init__(self, model: Any, engine: ServerEngine | VllmEngine | None, span: int, folder: Path) -> None:
        self._model, self._engine, self._span, self._folder = model, engine, span, folder

    def generate(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Generation]:
        save_weights(self._model, self._folder)
        torch.cuda.empty_cache()  # on every rank, since an engine may span its card
        asked = [request for own in ranks.gather(requests)[ranks.own() : ranks.own() + self._span] for request in own]
        generations = []
        if self._engine:
            self._engine.wake()
            self._engine.use(self._folder)
            generations = self._engine.generate(asked, max_tokens, temperature)
            self._engine.sleep()
        start = ranks.own() * len(requests)
        return [generation for own in ranks.gather(generations) for generation in own][start : start + len(requests)]
