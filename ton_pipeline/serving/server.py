"""The HTTP routes of `ton serve`, in OpenAI's format."""

import asyncio
import json

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ton_pipeline.errors import TonError
from ton_pipeline.serving.chat import BadRequestError, Chat, Json
from ton_pipeline.serving.request_images import MAX_BYTES

AT_ONCE = 40
"""The requests whose bodies are in memory, each with a thread of Starlette's pool. Others wait unread."""
UPLOAD_SECONDS = 60


def application(chat: Chat) -> Starlette:
    places = asyncio.Semaphore(AT_ONCE)

    async def complete(request: Request) -> Response:
        try:
            async with places:
                body = await asyncio.wait_for(request.body(), UPLOAD_SECONDS)
                asked, completion = await run_in_threadpool(chat.complete, body)
        except (TimeoutError, ClientDisconnect):
            return _error(408, f"The request did not arrive whole within {UPLOAD_SECONDS} seconds.")
        except TonError as error:
            return _error(400 if isinstance(error, BadRequestError) else 500, str(error))
        if asked.stream:
            events = _events(completion, usage=asked.stream_options.include_usage)
            return Response(events, media_type="text/event-stream")
        return JSONResponse(completion)

    async def models(_: Request) -> Response:
        model = {"id": chat.name, "object": "model", "created": 0, "owned_by": "ton-pipeline"}
        return JSONResponse({"object": "list", "data": [model]})

    async def health(_: Request) -> Response:
        return JSONResponse({"status": "ok"})

    routes = [
        Route("/v1/chat/completions", complete, methods=["POST"]),
        Route("/v1/models", models),
        Route("/health", health),
    ]
    return Starlette(routes=routes, max_body_size=MAX_BYTES)


def _error(status: int, message: str) -> Response:
    kind = "server_error" if status == 500 else "invalid_request_error"
    return JSONResponse({"error": {"message": message, "type": kind}}, status)


def _events(completion: Json, *, usage: bool) -> str:
    """The completion as a stream. It comes in one chunk, since only a whole reply shows what its answer is."""
    (choice,), chunk = completion["choices"], completion | {"object": "chat.completion.chunk"}
    delta = {"index": 0, "delta": choice["message"], "finish_reason": choice["finish_reason"]}
    chunks = [chunk | {"choices": [delta], "usage": None}]
    if usage:
        chunks.append(chunk | {"choices": []})
    return "".join(f"data: {each}\n\n" for each in [*map(json.dumps, chunks), "[DONE]"])
