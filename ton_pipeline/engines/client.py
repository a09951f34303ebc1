"""Requests to an OpenAI-compatible server, with bounded concurrency, time-outs and retries."""

import base64
import os
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, TypeVar

import requests
from requests.adapters import HTTPAdapter, Retry

from ton_pipeline.errors import TonError
from ton_pipeline.models.prompter import ChatPrompt
from ton_pipeline.packed.sequences import Prompt
from ton_pipeline.runtime.experiment.placement import Server

PASSING = (408, 429, 500, 502, 503, 504)
"""Statuses worth another try. Any other 4xx means that the request itself is wrong."""
FIRST_WAIT = 1.0


T = TypeVar("T")
R = TypeVar("R")


class RefusedError(TonError):
    def __init__(self, message: str, status: int = 400, body: str = "") -> None:
        super().__init__(message)
        self.status, self.body = status, body

    def unsupported(self, fields: Iterable[str]) -> str | None:
        """The field that the model does not take, as OpenAI's reasoning models say it."""
        says_so = re.search("unsupported|not support|max_completion_tokens' instead", self.body, re.IGNORECASE)
        return next((name for name in fields if says_so and re.search(rf"\b{name}\b", self.body)), None)


class NoReplyError(TonError):
    """The status is 200, and the body has an error or no choices."""


class _Retry(Retry):
    def parse_retry_after(self, retry_after: str) -> float:
        """Servers also send fractions of a second, which urllib3 refuses."""
        return float(retry_after) if re.fullmatch(r"\d*\.\d+", retry_after) else super().parse_retry_after(retry_after)


def image_urls(prompt: Prompt) -> list[str]:
    return [f"data:image/png;base64,{base64.b64encode(image.read_bytes()).decode()}" for image in prompt.images]


def messages(prompt: Prompt) -> list[dict[str, Any]]:
    """The prompt's whole conversation, with each image in its turn."""
    assert isinstance(prompt, ChatPrompt)
    urls, written = iter(image_urls(prompt)), []
    for turn in prompt.turns:
        images = [{"type": "image_url", "image_url": {"url": url}} for url in islice(urls, turn.images)]
        written.append({"role": turn.role, "content": [*images, {"type": "text", "text": turn.text}]})
    return written


class Client:
    def __init__(self, server: Server) -> None:
        assert server.url
        self.server, self.url, self._session = server, server.url, requests.Session()
        self._key = os.environ.get(server.api_key_env or "", "").strip()
        if self._key:
            self._session.headers["Authorization"] = f"Bearer {self._key}"
        retry = _Retry(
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
            if response.status_code == 401 or (response.status_code == 403 and not remedy):
                remedy = "Check the key that `server.api_key_env` names."
            text = self._redacted(response.text)
            message = f"{url} answered {response.status_code}: {text[:400]}\n{remedy}".strip()
            raise RefusedError(message, response.status_code, text)
        return response

    def chat(self, body: dict[str, Any]) -> dict[str, Any]:
        return self.complete("chat/completions", body)

    def complete(self, path: str, body: dict[str, Any], remedy: str = "") -> dict[str, Any]:
        """The reply of an endpoint that generates. It has at least one choice."""
        response = self.send(path, body, remedy)
        try:
            reply: dict[str, Any] = response.json()
            choices = sorted(reply.get("choices") or [], key=lambda choice: choice.get("index", 0))
        except (ValueError, AttributeError, TypeError):
            raise TonError(f"{self.url} did not reply as an OpenAI-compatible server. Check `server.url`.") from None
        if not choices:
            raise NoReplyError(f"{self.url} replied with no completion: {self._redacted(response.text)[:400]}")
        return reply | {"choices": choices}

    def map(self, ask: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """With `server.concurrency` requests in flight. After a failure, no further request starts."""
        with ThreadPoolExecutor(self.server.concurrency) as pool:
            return list(pool.map(ask, items))

    def _redacted(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text
