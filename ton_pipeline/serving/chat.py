"""Answers a chat request as `Model.ask` would, under the request's own settings and on either engine."""

import contextlib
import tempfile
import threading
import time
import uuid
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ton_pipeline.answers.completion import thought_so_far
from ton_pipeline.engines.remote import RemoteEngine
from ton_pipeline.errors import TonError
from ton_pipeline.packed.sequences import Engine
from ton_pipeline.serving.answering import Answerer
from ton_pipeline.serving.chat_requests import ChatRequest
from ton_pipeline.serving.loading import Export
from ton_pipeline.serving.options import Options
from ton_pipeline.serving.predicting import Reply
from ton_pipeline.serving.prompting import Asked, PromptMaker

Json = dict[str, Any]


class BadRequestError(TonError):
    pass


class Chat:
    """Any number of threads may call it."""

    def __init__(self, export: Export, engine: Engine, image_hosts: Collection[str]) -> None:
        self.name, self._export, self._image_hosts = export.folder.name, export, image_hosts
        self._answerer = Answerer(export.settings, export.prompter, engine)
        # One request at a time has its images decoded, which bounds the memory. Only vLLM generates for several.
        self._preparing = threading.Lock()
        self._generating = contextlib.nullcontext() if isinstance(engine, RemoteEngine) else self._preparing

    def complete(self, body: bytes) -> tuple[ChatRequest, Json]:
        """The request in that body, and its `chat.completion` object."""
        with tempfile.TemporaryDirectory() as scratch:
            try:
                request = ChatRequest.read(body)
                asked, options = self._prepare(request, Path(scratch))
            except TonError as error:
                raise BadRequestError(f"The question cannot be asked: {str(error).removesuffix('.')}.") from error
            with self._generating:
                (reply,) = self._answerer.replies([asked], options, score_skips=False)
        read = len(asked.prompt.ids)
        return request, {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self.name,
            "choices": [
                {"index": 0, "message": _message(reply), "finish_reason": "length" if reply.truncated else "stop"}
            ],
            "usage": {"prompt_tokens": read, "completion_tokens": reply.tokens, "total_tokens": read + reply.tokens},
        }

    def _prepare(self, request: ChatRequest, scratch: Path) -> tuple[Asked, Options]:
        settings, prompter, arguments = self._export.settings, self._export.prompter, request.chat_template_kwargs
        if request.model not in (None, self.name):
            raise TonError(f"this server's model is `{self.name}`")
        # In a model's own template the switch keeps its own meaning: on allows a thought, and off changes the prompt.
        thinking = arguments.thinking(prompter.chat.switch)
        options = request.options(None if settings.own_template and thinking else thinking).for_export(settings)
        switched_off = settings.own_template and thinking is False
        question = request.question(self._image_hosts)
        with self._preparing:
            asked = PromptMaker(settings, prompter, scratch).prompt(
                question, options, add_instruction=arguments.add_instruction, thinking=not switched_off
            )
        return asked, options


def _message(reply: Reply) -> Json:
    thought = thought_so_far(reply.completion) if reply.thought is None else reply.thought
    return {
        "role": "assistant",
        "content": reply.content,
        "reasoning": thought or None,
        "reasoning_content": thought or None,
        **{name: getattr(reply, name) for name in ("answer", "skipped", "p_skip", "completion", "frame", "kind")},
    }
