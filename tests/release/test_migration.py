"""The upgrade of a store to format 2: whatever interrupts it, it ends the same, and it loses nothing."""

import itertools
import multiprocessing
import os
import shutil
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from filelock import FileLock

from tests.helpers import artifact, ingest, nodes, save_pictures, write_csv, write_experiment
from tests.release.stored import edit_experiment, files_under, read_again, unpack
from ton_pipeline.errors import TonError
from ton_pipeline.hashing import digest
from ton_pipeline.project import Project
from ton_pipeline.runtime.ledger import read_owners, write_owners
from ton_pipeline.runtime.store.artifacts import Store
from ton_pipeline.runtime.store.files import read_json, write_json

FORK = multiprocessing.get_context("fork")
KILLED = 9
SFT_IN_USE, OLDER_SFT = "5989c9430d58c40f9c46e2529bccac4a", "cd89281867d48599c6430837ccc0db2b"


@pytest.fixture
def old(tmp_path):
    """The oldest project, with one more SFT model, which lies at the key that the model in use must move to."""
    project = unpack("project-54aacca", Project(tmp_path / "old"))
    manifest = read_json(project.store / "sft" / SFT_IN_USE / "manifest.json")
    manifest["parameters"]["sft"]["examples_per_pass"] = 8
    key = digest("sft", manifest["parameters"], {name: each["content"] for name, each in manifest["parents"].items()})
    rival = shutil.copytree(project.store / "sft" / OLDER_SFT, project.store / "sft" / key)
    older = read_json(rival / "manifest.json")
    write_json(rival / "manifest.json", manifest | {"key": key, "content": older["content"], "files": older["files"]})
    for each in (key, SFT_IN_USE):
        write_json(project.end_state(each), each)
    return project


def copy_of(project, name):
    copy = Project(project.root.with_name(name))
    shutil.copytree(project.state, copy.state)
    return copy


def upgraded_files(project):
    copy = copy_of(project, "unbroken")
    Store(copy.store)
    return files_under(copy.state)


def opening(project, before_step=lambda step: None):
    """Opens the store in a process of its own, which calls `before_step` before each rename and each removal."""
    steps = itertools.count()

    def hook(event, _):
        if event in ("os.rename", "os.remove", "os.rmdir"):
            before_step(next(steps))

    def target():
        sys.addaudithook(hook)
        Store(project.store)

    process = FORK.Process(target=target, daemon=True)
    process.start()
    return process


def exit_code(process):
    process.join(60)
    return process.exitcode


def test_it_keeps_every_model_and_row_and_the_model_in_use_gets_the_key(old):
    def data(project):
        files = files_under(project.store).items()
        return {(name.split("/")[0], content) for name, content in files if not name.endswith(".json")}

    before, scores = data(old), pq.read_table(next(old.store.glob("scores/*/scores.parquet")))
    outputs = len(list(old.store.glob("*/*/manifest.json")))
    (scored,) = Store(old.store).outputs_of("scores")
    assert {stage for stage, _ in before - data(old)} <= {"scores"}
    assert pq.read_table(scored.folder / "scores.parquet", columns=scores.column_names) == scores

    stages = [folder.name for folder in old.store.glob("*/")]
    stored = {each.key: each for stage in stages for each in Store(old.store).outputs_of(stage)}
    assert len(stored) == outputs and all(each.folder.name == key for key, each in stored.items())
    parents = [parent for each in stored.values() for parent in each.parents.values()]
    assert all(stored[parent["key"]].content == parent["content"] for parent in parents)
    assert artifact(read_again(old), "sft").parameters["sft"]["examples_per_pass"] == 2
    assert read_json(old.end_state(artifact(old, "sft").key)) == SFT_IN_USE
    assert read_json(old.store / "format.json") == 2


def test_a_list_of_owners_follows_the_new_keys(old):
    write_owners(old, read_owners(old))
    sft, grpo = artifact(read_again(old), "sft"), artifact(old, "grpo")
    (owner,) = read_owners(old)[grpo.key]
    assert owner.asset == "exp/ton/grpo" and sft.key in owner.ancestors


@pytest.mark.slow
@pytest.mark.ci
def test_a_kill_at_any_step_ends_as_an_unbroken_upgrade_does(old):
    write_owners(old, read_owners(old))
    before, expected, formats = files_under(old.store), upgraded_files(old), set()
    for last in itertools.count():
        project = copy_of(old, "killed")
        code = exit_code(opening(project, lambda step, last=last: step == last and os._exit(KILLED)))
        if code == 0:
            break
        assert code == KILLED
        formats.add(found := read_json(project.store / "format.json"))
        if found == 1:  # the older version can still use it
            assert before.items() <= files_under(project.store).items(), last
        Store(project.store)
        kept = {name: content for name, content in files_under(project.state).items() if not name.endswith(".draft")}
        assert kept == expected, last
        shutil.rmtree(project.root)
    assert formats == {1, 2}


@pytest.mark.parametrize("pause_in_format", [1, 2])
def test_a_second_process_waits_for_the_first(old, pause_in_format):
    expected, paused, resume = upgraded_files(old), FORK.Event(), FORK.Event()

    def pause(step):
        if read_json(old.store / "format.json") == pause_in_format:
            paused.set()
            resume.wait(60)

    first = opening(old, pause)
    assert paused.wait(60)
    second = opening(old)
    second.join(0.5)
    waited = second.is_alive()
    resume.set()
    assert (waited, exit_code(first), exit_code(second)) == (True, 0, 0)
    assert files_under(old.state) == expected


@pytest.mark.parametrize("lock", ["runs/any/lock", "store/sft/any.lock"])
def test_it_refuses_while_an_older_version_is_running(old, lock):
    before = files_under(old.state)
    with FileLock(old.state / lock), pytest.raises(TonError, match="older ton-pipeline is running"):
        Store(old.store)
    assert files_under(old.state) == before


def test_a_damaged_format_file_does_not_hide_an_old_store(old):
    expected = upgraded_files(old)
    (old.store / "format.json").write_text("")
    Store(old.store)
    assert files_under(old.state) == expected


def test_scores_without_parsed_answers_gain_them(old):
    (folder,) = old.store.glob("scores/*/")
    records = [
        {"completion": "<think>a</think><answer> 4\n</answer>", "format_ok": True},
        {"completion": "<answer>4</answer><answer>5</answer>", "format_ok": False},
    ]
    file, manifest = folder / "scores.parquet", read_json(folder / "manifest.json")
    pq.write_table(pa.Table.from_pylist(records), file)
    write_json(folder / "manifest.json", manifest | {"files": {file.name: file.stat().st_size}})
    (scores,) = Store(old.store).outputs_of("scores")
    assert pq.read_table(file)["predicted_answer"].to_pylist() == ["4", None]
    assert scores.content == manifest["content"]


def test_arms_that_ran_at_different_precisions_each_keep_theirs(old):
    run = read_json(old.state / "history/exp/ton/sft.json")
    run["parameters"]["precision"] = "bfloat16"
    write_json(old.state / "history/exp/half/sft.json", run)
    edit_experiment(old, arms={"ton": {}, "half": {}}, report={"arm": "ton"})
    precisions = {node.arm: node.params.precision for node in nodes(old) if node.stage.name == "sft"}
    assert (precisions["ton"], precisions["half"]) == ("float32", "bfloat16")


@pytest.mark.parametrize(("inferred_then", "kind"), [(False, "text"), (True, "number")])
def test_numbers_stay_text_only_where_they_were_stored_before_kinds_were_inferred(project, inferred_then, kind):
    save_pictures(project.root, 1)
    write_csv(project.root / "t.csv", [("image", "question", "answer"), ("0.png", "Q?", "4")])
    ingest(project, path="t.csv", kind="text")
    stored = artifact(project, "dataset")
    figures = stored.metrics if inferred_then else {"examples": 1}
    write_json(stored.folder / "manifest.json", stored.manifest | {"figures": figures})
    write_json(project.store / "format.json", 1)

    write_experiment(project, {"model": "a/b", "dataset": {"path": "t.csv"}})
    assert ingest(project, path="t.csv")[0][0].kind == kind
    assert ingest(project, path="t.csv", kind="auto")[0][0].kind == "number"
