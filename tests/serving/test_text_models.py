"""From a table without images to an export."""

import json
import re
import shutil

import pandas as pd
import pytest
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from tests.helpers import example, model_source, picture, run, sql, tiny_experiment, write_csv, write_experiment
from ton_pipeline import Model, TonError
from ton_pipeline.answers.prompts import think_prompt
from ton_pipeline.cli.app import app
from ton_pipeline.cli.export import export_arm


@pytest.mark.parametrize("family", ["llama", pytest.param("olmo2", marks=pytest.mark.slow)])
def test_the_export_answers_as_it_was_evaluated(project, tiny, family):
    experiment = tiny_experiment(project, tiny(family), tuning={"rank": 32})
    rows = [(f"What is {'1 + ' * n}1?", 1, "Ones.", "train" if n < 4 else "test") for n in range(6)]
    write_csv(project.root / "data/t.csv", [("question", "answer", "thought", "split"), *rows])
    experiment["sft"] |= {"steps": 20, "learning_rate": 0.01}
    experiment["evaluate"] |= {"checkpoints": ["grpo"], "max_tokens": 40}
    write_experiment(project, experiment)
    run(project)
    export_arm(project, "exp", folder := project.root / "export", None, None)
    model, card = Model(folder), {}
    exec(re.search("```py\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1], card)
    ask = card["load"](folder)
    evaluated = sql(project, "select question, mode, completion from predictions join examples using (example_id)")
    assert len(evaluated) == 6
    for question, mode, completion in evaluated:
        assert model.ask(None, question, mode).completion == completion
        if mode == "auto":
            assert ask(question) == ask([{"type": "text", "text": question}]) == completion
            assert model.predict(pd.DataFrame({"Question": [question]})).completion[0] == completion
    question, _, completion = next(row for row in evaluated if row[1] == "auto")
    said = CliRunner().invoke(app, ["ask", str(folder), question, "--json"], catch_exceptions=False).stdout
    assert json.loads(said)["completion"] == completion
    with pytest.raises(TonError, match="reads only text"):
        model.ask(picture(0), question)


def test_a_text_only_model_refuses_an_example_with_an_image(project, tiny):
    with pytest.raises(TonError, match="reads only text, and example e0 has an image"):
        model_source(project, tiny("llama")).prompter.prompt(example(project.root, 0), think_prompt)


def test_a_checkpoint_that_lacks_weights_is_refused(project, tiny):
    file = shutil.copytree(tiny("llama"), project.root / "model") / "model.safetensors"
    save_file({name: weight.clone() for name, weight in load_file(file).items() if name != "lm_head.weight"}, file)
    with pytest.raises(TonError, match=r"drawn at random: lm_head\.weight\."):
        model_source(project, file.parent).load()


def test_a_bare_question_is_refused_where_the_prompt_was_made_from_other_columns_too(project, tiny):
    experiment = tiny_experiment(project, tiny("llama"), sft=None, grpo=None, prompt={"template": "mine.py:ask"})
    (project.root / "mine.py").write_text(
        "def ask(e):\n    return f\"Shop {e.columns['shop']}: {e.question} Briefly.\"\n"
    )
    write_csv(
        project.root / "data/t.csv", [("question", "answer", "shop", "split"), *(("1?", 1, n, "test") for n in "AB")]
    )
    write_experiment(project, experiment)
    run(project)
    export_arm(project, "exp", folder := project.root / "export", None, None)
    model = Model(folder)
    with pytest.raises(TonError, match=r"send the whole message.*`Shop … Briefly\.`"):
        model.ask(None, "1?")
    query = "select shop, completion from predictions join examples using (example_id) where mode = 'auto' order by 1"
    assert [(shop, model.ask(None, f"Shop {shop}: 1? Briefly.").completion) for shop in "AB"] == sql(project, query)
    assert "Send the whole message, as the function `mine.py:ask`" in (folder / "README.md").read_text()
