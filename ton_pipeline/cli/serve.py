"""`ton serve`: starts an OpenAI-compatible server for an export."""

import os
import socket
from pathlib import Path

from ton_pipeline.errors import TonError
from ton_pipeline.serving.servers import HOST, server_for


def serve(folder: Path, engine: str, port: int, vllm_python: Path | None, flags: list[str], *, trust: bool) -> None:
    """This process becomes the server, so that a signal or a supervisor reaches it directly."""
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise TonError(f"The port {port} cannot be used: {os.strerror(error.errno or 0)}. Set `--port`.") from error
    server = server_for(folder, engine, port, vllm_python, trust=trust)
    print(
        f"Starting {server.engine}. Give a client the URL http://{HOST}:{port}/v1 and the model `{server.name}`.",
        flush=True,
    )
    os.chdir(server.working_folder)
    os.execve(server.command[0], [*server.command, *flags], server.environment | dict(os.environ))
