"""Whether a model already thinks. It is looked up once and pinned, so that planning needs no network and no torch."""

import os
import re
from pathlib import Path

from ton_pipeline import machine
from ton_pipeline.errors import TonError
from ton_pipeline.project import Project
from ton_pipeline.runtime.experiment.settings import Image
from ton_pipeline.runtime.store.fingerprints import fingerprint
from ton_pipeline.runtime.store.pins import add_pins, pin, pinned, read_pins

PROCESSOR_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
TEMPLATE_FILES = ["**/*.jinja", "chat_template.json", "*_config.json"]
TAG_WORDS = re.compile(rb"think|thought")
"""The opening tag of every known think block has one of these."""


def pinned_thinking(project: Project, model: str, revision: str | None) -> bool | None:
    """None until `pin_thinking` has looked at this version of the model."""
    answer = read_pins(project).get(_entry(project, model, revision))
    return None if answer is None else answer == "yes"


def pin_thinking(project: Project, model: str, revision: str | None, *, remote_code: bool) -> None:
    """Reads the model's chat template, unless the answer is pinned already. No weights are downloaded."""
    if pinned_thinking(project, model, revision) is not None:
        return
    folder = project.path(model)
    if not folder.is_dir():
        folder = _download(model, pin(project, "model", model, revision), remote_code=remote_code)
    answer = "yes" if _thinks(folder, remote_code=remote_code) else "no"
    add_pins(project, {_entry(project, model, revision): answer})


def _entry(project: Project, model: str, revision: str | None) -> str:
    folder = project.path(model)
    version = fingerprint(project, [folder]) if folder.is_dir() else pinned(project, "model", model, revision)
    return f"thinks:{version}"


def _download(model: str, commit: str, *, remote_code: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    patterns = [*PROCESSOR_FILES, "*.py"] if remote_code else PROCESSOR_FILES
    try:
        return Path(snapshot_download(model, revision=commit, allow_patterns=patterns))
    except Exception as error:  # the client raises its own, its HTTP library's and built-in errors
        cause = str(error).strip().partition("\n")[0]
        raise TonError(
            f"The Hugging Face Hub did not give the chat template of `{model}`, which decides the baseline: {cause}\n"
            "Check the connection. A private or gated model needs `hf auth login`."
        ) from error


def _thinks(folder: Path, *, remote_code: bool) -> bool:
    templates = (file for pattern in TEMPLATE_FILES for file in folder.glob(pattern))
    if not any(TAG_WORDS.search(file.read_bytes()) for file in templates):
        return False
    os.environ.update(machine.QUIET)
    from ton_pipeline.models.prompter import Prompter  # it takes seconds to load torch and transformers

    return Prompter(folder, Image(), remote_code=remote_code).native
