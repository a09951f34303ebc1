"""A teacher model that writes thoughts, on any OpenAI-compatible server. It gets only OpenAI's own fields."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ton_pipeline.engines.client import Client, NoReplyError, RefusedError, messages
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.sequences import Generation, Request
from ton_pipeline.runtime.experiment.placement import Server

REQUEST_REFUSED = (400, 413, 422)
"""Statuses that may be about one request alone, such as its image or its length."""


@dataclass(frozen=True)
class Failed(Generation):
    cause: str = ""
    passing: bool = False
    """Another try may well succeed."""


class TeacherEngine:
    def __init__(self, server: Server, model: str, prompter: Prompter) -> None:
        self.client, self.model, self.prompter = Client(server), model, prompter
        self._unsupported: set[str] = set()
        self._answered = False

    def generate(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Generation]:
        sampling = {"max_tokens": max_tokens, "temperature": temperature, "top_p": 1.0}
        replies = self.client.map(lambda request: self._ask(request, sampling | {"seed": request.seed}), requests)
        refusals = [reply for reply in replies if isinstance(reply, RefusedError)]
        self._answered |= len(refusals) < len(replies)
        if len(refusals) > 1 and not self._answered:  # then the fault is in the settings, and not in an example
            raise refusals[0]
        return [_failed(f"was refused with {r.status}") if isinstance(r, RefusedError) else r for r in replies]

    def _ask(self, request: Request, sampling: dict[str, Any]) -> Generation | RefusedError:
        sent = {name: value for name, value in sampling.items() if name not in self._unsupported}
        renamed = {} if "max_tokens" in sent else {"max_completion_tokens": sampling["max_tokens"]}
        try:
            reply = self.client.chat({"model": self.model, "messages": messages(request.prompt), **sent, **renamed})
        except NoReplyError:
            return _failed("got no reply", passing=True)
        except RefusedError as error:
            if error.status not in REQUEST_REFUSED:
                raise
            if (name := error.unsupported(sent)) is None:
                return error
            self._unsupported.add(name)
            return self._ask(request, sampling)
        return self._generation(reply["choices"][0])

    def _generation(self, choice: dict[str, Any]) -> Generation:
        message, reason = choice.get("message") or {}, choice.get("finish_reason")
        content = message.get("content") or ""
        text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        if reason == "content_filter" or message.get("refusal"):
            return _failed("was declined by the teacher")
        if reason in ("abort", "error") or (not text.strip() and reason != "length"):
            return _failed("got no reply", passing=True)
        return Generation(self.prompter.encode(text), reason == "length")


def _failed(cause: str, *, passing: bool = False) -> Failed:
    return Failed((), False, cause=cause, passing=passing)
