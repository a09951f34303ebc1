"""The engine on a `vllm serve` of the experiment's model."""

import contextlib
import uuid
from pathlib import Path
from typing import Any

from ton_pipeline.engines.client import Client, user_turn
from ton_pipeline.engines.remote import Call, RemoteEngine, Reply
from ton_pipeline.errors import TonError
from ton_pipeline.hashing import digest
from ton_pipeline.models.loading import ModelSource, is_adapter
from ton_pipeline.runtime.experiment.placement import Server

FOR_ADAPTERS = "Adapters need `VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve --enable-lora`, on the same file system."
FOR_WEIGHTS = "Full checkpoints need `VLLM_SERVER_DEV_MODE=1 vllm serve`, on the same file system."


class ServerEngine(RemoteEngine):
    def __init__(self, server: Server, source: ModelSource) -> None:
        super().__init__(source.prompter)
        self.client, self._source = Client(server), source
        self._adapter: str | None = None
        self._base = self._served_model()
        # It outlives a killed run, whose weights the server would otherwise go on serving as the base model's.
        self._changed = source.project.state / f"server-{digest(server.url)}.changed"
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
            served = {
                m["id"]: m.get("root") or m["id"]
                for m in self.client.send("models").json()["data"]
                if not m.get("parent")
            }
        except (ValueError, LookupError, TypeError):
            served = {}
        if not served:
            raise TonError(f"{self.client.url}/models lists no model. Check `server.url`.")
        for alias, root in served.items():
            if self._is_ours(alias) or self._is_ours(root):
                return str(alias)
        model = self._source.params.model
        raise TonError(
            f"{self.client.url} serves `{'`, `'.join(served.values())}`, and the experiment's model is `{model}`. "
            f"Serve that one. If these are its weights in another place, add `--served-model-name {model}`."
        )

    def _is_ours(self, name: str) -> bool:
        """A server names a model as the Hub does, or by its folder, which may be in the Hub client's cache."""
        model = self._source.params.model
        cached = f"/models--{model.replace('/', '--')}/"
        same_name = name.casefold() == model.casefold() or cached.casefold() in name.casefold()
        return same_name or Path(name).resolve() == self._source.folder.resolve()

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
        return self.client.map(lambda call: _reply(call, self.client.chat(self._body(call))), calls)

    def _body(self, call: Call) -> dict[str, Any]:
        begun = [{"role": "assistant", "content": self.prompter.decode(call.forced).lstrip()}] if call.forced else []
        return call.sampling | {
            "model": self._adapter or self._base,
            "messages": [*self.prompter.system_turns, user_turn(call.prompt), *begun],
            "continue_final_message": bool(begun),
            "add_generation_prompt": not begun,
            "chat_template_kwargs": {"add_instruction": False},  # for a base model that is an export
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
