"""An export of the quickstart at work, on newly drawn receipts.

`python -m ton_pipeline.bench.deployment predict EXPORT` times `ton predict` against a loop over `Model.ask`, and
`... serve EXPORT` times requests to `ton serve` against forced thinking.
"""

import base64
import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median
from typing import Any

import openai
import typer

from ton_pipeline.data.rows import Context, Row
from ton_pipeline.data.settings import Scenes
from ton_pipeline.data.sources import scenes
from ton_pipeline.project import Project
from ton_pipeline.serving.model import Model

TON = str(Path(sys.executable).with_name("ton"))
SEED = 1000
"""The quickstart draws its own receipts with the seed 0."""
app = typer.Typer(add_completion=False)


def _receipts(count: int) -> list[tuple[bytes, Row]]:
    rows = scenes.read(Scenes(task="receipts", scenes=count), Context(Project(Path()), SEED))
    return [(image, row) for row in rows if isinstance(image := row.images[0], bytes)]


@app.command()
def predict(export: Path, rows: int = 1000, looped: int = 60) -> None:
    """The command's time includes its start, and the loop's does not. The loop runs half before it and half after."""
    receipts, model = _receipts(rows), Model(export)
    with tempfile.TemporaryDirectory() as scratch:
        files, out = [Path(scratch, f"{n:07}.png") for n in range(rows)], Path(scratch, "out.jsonl")
        for file, (image, _) in zip(files, receipts, strict=True):
            file.write_bytes(image)

        def ask(n: int) -> tuple[float, str]:
            start, reply = time.perf_counter(), model.ask(files[n], receipts[n][1].question)
            return time.perf_counter() - start, reply.completion

        ask(-1)
        asked, start = [ask(n) for n in range(looped // 2)], time.perf_counter()
        subprocess.run([TON, "predict", export, scratch, "--out", out], check=True)
        seconds = time.perf_counter() - start
        asked += [ask(n) for n in range(looped // 2, looped)]
        answered = [json.loads(line) for line in out.read_text(encoding="utf-8").splitlines()]
    each = fmean(taken for taken, _ in asked)
    equal = sum(row["completion"] == completion for row, (_, completion) in zip(answered, asked, strict=False))
    accuracy = fmean(out["answer"] == row.answer for out, (_, row) in zip(answered, receipts, strict=True))
    tokens = [row["tokens"] for row in answered]
    print(f"ton predict: {rows} rows of {fmean(tokens):.1f} tokens in {seconds:.0f} s, {accuracy:.1%} right")
    print(f"Model.ask: {looped} rows of {fmean(tokens[:looped]):.1f} tokens in {each:.2f} s each, {equal} equal")
    print(f"Ratio: {each * rows / seconds:.2f}")


@app.command()
def serve(export: Path, rows: int = 30) -> None:
    """One request at a time, with the two ways in turns."""
    ways = {"choosing": {"mode": "auto"}, "thinking": {"mode": "think"}}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")

    def ask(way: str, image: bytes, row: Row) -> tuple[float, int, bool]:
        picture = {
            "type": "image_url",
            "image_url": {"url": f"data:image/png;base64,{base64.b64encode(image).decode()}"},
        }
        turn: Any = {"role": "user", "content": [picture, {"type": "text", "text": row.question}]}
        start = time.perf_counter()
        reply = client.chat.completions.create(model=export.resolve().name, messages=[turn], extra_body=ways[way])
        assert reply.usage
        tokens = reply.usage.completion_tokens
        return time.perf_counter() - start, tokens, reply.choices[0].message.content == row.answer

    command = [TON, "serve", str(export), f"--port={port}", "--engine=transformers"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.5)
            warm_up, *receipts = _receipts(rows + 1)
            ask("choosing", *warm_up)
            measured = [[ask(way, *receipt) for way in ways] for receipt in receipts]
        finally:
            server.terminate()
    for way, own in zip(ways, zip(*measured, strict=True), strict=True):
        seconds, tokens, right = zip(*own, strict=True)
        waits = f"{fmean(seconds):.2f} s mean, {median(seconds):.2f} s median"
        print(f"{way}: {fmean(tokens):.1f} tokens, {waits}, {sum(right)} of {rows} right")


if __name__ == "__main__":
    app()
