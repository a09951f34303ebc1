"""Opens an export: its settings, its prompter and its weights. An adapter is merged into its base model."""

import functools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ton_pipeline.engines.generate import GenerateEngine
from ton_pipeline.models.families import auto_class
from ton_pipeline.models.loading import check_weights, device
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.decoding import PackedDecoder
from ton_pipeline.packed.sequences import Engine
from ton_pipeline.serving.adapters import base_folder
from ton_pipeline.serving.settings import ExportSettings
from ton_pipeline.serving.writing import writing_to


class Export:
    """A folder that `ton export` wrote. `base` is the folder of the model that an adapter goes on."""

    def __init__(self, folder: Path, base: Path | None = None, *, trust: bool = False) -> None:
        self.folder, self.settings, self.trust = folder, ExportSettings.read(folder), trust
        self._weights = base_folder(folder, self.settings.base, base, trust=trust)
        check_weights(self._weights, f"The {'base model' if self.settings.base else 'export'} {self._weights}")

    @functools.cached_property
    def prompter(self) -> Prompter:
        settings = self.settings
        return Prompter(
            self._weights,
            settings.image,
            settings.coordinates,
            remote_code=self.trust,
            system=settings.system,
            thinks=settings.native,
        )

    @property
    def precision(self) -> str:
        """That of the evaluation."""
        if self.settings.base:
            return self.settings.base.precision
        return str(self.prompter.config.dtype or "auto").removeprefix("torch.")

    def local_engine(self) -> Engine:
        model = self._load().eval().requires_grad_(False)
        if self.prompter.family:
            return PackedDecoder(self.prompter.packed(model))
        return GenerateEngine(model, self.prompter)

    @contextmanager
    def whole_model(self) -> Iterator[Path]:
        """A folder with the weights that were evaluated. For an adapter it is a temporary one."""
        if not self.settings.base:
            yield self.folder
            return
        with tempfile.TemporaryDirectory(prefix="ton-merged-") as scratch:
            with writing_to(Path(scratch)):
                self._load(on_cpu=True).save_pretrained(scratch)
                self.prompter.processor.save_pretrained(scratch)
            yield Path(scratch)

    def _load(self, *, on_cpu: bool = False) -> Any:
        model = auto_class(self.prompter.config).from_pretrained(
            self._weights, dtype=self.precision, trust_remote_code=self.trust
        )
        model = model if on_cpu else model.to(device())
        if not self.settings.base:
            return model
        from peft import PeftModel

        return PeftModel.from_pretrained(model, self.folder, torch_device=str(model.device)).merge_and_unload()
