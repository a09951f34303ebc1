import csv
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from filelock import FileLock
from PIL import Image

from ton_pipeline.data.examples import read_examples
from ton_pipeline.data.schema import REJECTS
from ton_pipeline.example import Example
from ton_pipeline.results.publishing import publish
from ton_pipeline.results.warehouse.query import query
from ton_pipeline.runtime.experiment.settings import Image as ImageLimits
from ton_pipeline.runtime.job import Job
from ton_pipeline.runtime.materialize import materialize
from ton_pipeline.runtime.outputs import Outputs
from ton_pipeline.runtime.params import ModelParams, PointFormat
from ton_pipeline.runtime.planner import plan_project
from ton_pipeline.runtime.status import status_of
from ton_pipeline.stages import STAGES

ROOT = Path(__file__).parent.parent
DATA = ROOT.parent / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the real data sets are not in ../shared/data")
SKIP = "<think>\n\n</think>"
TON = str(Path(sys.executable).with_name("ton"))


def made_once(folder, fill):
    """Whichever process asks first fills the folder."""
    with FileLock(f"{folder}.lock"):
        if not (done := Path(f"{folder}.done")).exists():
            shutil.rmtree(folder, ignore_errors=True)
            fill(folder)
            done.touch()
    return folder


def picture(seed, size=(32, 32)):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def save_pictures(folder, count, size=(32, 32)):
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        picture(index, size).save(folder / f"{index}.png")


def example(folder, seed, question="How many?", answer="3", size=(56, 56), images=1, kind="number"):
    paths = [folder / f"{seed}-{index}-{size[0]}x{size[1]}.png" for index in range(images)]
    for path in paths:
        picture(path.name, size).save(path)
    return Example(f"e{seed}", "train", tuple(paths), question, answer, kind)


def write_csv(file, rows, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", newline="", encoding="utf-8") as out:
        csv.writer(out, **options).writerows(rows)


def write_experiment(project, content, name="exp"):
    file = project.root / "experiments" / f"{name}.yaml"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(content if isinstance(content, str) else yaml.safe_dump(content, sort_keys=False))
    return file


def tiny_experiment(project, model, **overrides):
    """Twelve rows with thoughts of their own, and a step or two of each training stage. A `choice` gets four more."""
    splits = ["train"] * 9 + ["test"] * 3 + ["validation"] * 4 * ("choice" in overrides)
    save_pictures(project.root / "data", len(splits))
    rows = [(f"{i}.png", "How many?", i % 3, f"I see {i % 3}.", split) for i, split in enumerate(splits)]
    write_csv(project.root / "data" / "t.csv", [("image", "question", "answer", "thought", "split"), *rows])
    return {
        "model": str(model),
        "precision": "float32",
        "image": {"max_pixels": 4096},
        "dataset": {"source": "table", "path": "data/t.csv", "kind": "number"},
        "corpus": {"dropout": 0.5},
        "sft": {"steps": 2, "batch_size": 4},
        "grpo": {"steps": 2, "prompts_per_step": 2, "generations": 2, "max_tokens": 12, "min_format_rate": 0},
        "evaluate": {"max_tokens": 32, "timed": 0},
        "report": {"baseline": False},
        **overrides,
    }


def plan(project):
    return plan_project(project, STAGES)


def nodes(project, name="exp"):
    planned = plan(project)
    assert name not in planned.broken, planned.broken[name]
    return planned.nodes[name]


def run(project, name="exp", stages=None, events=None):
    """Materializes in this process, and returns the assets that were computed."""
    report = (events if events is not None else []).append
    wanted = [node for node in nodes(project, name) if stages is None or node.stage.name in stages]
    computed = [node.asset for node in wanted if materialize(project, node, report)[1]]
    publish(project)
    return computed


def artifact(project, stage, name="exp"):
    return Outputs(project).find(next(node for node in nodes(project, name) if node.stage.name == stage))


def states(project, name="exp"):
    outputs = Outputs(project)
    return {node.asset: status_of(node, outputs) for node in nodes(project, name)}


def not_fresh(project, name="exp"):
    return {asset.rsplit("/", 1)[1] for asset, status in states(project, name).items() if status.state != "fresh"}


def ingest(project, warnings=None, **dataset):
    """The examples and the rejects of a `dataset` section."""
    events = []
    write_experiment(project, {"model": "some/model", "dataset": dataset})
    found, _ = materialize(project, nodes(project)[0], events.append)
    if warnings is not None:
        warnings += [event.text for event in events if event.total is None]
    return read_examples(project, found), REJECTS.read(found)


def sql(project, text):
    return query(project, text).rows


def ton(project, *arguments, check=True, env=None):
    done = subprocess.run([TON, *map(str, arguments)], cwd=project.root, capture_output=True, text=True, env=env)
    assert "Traceback" not in done.stderr, done.stderr
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def model_source(project, folder, max_pixels=12544, coordinates="auto", precision="float32"):
    from ton_pipeline.models.loading import ModelSource

    image, prompt = ImageLimits(max_pixels=max_pixels), PointFormat(coordinates=coordinates)
    params = ModelParams(model=str(folder), model_files=str(folder), precision=precision, image=image, prompt=prompt)
    return ModelSource(project, params)


def job_of(project, stage, events=None):
    outputs, node = Outputs(project), next(node for node in nodes(project) if node.stage.name == stage)
    inputs = {name: outputs.find(parent) for name, parent in node.parents.items()}
    report = (events if events is not None else []).append
    return Job(project, node.stage, outputs.params(node), inputs, project.root, report)


def noisy_rewards(project):
    """They give any model's groups a spread, so that its weights move."""
    (project.root / "noise.py").write_text(
        "def noise(completion, example):\n    return sum(completion.text.encode()) % 7\n"
    )
    return ["noise.py:noise"]


class PreemptedError(Exception):
    pass


def stop_after(step):
    class Events(list):
        def append(self, event):
            if event.text == "steps" and event.done > step:
                raise PreemptedError

    return Events()
