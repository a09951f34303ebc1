"""A write that fails says so in a line, and no way of ending an export leaves a hidden folder for good."""

import os
import resource
import shutil
import signal
from contextlib import contextmanager

import pytest
from typer.testing import CliRunner

from tests.helpers import write_csv
from ton_pipeline.cli.app import app
from ton_pipeline.errors import TonError
from ton_pipeline.serving.writing import new_folder


@contextmanager
def files_of_at_most(size):
    """Writes then fail in the system call, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def ton(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@pytest.fixture
def export(exported, tmp_path):
    root = shutil.copytree(exported("one")[0].root, tmp_path / "project")
    return lambda: ton("export", "exp", tmp_path / "out/model", "--project", root)


def test_an_export_without_room_says_where(export, exported, tmp_path, monkeypatch):
    @contextmanager
    def cramped(folder):
        with (
            files_of_at_most((exported("one")[1] / "model.safetensors").stat().st_size // 2),
            new_folder(folder) as draft,
        ):
            yield draft

    monkeypatch.setattr("ton_pipeline.serving.export.new_folder", cramped)
    with pytest.raises(TonError, match=r"out/model cannot be written: .*File too large.*has room"):
        export()
    assert os.listdir(tmp_path / "out") == []


def test_a_terminated_export_removes_its_draft(export, tmp_path, monkeypatch):
    def terminate(*_):
        assert callable(signal.getsignal(signal.SIGTERM))
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("ton_pipeline.serving.export.save_processor", terminate)
    assert (export().exit_code, os.listdir(tmp_path / "out")) == (143, [])


def test_the_next_export_removes_the_draft_of_a_killed_one_and_no_other_folder(tmp_path):
    (mine := tmp_path / ".export-settings/notes").mkdir(parents=True)
    with new_folder(tmp_path / "running") as running:
        running.mkdir()
        shutil.copytree(running.parent, tmp_path / ".export-killed00")
        with new_folder(tmp_path / "next") as draft:
            draft.mkdir()
    assert sorted(os.listdir(tmp_path)) == [mine.parent.name, "next", "running"]


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.parquet"])
def test_predict_without_room_keeps_its_replies_for_the_next_run(exported, tmp_path, name):
    project, folder = exported("one")
    write_csv(tmp_path / "t.csv", [("image", "note"), (project.root / "data/0.png", os.urandom(2**21).hex())])
    command = ["predict", folder, tmp_path / "t.csv", "--out", tmp_path / name]
    with pytest.raises(TonError, match=f"{name} cannot be written: .*File too large"), files_of_at_most(2**20):
        ton(*command)
    assert sorted(os.listdir(tmp_path)) == [f"{name}.progress", "t.csv"]
    assert ton(*command).exit_code == 0
    assert sorted(os.listdir(tmp_path)) == [name, "t.csv"]
