"""The engine that samples GRPO's rollouts, kept at the weights that are being trained."""

import functools
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from ton_pipeline.engines.factory import RequestLimits, vllm_engine
from ton_pipeline.engines.server import ServerEngine
from ton_pipeline.engines.shared_weights import SharedWeights
from ton_pipeline.engines.vllm_offline import VllmEngine
from ton_pipeline.models.vllm_support import vllm_takes_adapters
from ton_pipeline.packed.model import PackedModel
from ton_pipeline.packed.sequences import Engine, Generation, Prompt, Request
from ton_pipeline.training import ranks
from ton_pipeline.training.grpo import sharing
from ton_pipeline.training.grpo.settings import Grpo
from ton_pipeline.training.own_engine import own_engine
from ton_pipeline.training.run import TrainingRun, gpu_bytes
from ton_pipeline.training.weights import save_weights

CPU_SHARE = 0.3
"""vLLM's share of main memory, beside a trainer."""


@contextmanager
def rollout_engine(
    run: TrainingRun, model: Any, packed: PackedModel | None, prompts: list[Prompt], settings: Grpo
) -> Iterator[Engine]:
    source, start, tuning = run.source, run.start, run.tuning
    if source.engine == "transformers":
        yield own_engine(run, model, packed)
        return
    span = ranks.count() if source.engine == "server" else run.placement.vllm.tensor_parallel
    own = ranks.gather(_own_gpu())[ranks.own() : ranks.own() + span]
    engine: ServerEngine | VllmEngine | None = None
    folder = run.project.cache / "sampling" / run.key
    takes_adapters = source.engine == "server" or vllm_takes_adapters(source.prompter, source.params.precision)
    as_adapter = tuning.method == "lora" and takes_adapters
    in_memory = source.engine == "vllm" and not as_adapter  # a server may be on another machine
    shared: SharedWeights | None = None
    weights, stack = source.folder, ExitStack()
    try:
        if ranks.own() % span == 0 and source.engine == "server":
            engine = ServerEngine(run.placement.server, source)
            if settings.temperature != 1:
                engine.refuse_raw_log_probs(prompts[0])
        elif ranks.own() % span == 0:
            rank, gpus = tuning.rank if as_adapter else 0, [gpu for gpu in own if gpu]
            card, limits = gpu_bytes(), RequestLimits.of(prompts, settings.max_tokens)
            share = run.gpu_sizing(prompts, 0).vllm_share(card) if card else CPU_SHARE
            if as_adapter and start != "base" and source.checkpoints[start].has_token_rows:
                weights = stack.enter_context(source.copy_of(source.beneath_adapter(start, on_cpu=True)))
            engine = vllm_engine(
                source, run.placement.vllm, weights, limits, rank, share_beside_trainer=share, gpus=gpus
            )
            engine.sleep()
            shared = sharing.room_for(model, folder / str(ranks.own())) if in_memory else None
        ranks.gather(None)  # no rank takes more of its card while an engine is measuring what is free there
        if in_memory:
            send = functools.partial(sharing.share, model, shared)
        else:
            send = functools.partial(save_weights, model, folder)
        yield _OnVllm(send, engine, span, shared.folder if shared else folder)
    finally:
        if engine:
            engine.close()
        if shared:
            shared.close()
        stack.close()
        shutil.rmtree(folder, ignore_errors=True)


def _own_gpu() -> str | None:
    if not torch.cuda.is_available():
        return None
    index, visible = torch.cuda.current_device(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[index] if visible else str(index)


class _OnVllm:
    """`send` puts the current weights in `folder`. Of each `span` ranks, the first has the engine and asks for all."""

    def __init__(
        self, send: Callable[[], None], engine: ServerEngine | VllmEngine | None, span: int, folder: Path
    ) -> None:
        self._send, self._engine, self._span, self._folder = send, engine, span, folder

    def generate(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Generation]:
        self._send()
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
