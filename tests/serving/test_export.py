"""An export answers as it was evaluated: in this package, in plain transformers and through a server."""

import json
import socket
import stat
import sys

import pytest
from PIL import Image

import ton_pipeline
from tests.helpers import model_source, sql, ton
from tests.serving.exports import (
    SCRIPT,
    assert_served_as_evaluated,
    bare_asker,
    evaluated,
    served,
    with_the_card,
)
from ton_pipeline.cli.export import ask_model
from ton_pipeline.cli.serve import serve
from ton_pipeline.errors import TonError
from ton_pipeline.example import Example
from ton_pipeline.serving.servers import server_for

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
    assert [(threshold,)] == sql(project, "select distinct threshold from thresholds")


def test_a_given_kind_overrules_the_question(exported):
    project, folder = exported("mixed")
    assert sql(project, "select distinct kind from examples order by all") == [("choice",), ("number",), ("point",)]
    model, (image, question, *_, p_skip) = ton_pipeline.Model(folder), evaluated(project)[0]
    assert model.ask(image, question, kind="point").p_skip != pytest.approx(p_skip, 1e-3, 0)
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


@both
def test_the_cards_program_applies_a_threshold(exported, kinds):
    project, folder = exported(kinds)
    rows = evaluated(project)
    assert with_the_card(folder, 0, rows, sys.executable if kinds == "one" else None) == [row[3] for row in rows]


@pytest.mark.parametrize("kinds", [pytest.param("one", marks=pytest.mark.slow), "mixed"])
def test_the_server_gives_the_thought_and_the_answer_apart(exported, kinds):
    project, folder = exported(kinds)
    blank = json.loads((folder / "ton.json").read_text())["blank_ids"]
    forcing = {
        "chat_template_kwargs": {"enable_thinking": True},
        "generation_config": json.dumps({"begin_suppress_tokens": blank}),
    }
    with served(folder) as client:
        assert_served_as_evaluated(client, project, folder.name, "reasoning_content", forcing)


def test_what_cannot_be_served_is_refused(exported, monkeypatch):
    _, folder = exported("one")
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(TonError, match=r"in use\. Set `--port`"):
        serve(folder, "auto", taken.getsockname()[1], None, [], trust=False)
    monkeypatch.setattr("ton_pipeline.machine.has", lambda _: False)
    with pytest.raises(TonError, match="vLLM is not installed"):
        server_for(folder, "vllm", 8000, None)
    with pytest.raises(TonError, match=r"has no ton\.json"):
        server_for(folder.parent, "auto", 8000, None)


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


def test_the_commands(exported, capsys):
    project, folder = exported("one")
    ask_model(
        folder, [project.root / "data/0.png"], f"How many {SCRIPT}?", "skip", None, None, trust=False, as_json=False
    )
    answer, how = capsys.readouterr().out.splitlines()[-2:]
    assert (answer, how[:10]) == ("1", "It skipped")
    assert "exists already" in ton(project, "export", "exp", folder, check=False).stderr
    assert "no arm `tom`" in ton(project, "export", "exp", "new", "--arm", "tom", check=False).stderr
