"""Serves vLLM's asynchronous engine over pipes. It runs as a script and imports nothing of this package.

Its arguments are the file descriptor for replies, and vLLM's engine flags. It first writes the context's length.
"""

import asyncio
import json
import os
import sys
from typing import Any, TextIO


async def _generate(llm: Any, name: str, call: dict[str, Any]) -> dict[str, Any]:
    from PIL import Image
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    images = [Image.open(path).convert("RGB") for path in call["images"]]
    given = {"prompt_token_ids": call["ids"]} | ({"multi_modal_data": {"image": images}} if images else {})
    (prompt,) = await llm.renderer.render_cmpl_async([given])
    bias = {int(token): value for token, value in call["sampling"].pop("logit_bias").items()}
    sampling = SamplingParams(
        **call["sampling"], logit_bias=bias, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY
    )
    (output,) = [each async for each in llm.generate(prompt, sampling, name)]
    ids, scores = output.prompt_token_ids, output.prompt_logprobs or []
    return {
        "prompt_ids": ids,
        "prompt_log_probs": [scores[at][ids[at]].logprob for at in range(call["scored_from"], len(scores))],
        "ids": list(output.outputs[0].token_ids),
        "log_probs": [],
    }


async def _answer(llm: Any, name: str, call: dict[str, Any], replies: TextIO) -> None:
    try:
        reply = await _generate(llm, name, call)
    except Exception as error:
        reply = {"error": f"{type(error).__name__}: {error}"}
    print(json.dumps([name, reply]), file=replies, flush=True)


async def _end_with_the_core(llm: Any) -> None:
    """vLLM computes in a further process, which can die while no request is there to notice."""
    while not llm.errored:
        await asyncio.sleep(0.5)
    os._exit(1)


async def _serve(replies: TextIO, flags: list[str]) -> None:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1.engine.async_llm import AsyncLLM

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(prog="ton serve EXPORT --", usage="%(prog)s FLAGS"))
    llm = AsyncLLM.from_engine_args(AsyncEngineArgs.from_cli_args(parser.parse_args(flags)))
    try:
        print(llm.model_config.max_model_len, file=replies, flush=True)
        running = {asyncio.create_task(_end_with_the_core(llm))}  # the event loop holds its tasks only weakly
        while line := await asyncio.to_thread(sys.stdin.readline):
            name, call = json.loads(line)
            running.add(task := asyncio.create_task(_answer(llm, name, call, replies)))
            task.add_done_callback(running.discard)
    finally:
        llm.shutdown()


if __name__ == "__main__":
    asyncio.run(_serve(os.fdopen(int(sys.argv[1]), "w", encoding="utf-8"), sys.argv[2:]))
