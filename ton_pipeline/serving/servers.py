"""The command line that serves an export, on vLLM's server or on transformers'."""

import json
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ton_pipeline import machine
from ton_pipeline.data.limits import MAX_IMAGES
from ton_pipeline.errors import TonError
from ton_pipeline.serving.settings import ExportSettings

if TYPE_CHECKING:
    from ton_pipeline.models.prompter import Prompter

HOST = "127.0.0.1"


@dataclass(frozen=True)
class Server:
    engine: str
    name: str
    """What a client gives as `model`. transformers takes the model's path for it, so the server starts beside that."""
    working_folder: Path
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)


def server_for(folder: Path, engine: str, port: int, vllm_python: Path | None, *, trust: bool = False) -> Server:
    folder, settings = folder.resolve(), ExportSettings.read(folder)
    if engine == "vllm" and not (vllm_python or machine.has("vllm")):
        raise TonError("vLLM is not installed. Install the extra `vllm`, or name its interpreter in `--vllm-python`.")
    if settings.format == 1:
        folder = _with_templates(folder, settings, trust)
    flags = [f"--host={HOST}", f"--port={port}", *["--trust-remote-code"] * trust]
    if engine == "vllm" or (engine == "auto" and (vllm_python or machine.best_engine() == "vllm")):
        prompter = settings.prompter(folder, remote_code=trust)
        if not prompter.family or prompter.family.suits_vllm(prompter.config, settings.image.max_pixels):
            return _vllm(folder, prompter, vllm_python, flags)
        if engine == "vllm":
            raise TonError(
                "vLLM takes this model's images at their full size only, and it was trained on smaller ones. "
                "Use `--engine transformers`."
            )
    command = [sys.executable, "-P", "-m", "transformers.cli.transformers", "serve", folder.name, *flags]
    return Server("transformers", folder.name, folder.parent, command)


def _vllm(folder: Path, prompter: "Prompter", vllm_python: Path | None, flags: list[str]) -> Server:
    flags += [
        f"--served-model-name={folder.name}",
        f"--dtype={str(prompter.config.dtype or 'auto').removeprefix('torch.')}",  # vLLM would halve float32
        "--max-model-len=auto",
        "--reasoning-parser=hf",
        "--chat-template-content-format=openai",
        '--override-generation-config={"temperature": 0}',  # vLLM does not read `do_sample`
    ]
    if prompter.sees:
        flags.append(f"--mm-processor-kwargs={json.dumps(prompter.image_options)}")
        flags.append(f"--limit-mm-per-prompt={json.dumps({'image': MAX_IMAGES, 'video': 0})}")
    python = str(vllm_python.absolute()) if vllm_python else sys.executable
    command = [python, "-P", "-m", "vllm.entrypoints.cli.main", "serve", str(folder), *flags]
    return Server("vllm", folder.name, Path.cwd(), command, {"VLLM_HOST_IP": HOST, "GLOO_SOCKET_IFNAME": "lo"})


def _with_templates(folder: Path, settings: ExportSettings, trust: bool) -> Path:
    """A temporary copy of a format 1 export, with links to its weights and with templates that add the instruction."""
    from ton_pipeline.serving.templates import save_processor

    view = Path(tempfile.mkdtemp(prefix="ton-serve-"), folder.name)
    frame = {"unit": (1.0, 1.0), "thousandths": (1000.0, 1000.0)}.get(settings.coordinates)
    save_processor(settings.prompter(folder, remote_code=trust), settings.model_copy(update={"frame": frame}), view)
    for file in folder.iterdir():
        if not (view / file.name).exists():
            (view / file.name).symlink_to(file)
    return view
