"""Engines on a server: `vllm serve` with the experiment's model, or any model that writes thoughts."""

import contextlib
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ton_pipeline.engines.client import Client, user_turn
from ton_pipeline.engines.remote import Call, RemoteEngine, Reply
from ton_pipeline.errors import TonError
from ton_pipeline.experiment.placement import Server
from ton_pipeline.hashing import digest
from ton_pipeline.modeling.sequences import Generation, Request
from ton_pipeline.models.loading import ModelSource, is_adapter
from ton_pipeline.models.prompter import Prompter

FOR_ADAPTERS = "Adapters need `VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve --enable-lora`, on the same file system."
FOR_WEIGHTS = "Full checkpoints need `VLLM_SERVER_DEV_MODE=1 vllm serve`, on the same file system."


class TeacherEngine:
    """Another model than the experiment's. It gets only the fields of OpenAI's own API."""

    def __init__(self, server: Server, model: str, prompter: Prompter) -> None:
        self.client, self.model, self.prompter = Client(server), model, prompter

    def generate(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Generation]:
        sampling = {"model": self.model, "max_tokens": max_tokens, "temperature": temperature, "top_p": 1.0}
        replies = self.client.chat(requests, lambda r: sampling | {"seed": r.seed, "messages": [user_turn(r.prompt)]})
        return [
            Generation(self.prompter.encode(choice["message"].get("content") or ""), choice["finish_reason"] != "stop")
            for choice in (reply["choices"][0] for reply in replies)
        ]


class ServerEngine(RemoteEngine):
    def __init__(self, server: Server, source: ModelSource) -> None:
        super().__init__(source.prompter)
        self.client, self._source = Client(server), source
        self._adapter: str | None = None
        self._base = self._served_model()
        # It outlives a killed run, whose weights the server would otherwise go on serving as the base model's.
        self._changed = source.job.project.state / f"server-{digest(server.url)}.changed"
        self._restore()

    def use(self, checkpoint: Path) -> None:
        self._drop_adapter()
        if is_adapter(checkpoint):
            name = f"ton-{uuid.uuid4().hex}"  # the server's prefix cache goes by this name
            self.client.send("load_lora_adapter", {"lora_name": name, "lora_path": str(checkpoint)}, FOR_ADAPTERS)
            self._adapter = name
        else:
            self.client.send("/server_info", remedy=FOR_WEIGHTS)
            self._changed.touch()
            self._reload(checkpoint)

    def close(self) -> None:
        with contextlib.suppress(TonError):
            self._drop_adapter()
            self._restore()

    def _served_model(self) -> str:
        try:
            return str(next(m["id"] for m in self.client.send("models").json()["data"] if not m.get("parent")))
        except (ValueError, LookupError, TypeError, StopIteration):
            raise TonError(f"{self.client.url}/models lists no model. Check `server.url`.") from None

    def _drop_adapter(self) -> None:
        if self._adapter:
            self.client.send("unload_lora_adapter", {"lora_name": self._adapter})
            self._adapter = None

    def _restore(self) -> None:
        if self._changed.exists():
            self._reload(self._source.folder)
            self._changed.unlink()

    def _reload(self, folder: Path) -> None:
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        self.client.send("/collective_rpc", call, FOR_WEIGHTS)
        for cache in ("prefix", "encoder", "mm"):
            self.client.send(f"/reset_{cache}_cache", {})

    def _call(self, calls: list[Call]) -> list[Reply]:
        return [_reply(call, reply) for call, reply in zip(calls, self.client.chat(calls, self._body), strict=True)]

    def _body(self, call: Call) -> dict[str, Any]:
        begun = [{"role": "assistant", "content": self.prompter.decode(call.forced).lstrip()}] if call.forced else []
        return call.sampling | {
            "model": self._adapter or self._base,
            "messages": [user_turn(call.prompt), *begun],
            "continue_final_message": bool(begun),
            "add_generation_prompt": not begun,
            "logprobs": True,
            "return_token_ids": True,
        }


def _reply(call: Call, reply: dict[str, Any]) -> Reply:
    if not (ids := reply.get("prompt_token_ids")):
        raise TonError(
            "The server returned no token ids, as vLLM would. Others can write thoughts: set `thoughts.teacher`."
        )
    scored = list(zip(ids, reply.get("prompt_logprobs") or [], strict=False))[len(call.prompt.ids) :]
    choices = [(c["token_ids"], [token["logprob"] for token in c["logprobs"]["content"]]) for c in reply["choices"]]
    return Reply(ids, [candidates[str(token)]["logprob"] for token, candidates in scored], choices)
