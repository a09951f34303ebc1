"""Trained exports, and the ways to ask one without this package."""

import base64
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
import pytest
from PIL import Image

from tests.helpers import TON, made_once, run, sql, tiny_experiment, write_csv, write_experiment
from ton_pipeline import machine
from ton_pipeline.cli.export import export_arm
from ton_pipeline.data.examples import image_path
from ton_pipeline.engines.vllm_offline import vllm_environment
from ton_pipeline.project import Project
from ton_pipeline.runtime.workers.supervisor import kill_tree
from ton_pipeline.serving.chat import Chat
from ton_pipeline.serving.loading import Export

SCRIPT = "<script>alert(1)</script>"
ONE = [(f"How many {SCRIPT}?", "", "1", "I see 1.")]
MIXED = [
    ("How many dots?", "", "2", "I see 2."),
    ("Point to a dot.", "", "[0.5, 0.5]", "Mid."),
    ("How many dots?", "few|lots", "B", "Lots."),
]
VLLM = os.environ.get("TON_VLLM_PYTHON") or (machine.has("vllm") and sys.executable)
NEEDS_VLLM = [pytest.mark.slow, pytest.mark.skipif(not VLLM, reason="it needs vLLM, or TON_VLLM_PYTHON")]
VLLM_ON_A_CPU = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
IN_VLLM = """
import json, re, sys
from PIL import Image
sys.modules["ton_pipeline"] = None
folders, options, asked = json.loads(sys.argv[1])
exec(re.search("```python\\n(.*?)```", open(folders[0] + "/README.md").read(), re.DOTALL)[1])
ask = load(*folders, **options)
print(json.dumps([ask(*map(Image.open, images), question) for *images, question in asked]))
"""


def train(root, model, mixed=False):
    project = Project(root / "project")
    experiment = tiny_experiment(project, model, tuning={"rank": 32}, dataset={"path": "data/t.csv"})
    splits = ["train"] * 4 + ["validation", "test", "test"] if mixed else ["train"] * 6 + ["validation", "test"] * 3
    rows = [
        (f"{i}.png", *row, split, f"<b>{i % 3}") for i, split in enumerate(splits) for row in (MIXED if mixed else ONE)
    ]
    header = ("image", "question", "options", "answer", "thought", "split", "batch")
    write_csv(project.root / "data/t.csv", [header, *rows])
    experiment["sft"] |= {"steps": 120 if mixed else 60, "learning_rate": 0.01}
    experiment["evaluate"] |= {"max_tokens": 56, "checkpoints": ["grpo"], "timed": 0 if mixed else 3}
    write_experiment(
        project,
        experiment | ({"grpo": None, "evaluate": experiment["evaluate"] | {"checkpoints": ["sft"]}} if mixed else {}),
    )
    run(project)
    export_arm(project, "exp", root / "export", None, None)
    return project, Path(shutil.move(root / "export", root / "elsewhere"))


def wide(shared, tiny):
    """A project whose model vLLM has kernels for, and its export."""
    root = made_once(shared / "exported-wide", lambda root: train(root, tiny("wide")))
    return Project(root / "project"), root / "elsewhere"


def evaluated(project):
    columns = "image_hash, question, mode, completion, p_skip"
    rows = sql(project, f"select {columns} from final_predictions join examples using (example_id) order by all")
    return [(str(image_path(project, image)), *rest) for image, *rest in rows]


def _loaded(folder, language, block, *base):
    names = {}
    exec(re.findall(f"```{language}\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[block], names)
    return names["load"](str(folder), *map(str, base))


def with_the_card(folder, block, rows):
    """Runs one of the programs for a threshold that the cards of format 1 and 2 have."""
    ask = _loaded(folder, "python", block)
    return [ask(Image.open(image), question, {"think": 1, "skip": 0}.get(mode)) for image, question, mode, *_ in rows]


def bare_asker(folder, *base):
    """The card's program for transformers."""
    return _loaded(folder, "py", 0, *base)


def in_vllm(folder, asked, *base):
    """The replies of the card's program for vLLM, offline and without this package."""
    options = {"dtype": "float32", "enforce_eager": True, "max_model_len": 512, "gpu_memory_utilization": 0.3}
    options["limit_mm_per_prompt"] = {"image": 1, "video": 0}
    command = [VLLM, "-P", "-c", IN_VLLM, json.dumps([[str(each) for each in (folder, *base)], options, asked])]
    environment = vllm_environment() | VLLM_ON_A_CPU | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith('["')))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def served(folder, *flags):
    """A client of the command `ton serve`. Its attribute `server` is that process."""
    port = free_port()
    command = [TON, "serve", folder, "--port", str(port), *flags]
    process = subprocess.Popen(command, start_new_session=True, env=os.environ | VLLM_ON_A_CPU)
    try:
        while True:
            assert process.poll() is None, "the server ended"
            with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
                break
            time.sleep(0.2)
        http = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=http, max_retries=0)
        client.server = process
        yield client
    finally:
        kill_tree(process.pid)
        process.wait()


def in_process(folder, image_hosts=()):
    """The server's answer to a body, without HTTP."""
    export = Export(folder)
    chat = Chat(export, export.local_engine(), image_hosts)
    return lambda **body: chat.complete(json.dumps(body).encode())[1]


def user_turn(image, question):
    """`image` is a file, or a text that goes out as it is. The text comes first, unlike in training."""
    url = f"data:image/png;base64,{base64.b64encode(image.read_bytes()).decode()}" if isinstance(image, Path) else image
    pictures = [{"type": "image_url", "image_url": {"url": url}}] if url else []
    return {"role": "user", "content": [{"type": "text", "text": question}, *pictures]}


def chat(client, image, question, stream=False, **body):
    (model,) = client.models.list()
    turns = [user_turn(image, question)]
    return client.chat.completions.create(model=model.id, messages=turns, stream=stream, extra_body=body)
