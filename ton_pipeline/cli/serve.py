"""`ton serve`: an OpenAI-compatible server for an export."""

import os
import socket
import threading
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

import uvicorn

from ton_pipeline import machine
from ton_pipeline.errors import TonError
from ton_pipeline.models.vllm_support import vllm_obstacle
from ton_pipeline.serving.chat import Chat
from ton_pipeline.serving.loading import Export
from ton_pipeline.serving.request_images import checked_hosts
from ton_pipeline.serving.server import application
from ton_pipeline.serving.vllm_engine import ENDED, AsyncVllmEngine

HOST = "127.0.0.1"


@dataclass(frozen=True)
class Serving:
    port: int = 8000
    engine: str = "auto"
    vllm_python: Path | None = None
    vllm_flags: list[str] = field(default_factory=list)
    image_hosts: list[str] = field(default_factory=list)


def serve(export: Export, serving: Serving) -> None:
    """The port is taken before the weights load, so an early request waits and is not refused."""
    image_hosts, name = checked_hosts(serving.image_hosts), _engine_name(export, serving)
    with ExitStack() as stack:
        listener, vllm = stack.enter_context(_listen(serving.port)), None
        if name == "vllm":
            weights = stack.enter_context(export.whole_model())
            vllm = AsyncVllmEngine(export, weights, serving.vllm_python, serving.vllm_flags)
            stack.enter_context(closing(vllm)).wait_until_ready()
        chat = Chat(export, vllm or export.local_engine(), image_hosts)
        server = uvicorn.Server(uvicorn.Config(application(chat)))
        if vllm:
            threading.Thread(target=_stop_when, args=(vllm.ended, server), daemon=True).start()
        url = f"http://{HOST}:{serving.port}/v1"
        print(f"Serving on {name}. Give a client the URL {url} and the model `{chat.name}`.", flush=True)
        server.run([listener])
        if vllm and vllm.ended.is_set():  # nothing can be answered any more, and a supervisor should see that
            raise TonError(ENDED)


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        raise TonError(f"The port {port} cannot be used: {os.strerror(error.errno or 0)}. Set `--port`.") from error


def _stop_when(event: threading.Event, server: uvicorn.Server) -> None:
    event.wait()
    server.should_exit = True


def _engine_name(export: Export, serving: Serving) -> str:
    name, obstacle = serving.engine, vllm_obstacle(export.prompter, export.precision, export.settings.image.max_pixels)
    if name == "vllm" and not (serving.vllm_python or machine.has("vllm")):
        raise TonError("vLLM is not installed. Install the extra `vllm`, or name its interpreter in `--vllm-python`.")
    if name == "vllm" and obstacle:
        raise TonError(f"{obstacle} Use `--engine transformers`.")
    if name == "auto":
        name = "vllm" if (serving.vllm_python or machine.best_engine() == "vllm") and not obstacle else "transformers"
    if name != "vllm" and serving.vllm_flags:
        raise TonError("The flags after `--` are for vLLM, and the engine here is transformers. Leave them out.")
    return name
