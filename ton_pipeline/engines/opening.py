"""Starts the engine that a stage asks for."""

import gc
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from ton_pipeline.engines.loading import ModelSource, is_adapter
from ton_pipeline.engines.plain import PlainEngine
from ton_pipeline.engines.server import ServerEngine
from ton_pipeline.engines.vllm_offline import VllmEngine
from ton_pipeline.modeling.decoding import EmbeddedEngine
from ton_pipeline.modeling.sequences import Engine, Prompt
from ton_pipeline.runtime.experiment.placement import Placement, Vllm
from ton_pipeline.runtime.store.files import read_json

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
        return PlainEngine(model, source.prompter)
    return EmbeddedEngine(source.packed(model, checkpoint))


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
    lora = {"enable_lora": True, "max_lora_rank": next(r for r in LORA_RANKS if r >= rank)} if rank else {}
    options = {
        "model": str(weights),
        "dtype": source.params.precision,
        "max_model_len": min(limits.tokens, prompter.context),
        "tensor_parallel_size": settings.tensor_parallel,
        "gpu_memory_utilization": settings.gpu_memory or share_beside_trainer or 0.9,
        "trust_remote_code": source.params.trust_remote_code,
    }
    if prompter.sees:
        options["limit_mm_per_prompt"] = {"image": limits.images, "video": 0}
        options["mm_processor_kwargs"] = prompter.image_options
    if share_beside_trainer:  # vLLM sizes its workspace by these limits
        options |= {"enable_sleep_mode": True, "max_num_seqs": 64, "max_num_batched_tokens": max(2048, limits.tokens)}
    return VllmEngine(prompter, settings.python, options | lora, gpus)


@contextmanager
def open_engine(source: ModelSource, placement: Placement, checkpoint: str, limits: RequestLimits) -> Iterator[Engine]:
    if source.engine == "transformers":
        yield local_engine(source, checkpoint)
        return
    with ExitStack() as stack:
        engine: ServerEngine | VllmEngine
        saved = stack.enter_context(_as_vllm_takes_it(source, checkpoint))
        if source.engine == "server":
            engine = ServerEngine(placement.server, source)
        else:
            rank = read_json(saved / "adapter_config.json", {}).get("r", 0)
            engine = vllm_engine(source, placement.vllm, source.folder if rank else saved, limits, rank)
        stack.callback(engine.close)
        if is_adapter(saved) or (source.engine == "server" and checkpoint != "base"):
            engine.use(saved)
        yield engine


@contextmanager
def _as_vllm_takes_it(source: ModelSource, checkpoint: str) -> Iterator[Path]:
    """vLLM would add an adapter to the base model's own weights. One for rounded weights is merged here."""
    if not source.is_rounded(checkpoint):
        yield source.saved(checkpoint)
        return
    source.project.cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="merged-", dir=source.project.cache) as folder:
        source.load(checkpoint).save_pretrained(folder)
        source.prompter.processor.save_pretrained(folder)
        gc.collect()
        torch.cuda.empty_cache()
        yield Path(folder)
