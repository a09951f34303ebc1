"""Serves vLLM's offline engine over pipes. It runs as a script and imports nothing of this package."""

import functools
import itertools
import json
import os
import sys
from typing import Any


class CpuWorker:
    """What we add to the worker of a CPU build."""

    get_model: Any

    def forget_expert_kernels(self) -> None:
        """vLLM packs the experts' weights only when it makes their kernel, and would misread reloaded ones."""
        for layer in self.get_model().modules():
            if getattr(getattr(layer, "quant_method", None), "moe_kernel", None):
                layer.quant_method.moe_kernel = None


class _Engine:
    def start(self, options: dict[str, Any]) -> None:
        import torch
        import vllm

        self.adapter, self.numbers = None, itertools.count(1)
        self.on_cpu = not torch.cuda.is_available()
        self.sleeps = options.pop("enable_sleep_mode", False) and not self.on_cpu
        self.llm = vllm.LLM(
            **options,
            enable_sleep_mode=self.sleeps,
            generation_config="vllm",  # keeps the model's own sampling defaults out
            logprobs_mode="processed_logprobs",  # after the temperature, as the trainer computes them
            enforce_eager=self.on_cpu,
            worker_extension_cls="__main__.CpuWorker" if self.on_cpu else "",
            seed=0,
        )

    def use(self, folder: str, adapter: bool) -> None:
        from vllm.lora.request import LoRARequest

        if adapter:
            number = next(self.numbers)  # vLLM would serve a known number from its cache
            self.adapter = LoRARequest(f"step-{number}", number, folder)  # the prefix cache goes by this name
        else:
            if self.on_cpu:
                self.llm.collective_rpc("forget_expert_kernels")
            self.llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
            self.forget()

    def forget(self) -> None:
        self.llm.llm_engine.reset_encoder_cache()
        self.llm.reset_mm_cache()
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("it could not empty its prefix cache, which holds the results of earlier weights")

    def sleep(self) -> None:
        if self.sleeps:
            self.llm.sleep(level=1)  # the weights wait in main memory

    def wake(self) -> None:
        if self.sleeps:
            self.llm.wake_up()

    def generate(self, calls: list[dict[str, Any]]) -> list[dict[str, Any]]:
        import vllm
        from PIL import Image

        prompts, parameters, read = [], [], functools.cache(lambda path: Image.open(path).convert("RGB"))
        for call in calls:
            images = list(map(read, call["images"]))
            prompts.append(
                {"prompt_token_ids": call["ids"]} | ({"multi_modal_data": {"image": images}} if images else {})
            )
            bias = {int(token): value for token, value in call["sampling"]["logit_bias"].items()}
            parameters.append(
                vllm.SamplingParams(**call["sampling"] | {"logit_bias": bias}, logprobs=0, detokenize=False)
            )
        outputs = self.llm.generate(prompts, parameters, use_tqdm=False, lora_request=self.adapter)
        return [_reply(output, call["scored_from"]) for call, output in zip(calls, outputs, strict=True)]


def _reply(output: Any, start: int) -> dict[str, Any]:
    def chosen(tokens: list[int], candidates: list[dict[int, Any]]) -> list[float]:
        return [each[token].logprob for token, each in zip(tokens, candidates, strict=True)]

    ids, (completion,) = output.prompt_token_ids, output.outputs
    return {
        "prompt_ids": ids,
        "prompt_log_probs": chosen(ids[start:], output.prompt_logprobs[start:]) if output.prompt_logprobs else [],
        "ids": list(completion.token_ids),
        "log_probs": chosen(completion.token_ids, completion.logprobs),
    }


def _serve() -> None:
    engine = _Engine()
    with os.fdopen(int(sys.argv[1]), "w", encoding="utf-8") as replies:
        for action, arguments in map(json.loads, sys.stdin):
            try:
                print(json.dumps({"result": getattr(engine, action)(**arguments)}), file=replies, flush=True)
            except Exception as error:
                print(json.dumps({"error": f"{type(error).__name__}: {error}"}), file=replies, flush=True)
                raise


if __name__ == "__main__":
    _serve()
