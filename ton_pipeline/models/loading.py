"""Loads a model at any of its checkpoints: the base weights, an adapter on them, or fully tuned weights."""

import functools
import gc
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open

from ton_pipeline import machine
from ton_pipeline.errors import TonError
from ton_pipeline.hashing import digest
from ton_pipeline.models import four_bit, token_rows
from ton_pipeline.models.families import auto_class
from ton_pipeline.models.feature_cache import FeatureCache
from ton_pipeline.models.pinned_facts import hub_files
from ton_pipeline.models.plain import PlainModel
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.models.vllm_support import vllm_obstacle
from ton_pipeline.packed.model import PackedModel
from ton_pipeline.project import Project
from ton_pipeline.runtime.params import THINK_BLOCK, ModelParams
from ton_pipeline.runtime.store.files import read_json

_WEIGHTS = ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"]
"""In the order in which transformers looks for them."""


def unwrapped(model: Any) -> Any:
    """The transformers model inside PEFT's wrapper, with its adapters in place."""
    return model.get_base_model() if hasattr(model, "peft_config") else model


def device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda")
    if machine.gpu_capabilities():
        build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
        raise TonError(
            f"This machine has a GPU that torch {torch.__version__} cannot use. That torch {build}. Update the driver, "
            "or install a torch for the CUDA version that `nvidia-smi` shows. "
            "To run on the CPU instead, set CUDA_VISIBLE_DEVICES to an empty value."
        )
    return torch.device("cpu")


def is_adapter(checkpoint: Path) -> bool:
    return (checkpoint / "adapter_config.json").exists()


def check_weights(folder: Path, subject: str) -> None:
    """Refuses a folder that is not a whole model. It reads only the files' headers. `subject` starts the message."""
    config = read_json(folder / "config.json")
    names = [config["transformers_weights"]] if config and "transformers_weights" in config else _WEIGHTS
    weights = next((folder / name for name in names if (folder / name).is_file()), None)
    if is_adapter(folder) and not (config and weights):
        base = read_json(folder / "adapter_config.json", {}).get("base_model_name_or_path")
        raise TonError(
            f"{subject} is an adapter{f' for `{base}`' if base else ''}, and not a whole model. Merge it into its base "
            "model with PEFT's `merge_and_unload`, save that with its processor, and name the new folder."
        )
    if not config:
        raise TonError(f"{subject} has no config.json that can be read. Name the folder of a transformers model.")
    if not weights:
        raise TonError(
            f"{subject} has a config.json and no weights. Save the whole model there with `save_pretrained`, "
            "as model.safetensors or its shards."
        )
    shards = read_json(weights, {}).get("weight_map", {}).values() if weights.suffix == ".json" else ()
    for file in sorted({folder / shard for shard in shards} or {weights}):
        if not _is_whole(file):
            raise TonError(f"{subject} has a missing or damaged file, {file.name}. Download or save the model again.")


def _is_whole(weights: Path) -> bool:
    """Of a pickle, only that it exists. An index that lists no shard is not whole."""
    if weights.suffix == ".bin":
        return weights.is_file()
    try:
        with safe_open(weights, "pt"):
            return True
    except (FileNotFoundError, SafetensorError):
        return False


@dataclass(frozen=True)
class Checkpoint:
    """The weights that a training stage saved."""

    folder: Path
    content: str | None
    """The hash of its files, once it is stored."""
    own_tower: bool
    """Its vision tower was trained too."""
    rounded: bool = False
    """It is an adapter for the base model's weights as they are in 4 bits."""
    native: bool = True
    """It was trained in the model's own think block. If not, it writes TON's tags, whatever its template has."""

    @property
    def is_plain_adapter(self) -> bool:
        """It adapts only the language model's linear layers, as the base model has them."""
        return is_adapter(self.folder) and not (self.rounded or self.own_tower or self.has_token_rows)

    @property
    def has_token_rows(self) -> bool:
        return (self.folder / token_rows.FILE).exists()


@dataclass
class ModelSource:
    """A base model and its trained checkpoints. A checkpoint's name is `base`, or a key of `checkpoints`."""

    project: Project
    params: ModelParams
    checkpoints: dict[str, Checkpoint] = field(default_factory=dict)
    warn: Callable[[str], None] = lambda text: None

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.params.precision)
        return dtype

    @functools.cached_property
    def folder(self) -> Path:
        name, files = self.params.model, hub_files(weights=True, remote_code=self.params.trust_remote_code)
        if self.params.model_files:
            folder = self.project.path(name)
        else:
            folder = Path(snapshot_download(name, revision=self.params.commit, allow_patterns=files))
        check_weights(folder, f"model: `{name}`")
        return folder

    @functools.cached_property
    def prompter(self) -> Prompter:
        taught_tags = not all(each.native for each in self.checkpoints.values())
        prompter = Prompter.of(self.folder, self.params, taught_tags=taught_tags)
        if prompter.family is None:
            self.warn(
                f"There is no fast path for `{prompter.config.model_type}` models. This stage falls back to "
                "transformers' own code."
            )
        return prompter

    @functools.cached_property
    def engine(self) -> str | None:
        """The engine that the parameters ask for, unless that cannot run this model."""
        asked = self.params.engine
        if asked == "server" and any(each.has_token_rows for each in self.checkpoints.values()):
            self.warn(
                "A server cannot load an adapter's think tokens. This stage falls back to the transformers engine."
            )
            return "transformers"
        if asked not in ("vllm", "server"):
            return asked
        if not (obstacle := vllm_obstacle(self.prompter, self.params.precision, self.params.image.max_pixels)):
            return asked
        if asked == "server":
            raise TonError(f"{obstacle} Change that, or set the stage's `engine: transformers`.")
        self.warn(f"{obstacle} This stage falls back to the transformers engine.")
        return "transformers"

    @property
    def block_metric(self) -> dict[str, str]:
        """The metric that tells later stages whether the model writes its own think block."""
        return {THINK_BLOCK: "native"} if self.prompter.native else {}

    def identity(self, checkpoint: str = "base") -> str:
        """A hash of the weights and of how they see images."""
        params = self.params
        base = [params.commit, params.model_files, params.precision, params.image.model_dump()]
        return digest(base, None if checkpoint == "base" else self.checkpoints[checkpoint].content)

    def saved(self, checkpoint: str) -> Path:
        return self.folder if checkpoint == "base" else self.checkpoints[checkpoint].folder

    def load(
        self, checkpoint: str = "base", *, trainable: bool = False, in_four_bits: bool = False, on_cpu: bool = False
    ) -> Any:
        """The transformers model. An adapter comes merged, unless it is to be trained further."""
        model = self.beneath_adapter(checkpoint, in_four_bits=in_four_bits, on_cpu=on_cpu)
        if is_adapter(saved := self.saved(checkpoint)):
            from peft import PeftModel

            model = PeftModel.from_pretrained(model, saved, is_trainable=trainable, torch_device=model.device.type)
            model = model if trainable else model.merge_and_unload()
        return model

    def beneath_adapter(self, checkpoint: str, *, in_four_bits: bool = False, on_cpu: bool = False) -> Any:
        """The weights that the checkpoint's adapter adds to, or without one, its own."""
        gc.collect()  # the fast path's layers refer to themselves, so a model that was dropped is still in memory
        saved = self.saved(checkpoint)
        weights = self.folder if is_adapter(saved) else saved
        model, loading = auto_class(self.prompter.config).from_pretrained(
            weights,
            dtype=self.dtype,
            trust_remote_code=self.params.trust_remote_code,
            output_loading_info=True,
        )
        if missing := sorted(loading["missing_keys"]):
            raise TonError(
                f"model: {weights} lacks {len(missing)} of its weights, which would be drawn at random: "
                f"{', '.join(missing[:5])}{', …' * (len(missing) > 5)}. Download or save the model again."
            )
        if in_four_bits:
            four_bit.quantize(model.get_decoder(), device())
        elif checkpoint != "base" and self.checkpoints[checkpoint].rounded:
            four_bit.round_weights(model.get_decoder(), device())
        model = model.to("cpu" if on_cpu else device())
        token_rows.load(model, saved)
        return model

    @contextmanager
    def copy_of(self, model: Any) -> Iterator[Path]:
        """Saves the model in a temporary folder for vLLM, and frees its memory."""
        (scratch := self.project.cache / "sampling").mkdir(parents=True, exist_ok=True)  # which `ton gc` clears
        with tempfile.TemporaryDirectory(prefix="merged-", dir=scratch) as folder:
            model.save_pretrained(folder)
            self.prompter.processor.save_pretrained(folder)
            model.to("meta")
            torch.cuda.empty_cache()
            yield Path(folder)

    def runnable(self, model: Any, checkpoint: str = "base", *, train_vision: bool = False) -> PackedModel | PlainModel:
        """The model wrapped for the fast path, or for transformers' own code if its family has none."""
        if self.prompter.family:
            return self.packed(model, checkpoint, train_vision=train_vision)
        return PlainModel(unwrapped(model), self.prompter)

    def packed(self, model: Any, checkpoint: str = "base", *, train_vision: bool = False) -> PackedModel:
        plain = unwrapped(model)
        own_tower = checkpoint != "base" and self.checkpoints[checkpoint].own_tower
        if train_vision or (own_tower and not self.checkpoints[checkpoint].content):
            return self.prompter.packed(plain)
        tower = digest(
            self.identity(checkpoint if own_tower else "base"), str(plain.dtype), self.prompter.image_options
        )
        return self.prompter.packed(plain, FeatureCache(self.project.cache / "features", tower))
