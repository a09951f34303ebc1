"""Starts the engine that a stage asks for."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ton_pipeline.engines.generate import GenerateEngine
from ton_pipeline.engines.server import ServerEngine
from ton_pipeline.engines.vllm_offline import VllmEngine
from ton_pipeline.models.families import ADAPTED
from ton_pipeline.models.loading import ModelSource, is_adapter
from ton_pipeline.packed.decoding import PackedDecoder
from ton_pipeline.packed.sequences import Engine, Prompt
from ton_pipeline.runtime.experiment.placement import Placement, Vllm

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""Those that vLLM can reserve room for."""


@dataclass(frozen=True)
class RequestLimits:
    """The most tokens and images of a request. vLLM reserves memory by them."""

    tokens: int
    images: int

    @classmethod
    def of(cls, prompts: Iterable[Prompt], max_tokens: int) -> Self:
        tokens, images = zip(*((len(prompt.ids), len(prompt.images)) for prompt in prompts), strict=True)
        return cls(max(tokens) + max(max_tokens, 64), max(images))  # a forced skip is scored whole, whatever the limit


def local_engine(source: ModelSource, checkpoint: str = "base") -> Engine:
    model = source.load(checkpoint).eval().requires_grad_(False)
    if source.prompter.family is None:
        return GenerateEngine(model, source.prompter)
    return PackedDecoder(source.packed(model, checkpoint))


def vllm_engine(
    source: ModelSource,
    settings: Vllm,
    weights: Path,
    limits: RequestLimits,
    rank: int,
    *,
    share_beside_trainer: float | None = None,
    gpus: list[str] | None = None,
) -> VllmEngine:
    """`rank` is that of the adapters to come, or 0."""
    prompter = source.prompter
    options: dict[str, Any] = {
        "model": str(weights),
        "dtype": source.params.precision,
        "max_model_len": min(limits.tokens, prompter.context),
        "tensor_parallel_size": settings.tensor_parallel,
        "gpu_memory_utilization": settings.gpu_memory or share_beside_trainer or 0.9,
        "trust_remote_code": source.params.trust_remote_code,
    }
    if rank:
        options["enable_lora"] = True
        options["max_lora_rank"] = next(each for each in LORA_RANKS if each >= rank)
        # Without this list vLLM would ready the head for an adapter too, and then fail to score a forced skip.
        options["lora_target_modules"] = ADAPTED.split()
    if prompter.sees:
        options["limit_mm_per_prompt"] = {"image": limits.images, "video": 0}
        options["mm_processor_kwargs"] = prompter.image_options
    if share_beside_trainer:  # vLLM sizes its workspace by these limits
        options |= {"enable_sleep_mode": True, "max_num_seqs": 64, "max_num_batched_tokens": max(2048, limits.tokens)}
    return VllmEngine(prompter, settings.python, options, gpus)


class _OfflineEngine:
    """One start of vLLM, in which checkpoints take turns for as long as its limits hold their requests."""

    def __init__(self) -> None:
        self._engine: VllmEngine | None = None
        self._limits, self._weights = RequestLimits(0, 0), Path()

    def reserve(self, limits: RequestLimits) -> None:
        """Makes room for such requests too. An engine that has too little starts again."""
        wider = RequestLimits(max(limits.tokens, self._limits.tokens), max(limits.images, self._limits.images))
        if wider != self._limits:
            self.close()
        self._limits = wider

    def at(self, source: ModelSource, settings: Vllm, weights: Path, limits: RequestLimits) -> VllmEngine:
        self.reserve(limits)
        if self._engine is None:
            self._engine = vllm_engine(source, settings, weights, self._limits, 0)
        elif weights != self._weights:
            self._engine.use(weights)
        self._weights = weights
        return self._engine

    def close(self) -> None:
        if self._engine:
            self._engine.close()
        self._engine = None


_running: ContextVar[_OfflineEngine | None] = ContextVar("running", default=None)


@contextmanager
def one_vllm() -> Iterator[_OfflineEngine]:
    """The engines that are opened inside it, all of one model, share a start of vLLM."""
    if running := _running.get():
        yield running
        return
    with closing(_OfflineEngine()) as running:
        token = _running.set(running)
        try:
            yield running
        finally:
            _running.reset(token)


@contextmanager
def open_engine(source: ModelSource, placement: Placement, checkpoint: str, limits: RequestLimits) -> Iterator[Engine]:
    if source.engine == "transformers":
        yield local_engine(source, checkpoint)
        return
    with one_vllm() as offline, ExitStack() as stack:
        saved = source.saved(checkpoint)
        if is_adapter(saved) and not _keeps_adapter(source, checkpoint):
            if source.checkpoints[checkpoint].rounded:
                offline.close()  # rounding to 4 bits needs the device
            saved = stack.enter_context(source.copy_of(source.load(checkpoint, on_cpu=True)))
        if source.engine == "vllm":
            yield offline.at(source, placement.vllm, saved, limits)
            return
        server = stack.enter_context(closing(ServerEngine(placement.server, source)))
        if checkpoint != "base":
            server.use(saved)
        yield server


def _keeps_adapter(source: ModelSource, checkpoint: str) -> bool:
    """An export has its adapter merged, which rounds it in 16 bits. Those weights are the ones to evaluate.

    In float32 the two agree, and a server is spared the loading of a whole model.
    """
    exact = source.params.precision == "float32" and source.checkpoints[checkpoint].is_plain_adapter
    return exact and source.engine == "server"
