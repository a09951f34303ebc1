"""Serves vLLM's offline engine over pipes. It runs as a script and imports nothing of this package."""

import json
import os
import sys
from collections.abc import Iterator
from typing import Any


def _results() -> Iterator[Any]:
    options = json.loads(sys.stdin.readline())

    import torch
    import vllm
    from PIL import Image

    # `generation_config="vllm"` keeps the model's own sampling defaults out.
    engine = vllm.LLM(**options, generation_config="vllm", enforce_eager=not torch.cuda.is_available(), seed=0)
    yield vllm.__version__
    for line in sys.stdin:
        message = json.loads(line)
        sampling = message["sampling"] | {"top_p": 1.0, "top_k": 0, "repetition_penalty": 1.0, "detokenize": False}
        sampling["logit_bias"] = {int(token): bias for token, bias in sampling["logit_bias"].items()}
        prompts = [
            {"prompt": prompt["text"], "multi_modal_data": {"image": [Image.open(path) for path in prompt["images"]]}}
            for prompt in message["prompts"]
        ]
        parameters = [vllm.SamplingParams(**sampling, seed=prompt["seed"]) for prompt in message["prompts"]]
        yield [
            {
                "prompt_ids": out.prompt_token_ids,
                "ids": list(out.outputs[0].token_ids),
                "finish": out.outputs[0].finish_reason,
            }
            for out in engine.generate(prompts, parameters, use_tqdm=False)
        ]


def _serve() -> None:
    with os.fdopen(int(sys.argv[1]), "w", encoding="utf-8") as replies:
        try:
            for result in _results():
                print(json.dumps({"result": result}), file=replies, flush=True)
        except Exception as error:
            print(json.dumps({"error": f"{type(error).__name__}: {error}"}), file=replies, flush=True)
            raise


if __name__ == "__main__":
    _serve()
