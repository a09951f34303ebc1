"""Reports of tiny models that were really trained, and the commands that they print."""

import csv
import html
import random
import re
import shlex
import shutil
from statistics import fmean

import pytest
from typer.testing import CliRunner

from tests.helpers import made_once, run, sql, write_csv, write_experiment
from tests.results.scripted import set_report_keys, text_of
from ton_pipeline.cli.app import app
from ton_pipeline.cli.export import show_report
from ton_pipeline.project import Project


def train(root, model):
    """A short question has the answer 1, and a long one 2. The arm `narrow` trains on the short ones alone."""
    rng, project = random.Random(0), Project(root)
    rows = []
    for split, count in (("train", 60), ("validation", 8), ("test", 20)):
        for letters, length, gold in (("abcd", 8, 1), ("wxyz", 70, 2)) * count:
            rows.append(("".join(rng.choices(letters, k=length)), gold, f"It must be {gold}.", split))
    write_csv(root / "t.csv", [("question", "answer", "thought", "split"), *rows])
    write_csv(root / "table.csv", [("question", "gold"), *(row[:2] for row in rows if row[3] == "test")])
    experiment = {
        "model": str(model),
        "precision": "float32",
        "dataset": {"path": "t.csv", "kind": "number"},
        "tuning": {"method": "full"},
        "corpus": {"dropout": 0.7},
        "sft": {"steps": 120, "batch_size": 8, "learning_rate": 0.01},
        "grpo": None,
        "evaluate": {"max_tokens": 64, "timed": 4, "checkpoints": ["sft"]},
        "report": {"margin": 0.15},
        "arms": {"ton": {"seeds": [1, 0]}, "narrow": {"sft": {"max_tokens": 240}, "evaluate": {"modes": ["auto"]}}},
    }
    write_experiment(project, experiment)
    run(project)


@pytest.fixture
def trained(shared, tiny, project):
    root = made_once(shared / "reported", lambda root: train(root, tiny("llama")))
    shutil.copytree(root, project.root, dirs_exist_ok=True)
    return project


def report(project, **keys):
    set_report_keys(project, **keys)
    show_report(project, "exp")
    return text_of(project)


def test_several_arms_and_seeds_against_a_separate_baseline_give_each_verdict(trained):
    text = report(trained)
    assert text.startswith("exp: pass Ship it") and "means of 2 seeds" in text
    assert "The baseline is the same model trained always to think, called always-think." in text
    assert re.search(r"Mean wait [\d.]+ s baseline [\d.]+ s, in a sample of 8 requests", text) and "p95" not in text
    assert re.search(r"narrow 50\.0% -\d+\.\d \(.*?\) fail", text)
    assert report(trained, margin=0.01).startswith("exp: inconclusive Do not ship it yet: the test cannot tell")
    text = report(trained, margin=0.15, arm="narrow", baseline="ton")
    assert text.startswith("exp: fail Do not ship it: it loses") and "wrong on 20 of the 40 questions" in text
    assert report(trained, baseline=False).startswith("exp: no verdict")


def test_the_printed_commands_give_the_answers_of_the_points_that_they_name(trained, monkeypatch):
    monkeypatch.chdir(trained.root)
    done = set()
    for keys in ({}, {"token_budget": 45}):
        report(trained, **keys)
        page = trained.report("exp").read_text()
        commands = html.unescape("\n".join(re.findall("<pre>(.*?)</pre>", page, re.DOTALL))).splitlines()
        assert [command.split()[1] for command in commands] == ["export"] + ["predict"] * (len(commands) - 1)
        for command in (command for command in commands if command not in done):
            result = CliRunner().invoke(app, shlex.split(command)[1:], catch_exceptions=False)
            assert result.exit_code == 0, result.output
            done.add(command)

        dial = page.partition('id="dial"')[2].partition("</table>")[0].partition("<tbody>")[2]
        points = [dict(re.findall(r'data-label="(.*?)">(.*?)<', row)) for row in dial.split("</tr>")[:-1]]
        assert len({point["Skips"] for point in points}) >= 5
        for point, command in zip(points, commands[1:], strict=True):
            with open(shlex.split(command)[5], encoding="utf-8-sig") as file:
                rows = list(csv.DictReader(file))
            assert point["Accuracy"] == f"{fmean(row['answer'] == row['gold'] for row in rows):.1%}"
            assert point["Skips"] == f"{fmean(row['skipped'].lower() == 'true' for row in rows):.1%}"
            assert point["Output tokens"] == f"{fmean(int(row['tokens']) for row in rows):.1f}"
    assert "the export's default" in text_of(trained) and sql(trained, "select bool_and(met) from thresholds") == [
        (True,)
    ]
