"""vLLM's offline engine, in a process of its own, which may belong to another Python environment."""

import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ton_pipeline.engines.interface import Generation, Request
from ton_pipeline.errors import TonError
from ton_pipeline.models.prompter import Prompter


class VllmEngine:
    def __init__(
        self, python: str, folder: Path, prompter: Prompter, precision: str, context: int, images: int
    ) -> None:
        """`context` and `images` are the most tokens and images that a request will have."""
        self.prompter = prompter
        replies, write_end = os.pipe()  # vLLM logs to standard output
        self._replies = os.fdopen(replies, encoding="utf-8")
        self._process = subprocess.Popen(
            [python, "-P", str(Path(__file__).with_name("vllm_process.py")), str(write_end)],
            stdin=subprocess.PIPE,
            pass_fds=[write_end],
            text=True,
            env={"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", **os.environ},
        )
        os.close(write_end)
        self.version: str = self._ask(
            {
                "model": str(folder),
                "dtype": precision,
                "max_model_len": context,
                "limit_mm_per_prompt": {"image": images, "video": 0},
                "mm_processor_kwargs": prompter.image_options,
            }
        )

    def generate(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Generation]:
        assert not any(request.forced or request.banned for request in requests), "vLLM does not force modes"
        sampling = {
            "max_tokens": max_tokens,
            "temperature": temperature,
            "stop_token_ids": sorted(self.prompter.end_ids),
            "logit_bias": {self.prompter.image_id: -100},
        }
        prompts = [{"text": r.prompt.text, "images": list(map(str, r.prompt.images)), "seed": r.seed} for r in requests]
        replies = self._ask({"prompts": prompts, "sampling": sampling})
        for request, reply in zip(requests, replies, strict=True):
            if tuple(reply["prompt_ids"]) != request.prompt.ids:
                raise TonError(
                    f"vLLM {self.version} made {len(reply['prompt_ids'])} tokens of a prompt that training would see as "
                    f"{len(request.prompt.ids)}, or other tokens. Set `thoughts.engine: transformers` for this model."
                )
        return [Generation(tuple(reply["ids"]), reply["finish"] == "length") for reply in replies]

    def close(self) -> None:
        self._process.communicate()
        self._replies.close()

    def _ask(self, message: object) -> Any:
        print(json.dumps(message), file=self._process.stdin, flush=True)
        reply = json.loads(self._replies.readline() or '{"error": "its process ended"}')
        if "error" in reply:
            self.close()
            raise TonError(
                f"vLLM failed: {reply['error']}\nIts log is in .ton/logs. `thoughts.engine: transformers` avoids it."
            )
        return reply["result"]
