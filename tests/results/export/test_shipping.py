"""One trained experiment, through to its report and its export."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from PIL import Image

import ton_pipeline
from tests.helpers import not_fresh, plan, run, sql, tiny_experiment, ton, write_csv, write_experiment
from ton_pipeline.cli.export import export_arm, show_report
from ton_pipeline.project import Project
from ton_pipeline.results.report.freshness import report_status
from ton_pipeline.runtime.inventory import Inventory
from ton_pipeline.stages.dataset.examples import image_path

SCRIPT = "<script>alert(1)</script>"
WITH_THE_CARD = """
import json, re, sys
from PIL import Image
sys.modules["ton_pipeline"] = None
folder, block, options, asked = json.loads(sys.argv[1])
exec(re.findall("```python\\n(.*?)```", open(folder + "/README.md").read(), re.DOTALL)[block])
ask = load(folder, **options)
print(json.dumps([ask(Image.open(image), question, threshold) for image, question, threshold in asked]))
"""


def train(root, model):
    project = Project(root / "project")
    experiment = tiny_experiment(project, model, tuning={"rank": 32})
    splits = ["train"] * 6 + ["validation"] * 3 + ["test"] * 3
    rows = [(f"{i}.png", f"How many {SCRIPT}?", 1, "I see 1.", split, f"<b>{i % 2}") for i, split in enumerate(splits)]
    write_csv(project.root / "data/t.csv", [("image", "question", "answer", "thought", "split", "batch"), *rows])
    experiment["sft"] |= {"steps": 60, "learning_rate": 0.01}
    experiment["evaluate"] |= {"max_tokens": 48, "checkpoints": ["grpo"], "timed": 3}
    write_experiment(project, experiment)
    run(project)
    export_arm(project, "exp", root / "export", None, None)
    return project, shutil.move(root / "export", root / "elsewhere")


@pytest.fixture(scope="module", params=["smolvlm", "qwen2_5_vl"])
def trained(request, tmp_path_factory, tiny):
    return train(tmp_path_factory.mktemp("shipping"), tiny(request.param))


def evaluated(project):
    columns = "image_hash, question, mode, completion, p_skip"
    rows = sql(project, f"select {columns} from predictions join examples using (example_id) order by all")
    return [(str(image_path(project, image)), *rest) for image, *rest in rows]


def with_the_card(python, folder, block, rows, **options):
    """Runs one of the card's programs offline, where this package cannot be imported."""
    asked = [(image, question, {"think": 1, "skip": 0}.get(mode)) for image, question, mode, *_ in rows]
    command = [python, "-P", "-c", WITH_THE_CARD, json.dumps([str(folder), block, options, asked])]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith('["')))


def test_the_class_gives_the_evaluated_completions(trained):
    project, folder = trained
    model = ton_pipeline.Model(folder)
    for image, question, mode, completion, p_skip in evaluated(project):
        reply = model.ask(image, question, mode)
        assert (reply.completion, reply.p_skip) == (completion, pytest.approx(p_skip, rel=1e-3))
        if mode != "auto":
            threshold = p_skip * (0.99 if mode == "skip" else 1.01)
            assert model.ask(Image.open(image), question, "dial", min(1, threshold)).completion == completion
    with pytest.raises(ton_pipeline.TonError, match="no image file"):
        model.ask("missing.png", "How many?")
    assert [(json.loads((folder / "ton.json").read_text())["threshold"],)] == sql(
        project, "select distinct threshold from thresholds"
    )


def test_plain_transformers_gives_the_evaluated_completions(trained):
    project, folder = trained
    rows = evaluated(project)
    assert with_the_card(sys.executable, folder, 0, rows) == [row[3] for row in rows]


def test_the_report_shows_text_as_text_and_needs_no_other_file(trained):
    project, _ = trained
    show_report(project, "exp")
    page = project.report("exp").read_text()
    assert "<h1>exp: inconclusive</h1>" in page
    assert "&lt;script&gt;alert(1)" in page and "&lt;b&gt;1" in page
    assert "<script" not in page and "<b>" not in page
    assert set(re.findall(r'(?:src|href)="(\w+):', page)) == {"data"}
    assert sql(project, "select count(*), min(seconds) > 0 from latencies") == [(9, True)]


@pytest.mark.parametrize("trained", ["smolvlm"], indirect=True)
def test_a_new_margin_makes_only_the_report_stale(trained, tmp_path):
    project = Project(shutil.copytree(trained[0].root, tmp_path / "copy"))
    show_report(project, "exp")
    assert report_status(Inventory(plan(project)), "exp").state == "fresh"
    with project.experiments()["exp"].open("a") as file:
        file.write("report: {margin: 0.9}\n")
    assert (report_status(Inventory(plan(project)), "exp").state, not_fresh(project)) == ("stale", set())
    show_report(project, "exp")
    assert "exp: pass" in project.report("exp").read_text()
    assert "Never thinking is enough" in project.report("exp").read_text()


@pytest.mark.parametrize("trained", ["smolvlm"], indirect=True)
def test_the_commands(trained):
    project, folder = trained
    answer, how = ton(project, "ask", folder, "data/0.png", f"How many {SCRIPT}?", "--mode", "skip").stdout.splitlines()
    assert (answer, how[:10]) == ("1", "It skipped")
    assert "exists already" in ton(project, "export", "exp", folder, check=False).stderr
    assert "no arm `tom`" in ton(project, "export", "exp", "new", "--arm", "tom", check=False).stderr
