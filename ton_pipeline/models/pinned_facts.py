"""Facts about a model that planning needs. Each is looked up once and pinned, so a plan needs no network or torch."""

import os
from collections.abc import Callable
from pathlib import Path

from ton_pipeline import machine
from ton_pipeline.errors import TonError
from ton_pipeline.project import Project
from ton_pipeline.runtime.experiment.settings import Settings
from ton_pipeline.runtime.store.fingerprints import fingerprint
from ton_pipeline.runtime.store.pins import add_pins, pin, pinned, read_pins

PROCESSOR_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_TEMPLATE_FILES = ["**/*.jinja", "chat_template.json", "*_config.json"]


def pinned_fact(project: Project, name: str, model: str, revision: str | None) -> str | None:
    """None until `pin_fact` has looked at this version of the model."""
    return read_pins(project).get(_entry(project, name, model, revision))


def pin_fact(project: Project, name: str, arm: Settings, look: Callable[[Path], str]) -> None:
    """Calls `look` with the model's folder, unless the fact is pinned already. No weights are downloaded."""
    if pinned_fact(project, name, arm.model, arm.revision) is not None:
        return
    os.environ.update(machine.QUIET)
    folder = project.path(arm.model)
    fact = look(folder if folder.is_dir() else _download(project, arm))
    add_pins(project, {_entry(project, name, arm.model, arm.revision): fact})


def template_sources(folder: Path) -> bytes:
    """Every file that can hold the chat template, to search without loading transformers."""
    return b"".join(file.read_bytes() for pattern in _TEMPLATE_FILES for file in folder.glob(pattern))


def _entry(project: Project, name: str, model: str, revision: str | None) -> str:
    folder = project.path(model)
    version = fingerprint(project, [folder]) if folder.is_dir() else pinned(project, "model", model, revision)
    return f"{name}:{version}"


def _download(project: Project, arm: Settings) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    commit = pin(project, "model", arm.model, arm.revision)
    patterns = hub_files(weights=False, remote_code=arm.trust_remote_code)
    try:
        return Path(snapshot_download(arm.model, revision=commit, allow_patterns=patterns))
    except Exception as error:  # the client raises its own, its HTTP library's and built-in errors
        cause = str(error).strip().partition("\n")[0]
        raise TonError(
            f"The Hugging Face Hub did not give the chat template of `{arm.model}`: {cause}\n"
            "Check the connection. A private or gated model needs `hf auth login`."
        ) from error


def hub_files(*, weights: bool, remote_code: bool) -> list[str]:
    """The patterns of the files to download for a model."""
    return PROCESSOR_FILES + ["*.safetensors"] * weights + ["*.py"] * remote_code
