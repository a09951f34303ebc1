"""An export answers as it was evaluated: in this package, in plain transformers and in vLLM."""

import json
import shutil
import stat

import pytest
from PIL import Image
from typer.testing import CliRunner

import ton_pipeline
from tests.helpers import model_source, sql, ton
from tests.serving.exports import NEEDS_VLLM, SCRIPT, bare_asker, evaluated, in_vllm, wide
from ton_pipeline.cli.app import app
from ton_pipeline.cli.export import export_arm
from ton_pipeline.errors import TonError
from ton_pipeline.example import Example
from ton_pipeline.runtime.store.files import read_json, write_json

both = pytest.mark.parametrize("kinds", ["one", "mixed"])


@both
def test_the_class_gives_the_evaluated_completions(exported, kinds):
    project, folder = exported(kinds)
    model = ton_pipeline.Model(folder)
    for image, question, mode, completion, p_skip in evaluated(project):
        reply = model.ask(image, question, mode)
        assert (reply.completion, reply.p_skip) == (completion, pytest.approx(p_skip, rel=1e-3))
        if mode != "auto":
            threshold = p_skip * (0.99 if mode == "skip" else 1.01)
            assert model.ask(Image.open(image), question, "dial", min(1, threshold)).completion == completion
    with pytest.raises(TonError, match="no image file"):
        model.ask("missing.png", "How many?")
    with pytest.raises(TonError, match="`predict` answers a table"):
        model.ask(image, ["How many?", "Which?"])
    threshold = json.loads((folder / "ton.json").read_text())["threshold"]
    assert [(threshold,)] == (sql(project, "select distinct threshold from thresholds where met") or [(None,)])


def test_a_given_kind_overrules_the_question(exported):
    project, folder = exported("mixed")
    assert sql(project, "select distinct kind from examples order by all") == [("choice",), ("number",), ("point",)]
    model, (image, question, *_, p_skip) = ton_pipeline.Model(folder), evaluated(project)[0]
    as_point = model.ask(image, question, kind="point")
    assert as_point.kind == "point" and as_point.p_skip != pytest.approx(p_skip, 1e-3, 0)
    for question, kind in sql(project, "select distinct question, kind from examples"):
        assert model.ask(image, question).kind == kind
    with pytest.raises(TonError, match="not trained on the kind `text`"):
        model.ask(image, question, kind="text")


@both
def test_bare_questions_give_the_evaluated_completions_in_plain_transformers(exported, kinds):
    project, folder = exported(kinds)
    ask = bare_asker(folder)
    for image, question, mode, completion, _ in evaluated(project):
        if mode == "auto":
            assert ask(image, question) == completion
        elif mode == "skip":
            assert completion.partition("</think><answer")[2].removeprefix(">") == ask(
                image, question, enable_thinking=False
            ).removeprefix(">")


@pytest.mark.parametrize("adapter", [pytest.param(each, marks=NEEDS_VLLM) for each in (False, True)])
def test_the_cards_program_gives_the_evaluated_completions_in_vllm(shared, tiny, tmp_path, adapter):
    project, _ = wide(shared, tiny)
    export_arm(project, "exp", folder := tmp_path / "out", None, None, adapter=adapter)
    rows = [row for row in evaluated(project) if row[2] == "auto"]
    assert in_vllm(folder, [row[:2] for row in rows], *[tiny("wide")] * adapter) == [row[3] for row in rows]


@both
def test_an_export_as_a_base_model_is_asked_as_its_own_base_is(exported, tiny, kinds):
    project, folder = exported(kinds)
    example = Example("", "", (evaluated(project)[0][0],), "", "", "text")
    models = [folder, tiny("smolvlm" if kinds == "one" else "qwen2_5_vl")]
    ours, theirs = (model_source(project, each).prompter.prompt(example, lambda *_: "Describe it.") for each in models)
    assert ours.ids == theirs.ids


def test_others_may_read_the_weights_as_they_may_the_card(exported):
    _, folder = exported("one")
    assert {stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()} == {
        stat.S_IMODE((folder / "README.md").stat().st_mode)
    }


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


def test_the_dial_says_its_threshold_and_without_one_is_the_models_own_choice(exported, tmp_path):
    project, folder = exported("one")
    folder, image = shutil.copytree(folder, tmp_path / "export"), project.root / "data/0.png"
    (tmp_path / "t.csv").write_text(f"image\n{image}\n")
    own_choice = ton_pipeline.Model(folder).ask(image, "").skipped
    for number, (stored, flags, said, skipped) in enumerate(
        [
            (None, ["--mode", "dial"], "no threshold of its own", own_choice),
            (1.0, ["--mode", "dial"], "The threshold is 1.0, the export's own", False),
            (1.0, ["--mode", "dial", "--threshold", 0], "The threshold is 0.0, as given", True),
            (0.0, ["--threshold", 1], "The threshold is 1.0, as given", False),
        ]
    ):
        write_json(folder / "ton.json", read_json(folder / "ton.json") | {"threshold": stored})
        out = tmp_path / f"{number}.jsonl"
        assert said in command("predict", folder, tmp_path / "t.csv", "--out", out, *flags)
        assert read_json(out)["skipped"] == skipped


def test_the_commands(exported):
    project, folder = exported("one")
    answer, how = command("ask", folder, project.root / "data/0.png", f"How many {SCRIPT}?", "--mode=skip").splitlines()
    assert (answer, how[:10]) == ("1", "It skipped")
    assert "exists already" in ton(project, "export", "exp", folder, check=False).stderr
    assert "no arm `tom`" in ton(project, "export", "exp", "new", "--arm", "tom", check=False).stderr
