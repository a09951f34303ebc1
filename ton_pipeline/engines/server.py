"""The engine on a `vllm serve` of the experiment's model."""

import contextlib
import time
import uuid
from pathlib import Path
from typing import Any

from ton_pipeline.engines.client import Client, image_urls, messages
from ton_pipeline.engines.remote import Call, RemoteEngine, Reply
from ton_pipeline.errors import TonError
from ton_pipeline.hashing import digest
from ton_pipeline.models.loading import ModelSource, is_adapter
from ton_pipeline.packed.sequences import Prompt, Request
from ton_pipeline.runtime.experiment.placement import Server

FOR_ADAPTERS = "Adapters need `VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve --enable-lora`, on the same file system."
FOR_WEIGHTS = "Full checkpoints need `VLLM_SERVER_DEV_MODE=1 vllm serve`, on the same file system."
FOR_RELOADING = "The server needs free memory to load weights: give it `--gpu-memory-utilization 0.8`."
FOR_IMAGES = "With images, this model needs `vllm serve --enable-scale-out`."
RESET_WAIT = 1.0
"""Seconds between two tries to empty the server's prefix cache."""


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

    def refuse_raw_log_probs(self, prompt: Prompt) -> None:
        """By default a server reports log-probabilities from before the temperature, and so from before a bias."""
        unlikely = self.prompter.encode("~")[0]
        sampling = self._sampling(Request(prompt), 1, 1, ()) | {"logit_bias": {unlikely: 100}}
        if self._ask(Call(prompt, (), sampling)).log_probs[0] < -1e-3:
            raise TonError(
                "This server reports log-probabilities from before the temperature, which would weigh GRPO's tokens "
                "wrongly. Start it with `--logprobs-mode processed_logprobs`, or set `grpo.temperature: 1`."
            )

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
        self.client.send("/collective_rpc", call, f"{FOR_WEIGHTS} {FOR_RELOADING}")
        self.client.send("/reset_encoder_cache", {})
        self.client.send("/reset_mm_cache", {})
        for _ in range(1 + self.client.server.retries):
            if self.client.send("/reset_prefix_cache", {}).json()["success"]:
                return
            time.sleep(RESET_WAIT)
        raise TonError(
            f"{self.client.url} cannot empty its prefix cache while it answers other requests, and would reuse the "
            "results of earlier weights. Give the run a server of its own, or set the stage's `engine: vllm`."
        )

    def _call(self, calls: list[Call]) -> list[Reply]:
        return self.client.map(self._ask, calls)

    def _ask(self, call: Call) -> Reply:
        """Token ids say exactly what the model sees. With images, a server takes them only under a flag."""
        if not call.prompt.images:
            return self._ask_with_text_ids(call)
        if self.prompter.native or self.prompter.chat.writes_date:  # the server would write its own block or date
            return self._ask_with_ids_and_images(call)
        return self._ask_as_a_chat(call)

    def _ask_with_text_ids(self, call: Call) -> Reply:
        body = call.sampling | self._shared_fields() | {"prompt": self._unexpanded(call), "logprobs": 0}
        choice = self.client.complete("completions", body)["choices"][0]
        return Reply(*_prompt(call, choice), choice["token_ids"], choice["logprobs"]["token_logprobs"])

    def _ask_with_ids_and_images(self, call: Call) -> Reply:
        body = self._shared_fields() | {
            "token_ids": self._unexpanded(call),
            "content_parts": [{"type": "image_url", "url": url} for url in image_urls(call.prompt)],
            "sampling_params": call.sampling | {"logprobs": 0},
        }
        return _reply(call, self.client.complete("/inference/v1/generate", body, FOR_IMAGES))

    def _ask_as_a_chat(self, call: Call) -> Reply:
        begun = [{"role": "assistant", "content": self.prompter.decode(call.forced).lstrip()}] if call.forced else []
        chat = {
            "messages": [*messages(call.prompt), *begun],
            "continue_final_message": bool(begun),
            "add_generation_prompt": not begun,
            "chat_template_kwargs": {"add_instruction": False},  # for a base model that is an export
            "logprobs": True,
        }
        return _reply(call, self.client.chat(call.sampling | self._shared_fields() | chat))

    def _shared_fields(self) -> dict[str, Any]:
        return {"model": self._adapter or self._base, "return_token_ids": True}


def _reply(call: Call, reply: dict[str, Any]) -> Reply:
    prompt, choice = _prompt(call, reply), reply["choices"][0]
    return Reply(*prompt, choice["token_ids"], [token["logprob"] for token in choice["logprobs"]["content"]])


def _prompt(call: Call, fields: dict[str, Any]) -> tuple[list[int], list[float]]:
    """The prompt's ids as the server made them, and the log-probabilities of the forced ones, if it was asked."""
    if not (ids := fields.get("prompt_token_ids")):
        raise TonError(
            "The server returned no token ids, as vLLM would. Others can write thoughts: set `thoughts.teacher`."
        )
    scored = list(zip(ids, fields.get("prompt_logprobs") or [], strict=False))[len(call.prompt.ids) :]
    return ids, [candidates[str(token)]["logprob"] for token, candidates in scored]
