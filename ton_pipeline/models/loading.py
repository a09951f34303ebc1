"""The model that a job names, at any of its checkpoints."""

import functools
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForImageTextToText

from ton_pipeline import machine
from ton_pipeline.errors import TonError
from ton_pipeline.experiment.schema import Image, Tuning
from ton_pipeline.hashing import digest
from ton_pipeline.job import Job
from ton_pipeline.modeling.packed import PackedModel
from ton_pipeline.models.features import FeatureCache
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.store.files import read_json

_FILES = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model"]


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


class ModelSource:
    """A checkpoint is named `base`, or after the parent stage that trained it."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.precision: str = job.params["precision"]
        self.remote_code: bool = job.params.get("trust_remote_code", False)
        self.dtype: torch.dtype = getattr(torch, self.precision)

    @functools.cached_property
    def folder(self) -> Path:
        name = self.job.params["model"]
        if "commit" not in self.job.params:
            folder = self.job.project.path(name)
        else:
            files = _FILES + ["*.py"] * self.remote_code
            folder = Path(snapshot_download(name, revision=self.job.params["commit"], allow_patterns=files))
        if not (folder / "config.json").exists():
            raise TonError(f"model: `{name}` has no config.json. Name a whole transformers model, not an adapter.")
        return folder

    @functools.cached_property
    def prompter(self) -> Prompter:
        coordinates = self.job.params["prompt"]["coordinates"]
        prompter = Prompter(self.folder, self.job.section(Image), coordinates, remote_code=self.remote_code)
        if prompter.family is None:
            self.job.warn(
                f"There is no fast path for `{prompter.config.model_type}` models. This stage falls back to stock "
                "TRL and transformers, and the `image` limits do not apply."
            )
        return prompter

    @functools.cached_property
    def engine(self) -> str | None:
        """The job's engine, unless that cannot run this model."""
        asked, family = self.job.engine, self.prompter.family
        if asked == "transformers" or self.job.params.get("thoughts", {}).get("teacher"):
            return asked
        if not family or family.suits_vllm(self.prompter.config, self.job.section(Image).max_pixels):
            return asked
        message = "vLLM takes this model's images at their full size only, and `image.max_pixels` is lower."
        if asked == "server":
            raise TonError(f"{message} Raise it, or set the stage's `engine: transformers`.")
        self.job.warn(f"{message} This stage falls back to the transformers engine.")
        return "transformers"

    def identity(self, checkpoint: str = "base") -> str:
        """A hash of the weights and of how they see images."""
        base = [self.job.params.get(key) for key in ("commit", "model_files", "precision", "image")]
        return digest(base, None if checkpoint == "base" else self._manifest(checkpoint)["content"])

    def saved(self, checkpoint: str) -> Path:
        """`own` is what this job has just trained."""
        return self.folder if checkpoint == "base" else {"own": self.job.out, **self.job.inputs}[checkpoint] / "model"

    def load(self, checkpoint: str = "base", *, dtype: torch.dtype | None = None, trainable: bool = False) -> Any:
        """An adapter comes merged, unless it is to be trained further."""
        saved = self.saved(checkpoint)
        weights = self.folder if is_adapter(saved) else saved
        model: Any = AutoModelForImageTextToText.from_pretrained(
            weights, dtype=dtype or self.dtype, trust_remote_code=self.remote_code
        )
        if is_adapter(saved):
            from peft import PeftModel

            model = PeftModel.from_pretrained(model, saved, is_trainable=trainable)
            model = model if trainable else model.merge_and_unload()
        return model.to(device())

    def packed(self, model: Any, checkpoint: str = "base", *, train_vision: bool = False) -> PackedModel:
        plain = model.get_base_model() if hasattr(model, "peft_config") else model
        if train_vision or (checkpoint == "own" and self.job.section(Tuning).vision):
            return self.prompter.packed(plain)
        own_tower = checkpoint in self.job.inputs and self._manifest(checkpoint)["parameters"]["tuning"]["vision"]
        tower = digest(self.identity(checkpoint if own_tower else "base"), str(plain.dtype))
        return self.prompter.packed(plain, FeatureCache(self.job.project.cache / "features", tower))

    def _manifest(self, checkpoint: str) -> dict[str, Any]:
        manifest: dict[str, Any] = read_json(self.job.inputs[checkpoint] / "manifest.json")
        return manifest
