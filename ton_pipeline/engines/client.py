"""Requests to an OpenAI-compatible server, with bounded concurrency, time-outs and retries."""

import base64
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import requests
from requests.adapters import HTTPAdapter, Retry

from ton_pipeline.errors import TonError
from ton_pipeline.experiment.placement import Server
from ton_pipeline.modeling.sequences import Prompt

PASSING = (408, 429, 500, 502, 503, 504)
"""Statuses worth another try. Any other 4xx means that the request itself is wrong."""
FIRST_WAIT = 1.0


def user_turn(prompt: Prompt) -> dict[str, Any]:
    urls = [f"data:image/png;base64,{base64.b64encode(image.read_bytes()).decode()}" for image in prompt.images]
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"role": "user", "content": [*images, {"type": "text", "text": prompt.message}]}


class Client:
    def __init__(self, server: Server) -> None:
        assert server.url
        self.server, self.url, self._session = server, server.url, requests.Session()
        self._key = os.environ.get(server.api_key_env or "", "").strip()
        if self._key:
            self._session.headers["Authorization"] = f"Bearer {self._key}"
        retry = Retry(
            server.retries,
            allowed_methods=None,
            status_forcelist=PASSING,
            backoff_factor=FIRST_WAIT,
            backoff_jitter=FIRST_WAIT,
            raise_on_status=False,
        )
        self._session.mount(
            self.url.split("/")[0] + "//", HTTPAdapter(pool_maxsize=server.concurrency, max_retries=retry)
        )

    def send(self, path: str, body: object = None, remedy: str = "") -> requests.Response:
        """A path that starts with `/` stands beside `/v1`, and any other below it. Without a body, it is a GET."""
        url = self.url.removesuffix("/v1") + path if path[0] == "/" else f"{self.url}/{path}"
        try:
            response = self._session.request(
                "GET" if body is None else "POST", url, json=body, timeout=self.server.timeout, allow_redirects=False
            )
        except requests.RequestException as error:
            message = (
                f"{url} gave no answer ({error}). Check `server.url`, or raise `server.timeout` or `server.retries`."
            )
            raise TonError(self._redacted(message)) from None
        if response.status_code != 200:
            remedy = "Check the key that `server.api_key_env` names." if response.status_code in (401, 403) else remedy
            raise TonError(
                f"{url} answered {response.status_code}: {self._redacted(response.text)[:400]}\n{remedy}".strip()
            )
        return response

    def chat(self, items: Sequence[Any], body: Any) -> list[dict[str, Any]]:
        """The reply to `body(item)` for each item. After a failure, no further request starts."""

        def ask(item: Any) -> dict[str, Any]:
            response = self.send("chat/completions", body(item))
            try:
                reply: dict[str, Any] = response.json()
                reply["choices"].sort(key=lambda choice: choice["index"])
            except (ValueError, LookupError, TypeError):
                raise TonError(
                    f"{self.url} did not reply as an OpenAI-compatible server. Check `server.url`."
                ) from None
            return reply

        with ThreadPoolExecutor(self.server.concurrency) as pool:
            return list(pool.map(ask, items))

    def _redacted(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text
