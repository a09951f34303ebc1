"""Serves `reports/` beside the UI, because a browser follows no link from a web page to a file."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from ton_pipeline.project import Project


class _Handler(SimpleHTTPRequestHandler):
    error_message_format = "<!doctype html><title>No report</title><p>This report has not been materialized yet."

    def end_headers(self) -> None:
        self.send_header("Cache-Control", "no-store")
        super().end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextmanager
def serving_reports(project: Project, host: str, port: int) -> Iterator[str]:
    """Yields the address. If the port is taken, any free one serves."""
    handler = functools.partial(_Handler, directory=str(project.report("").parent))
    try:
        server = ThreadingHTTPServer((host, port), handler)
    except (OSError, OverflowError):
        server = ThreadingHTTPServer((host, 0), handler)
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{host}:{server.server_port}"
        finally:
            server.shutdown()
