import json
import os
import subprocess
import sys
from pathlib import Path

import dagster as dg

from tests.helpers import SKIP, save_pictures, tiny_experiment, ton, write_csv, write_experiment
from ton_assets.launch import dagster_home
from ton_pipeline.project import recipes


def status(project):
    return {row["asset"]: row["state"] for row in json.loads(ton(project, "status", "--json").stdout)}


def test_run_goes_through_dagster_and_worker_processes(project, tiny):
    experiment = tiny_experiment(
        project, tiny("smolvlm"), grpo=None, evaluate={"max_tokens": 8, "checkpoints": ["sft"]}
    )
    write_experiment(project, experiment)
    assert set(status(project).values()) == {"missing"}
    done = ton(project, "run", "exp")
    assert "accuracy (95%)" in done.stdout
    assert [line.split()[0] for line in done.stdout.splitlines()[-4:]] == ["exp,", "ton", "There", "Next,"]
    assert "no verdict, because only 0% of its replies" in done.stdout  # the model's weights are random
    assert [line.split()[1] for line in done.stderr.splitlines() if line[0] != " "] == [
        *list(status(project))[:-2],
        str(project.report("exp")),
    ]
    assert set(status(project).values()) == {"fresh"}
    assert len(json.loads(ton(project, "sql", "select * from skip_stats", "--format", "json").stdout)) == 3
    assert ton(project, "run", "exp").stderr.startswith("Nothing is stale.\n")
    with dg.DagsterInstance.from_config(str(dagster_home(project))) as instance:
        assert instance.get_runs_count() == 1
        shown = instance.get_latest_materialization_event(dg.AssetKey(["exp", "ton", "sft"])).asset_materialization
    assert "data:image/jpeg" in shown.metadata["samples"].value
    assert "data:image/png" in shown.metadata["curves"].value


def test_the_dataset_needs_no_model_and_text_stays_text(project):
    (project.root / "pandas.py").write_text("raise SystemExit")  # a user's file hides no library
    save_pictures(project.root, 1)
    write_csv(project.root / "t.csv", [("image", "question", "answer"), ("0.png", "=1+1 [red]\x1b[2J", "-3")])
    write_experiment(project, {"model": "not/there", "dataset": {"source": "table", "path": "t.csv"}})
    assert "examples" in ton(project, "run", "exp", "--until", "dataset").stdout
    query = "select question, answer from examples"
    assert ton(project, "sql", query, "--format", "csv").stdout.splitlines()[1] == "'=1+1 [red]\x1b[2J,-3"
    assert "=1+1 [red]\\x1b[2J" in ton(project, "sql", query).stdout


def test_a_run_says_what_it_understood_of_the_data(project):
    save_pictures(project.root, 1)
    rows = [("0.png", "Size?", "", "7"), ("0.png", "Shade?", "dark|pale", "pale"), ("gone.png", "Size?", "", "8")]
    write_csv(project.root / "t.csv", [("File name", "Problem", "Choices", "Label"), *rows])
    write_experiment(project, {"model": "a/b", "dataset": {"path": "t.csv", "max_rejected": 0.5, "fractions": {}}})
    said = ton(project, "run", "exp", "--until", "dataset").stderr
    for line in [
        "Columns of t.csv: image ← File name; question ← Problem; answer ← Label; options ← Choices",
        "Splits: train 2",
        "number 1",
        "Rejected 1: there is no image file.",
        "B. pale\n      Reason in <think> tags, then give your choice in <answer> tags.\n    gold: B",
    ]:
        assert line in said


def test_score_takes_a_list_of_accepted_answers(project):
    lines = [
        {"completion": "couch", "answer": gold} for gold in (["sofa", "couch"], '["sofa", "couch"]', ["bed", "cot"])
    ]
    (project.root / "c.jsonl").write_text("\n".join(map(json.dumps, lines)))
    scored = ton(project, "score", "c.jsonl", "--kind", "text").stdout.splitlines()
    assert [json.loads(line)["correct"] for line in scored] == [True, True, False]


def test_a_failed_stage_gives_its_message_and_still_publishes(project, tiny):
    write_experiment(project, {"model": str(tiny("smolvlm")), "dataset": {"source": "table", "path": "gone.csv"}})
    done = ton(project, "run", "exp", check=False)
    assert done.returncode == 1
    assert "exp/dataset failed. dataset.path: there is no" in done.stderr
    assert project.warehouse.exists()


def test_init_lists_writes_and_never_overwrites(project):
    assert [line.split()[0] for line in ton(project, "init").stdout.splitlines()] == list(recipes())
    ton(project, "init", "smoke")
    file = project.root / "experiments/smoke.yaml"
    file.write_text("mine")
    assert "exists already" in ton(project, "init", "smoke", check=False).stderr
    assert file.read_text() == "mine"
    assert "Did you mean `quickstart`?" in ton(project, "run", "quikstart", check=False).stderr


def test_score_prints_a_line_for_each_completion(project):
    texts = [f"{SKIP}<answer>3</answer>", "<think>It is 3 now</think><answer>none</answer>"]
    (project.root / "c.jsonl").write_text("".join(json.dumps({"completion": t, "answer": 3}) + "\n" for t in texts))
    for flags, second in (([], False), (["--paper"], True)):
        lines = ton(project, "score", "c.jsonl", "--kind", "number", *flags).stdout.splitlines()
        assert list(map(json.loads, lines)) == [
            {"format_ok": True, "skipped": True, "correct": True},
            {"format_ok": True, "skipped": False, "correct": second},
        ]


def test_status_and_the_definitions_load_without_torch(project):
    modules = "ton_pipeline.cli.status, ton_pipeline.cli.run, ton_assets.definitions"
    code = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=project.root, text=True) == "False\n"


def test_a_temporary_folder_too_deep_for_a_socket_is_used_all_the_same(project):
    """Dagster's steps start from a server that listens on a socket there."""
    (deep := project.root / ("job" * 40)).mkdir()
    write_csv(project.root / "t.csv", [("question", "answer"), ("What is 1 + 1?", "2")])
    write_experiment(project, {"model": "not/there", "dataset": {"path": "t.csv", "fractions": {}}})
    environment = os.environ | {"TMPDIR": str(deep)}
    assert "examples" in ton(project, "run", "exp", "--until", "dataset", env=environment).stdout
    assert not [link for link in Path("/tmp").glob("ton-*/tmp") if link.resolve() == deep]
