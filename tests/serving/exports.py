"""Trained exports, and the ways to ask one without this package."""

import base64
import json
import os
import re
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
from PIL import Image

from tests.helpers import TON, run, sql, tiny_experiment, write_csv, write_experiment
from ton_pipeline.answers.completion import read_completion
from ton_pipeline.cli.export import export_arm
from ton_pipeline.data.examples import image_path
from ton_pipeline.project import Project
from ton_pipeline.runtime.workers.supervisor import kill_tree

SCRIPT = "<script>alert(1)</script>"
ONE = [(f"How many {SCRIPT}?", "", "1", "I see 1.")]
MIXED = [
    ("How many dots?", "", "2", "I see 2."),
    ("Point to a dot.", "", "[0.5, 0.5]", "Mid."),
    ("How many dots?", "few|lots", "B", "Lots."),
]
WITH_THE_CARD = """
import json, re, sys
from PIL import Image
sys.modules["ton_pipeline"] = None
folder, block, options, asked = json.loads(sys.argv[1])
exec(re.findall("```python\\n(.*?)```", open(folder + "/README.md").read(), re.DOTALL)[block])
ask = load(folder, **options)
print(json.dumps([ask(Image.open(image), question, threshold) for image, question, threshold in asked]))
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


def evaluated(project):
    columns = "image_hash, question, mode, completion, p_skip"
    rows = sql(project, f"select {columns} from final_predictions join examples using (example_id) order by all")
    return [(str(image_path(project, image)), *rest) for image, *rest in rows]


def _loaded(folder, language, block):
    names = {}
    exec(re.findall(f"```{language}\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[block], names)
    return names["load"](str(folder))


def with_the_card(folder, block, rows, python=None, **options):
    """Runs one of the card's programs for a threshold. With `python`, that is offline and without this package."""
    asked = [(image, question, {"think": 1, "skip": 0}.get(mode)) for image, question, mode, *_ in rows]
    if python is None:
        ask = _loaded(folder, "python", block)
        return [ask(Image.open(image), *rest) for image, *rest in asked]
    command = [python, "-P", "-c", WITH_THE_CARD, json.dumps([str(folder), block, options, asked])]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith('["')))


def bare_asker(folder):
    """The first program of today's card, for any export."""
    card = Path(export_arm.__code__.co_filename).parents[1] / "results/report/card.md"
    names = {}
    exec(re.search("```py\n(.*?)```", card.read_text(), re.DOTALL)[1], names)
    return names["load"](str(folder))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def served(folder, *flags, ton=TON):
    port = free_port()
    process = subprocess.Popen([ton, "serve", folder, "--port", str(port), *flags], start_new_session=True)
    try:
        while True:
            assert process.poll() is None, "the server ended"
            with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
                break
            time.sleep(0.2)
        http = openai.DefaultHttpxClient(trust_env=False)
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=http, max_retries=6)
    finally:
        kill_tree(process.pid)
        process.wait()


def user_turn(image, question):
    """The text comes first, as most clients put it. Training had the image first."""
    url = f"data:image/png;base64,{base64.b64encode(Path(image).read_bytes()).decode()}"
    return {
        "role": "user",
        "content": [{"type": "text", "text": question}, {"type": "image_url", "image_url": {"url": url}}],
    }


def assert_served_as_evaluated(client, project, name, field, forcing=None):
    """`forcing` is what a request adds to force a thought, on a server that can."""
    bodies = {"auto": {}, "skip": {"chat_template_kwargs": {"enable_thinking": False}}} | (
        {"think": forcing} if forcing else {}
    )
    rows, compared = [row for row in evaluated(project) if row[2] in bodies], set()
    for number, (image, question, mode, completion, _) in enumerate(rows):
        if not (read := read_completion(completion)).format_ok:
            continue
        request = {"model": name, "messages": [user_turn(image, question)], "extra_body": bodies[mode]}
        message = client.chat.completions.create(**request).choices[0].message
        assert (getattr(message, field, None) or "", message.content) == (read.thought.strip(), read.answer), mode
        if number < 3:
            deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**request, stream=True)]
            parts = [
                "".join(getattr(delta, part, None) or "" for delta in deltas).strip() for part in (field, "content")
            ]
            assert parts == [read.thought.strip(), read.answer], mode
        compared.add((question, mode))
    assert compared >= {row[1:3] for row in rows if row[2] != "think"}
    assert {mode for _, mode in compared} == set(bodies)
