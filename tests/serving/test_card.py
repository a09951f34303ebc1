"""The model card can be handed round, and an export can be had after its experiment has changed."""

import re
import shutil

import pytest

from tests.helpers import made_once, run, sql, tiny_experiment, write_csv, write_experiment
from tests.release.stored import edit_experiment, unpack
from ton_pipeline import Model, TonError
from ton_pipeline.cli.export import export_arm
from ton_pipeline.data.examples import image_path
from ton_pipeline.project import Project
from ton_pipeline.runtime.store.files import read_json


def train(project, model):
    """Two kinds of answer. The words that tell them apart in training are swapped in half of the held-out rows."""
    shutil.copytree(model, project.root / "model")
    experiment = tiny_experiment(project, "model", grpo=None, dataset={"path": "data/t.csv"}, report={})
    kinds = [("1", "Ones."), ("cat", "Cats.")]
    rows = [
        (f"{word} {n}?", *kind, "train") for n in range(3) for word, kind in zip(("Count", "Name"), kinds, strict=True)
    ]
    words = zip(("Count", "Name", "Name", "Count"), kinds * 2, strict=True)
    rows += [(f"{word} {n + 7}?", *kind, "test") for n, (word, kind) in enumerate(words)]
    write_csv(project.root / "data/t.csv", [("question", "answer", "thought", "split"), *rows])
    experiment["sft"] |= {"steps": 25, "learning_rate": 0.01}
    experiment["evaluate"] |= {"max_tokens": 40}
    experiment["arms"] = {"ton": {}, "always-think": {"corpus": {"dropout": 0}}}
    write_experiment(project, experiment)
    run(project)


@pytest.fixture
def trained(project, shared, tiny):
    made = made_once(shared / "two-kinds", lambda root: train(Project(root), tiny("llama")))
    shutil.copytree(made, project.root, dirs_exist_ok=True)
    return project


def card(project, name="out"):
    export_arm(project, "exp", project.root / name, "ton", None)
    return (project.root / name / "README.md").read_text()


def table(text):
    return [line for line in text.splitlines() if line.startswith("| `")]


def test_it_names_the_task_the_data_the_other_models_scores_and_the_limits(trained):
    text = card(trained)
    assert "on `data/t.csv`, which has 6 training examples" in text and "of the kind `number` or `text`" in text
    assert "Decoding was greedy, with at most 40 output tokens" in text
    for name, arm, checkpoint in (
        ("this model", "ton", "sft"),
        ("the baseline, always-think", "always-think", "sft"),
        ("the base model", "ton", "base"),
    ):
        scope = f"arm = '{arm}' and checkpoint = '{checkpoint}' and mode = 'auto'"
        ((accuracy, skips, tokens),) = sql(
            trained, f"select accuracy, skip_rate, mean_tokens from skip_stats where {scope}"
        )
        assert f"| `test` | {name} | 4 | {accuracy:.1%} | {skips:.1%} | {tokens:.1f} |" in table(text)
    assert len({line.split("|", 3)[3] for line in table(text)}) > 2
    assert "dial" not in text and read_json(trained.root / "out/ton.json")["threshold"] is None


def test_the_rate_of_the_guessed_kind_is_held_out(trained):
    assert "That is right for 50.0% of 4 held-out questions" in card(trained)


def test_an_example_is_shown_as_text(exported):
    text = (exported("one")[1] / "README.md").read_text()
    assert re.search(r"\n\n    How many <script>alert\(1\)</script>\?\n\n    <think>.*<answer>1</answer>\n", text, re.S)
    assert all(line.startswith("    ") for line in text.splitlines() if "<script>" in line)


def test_after_an_edit_the_trained_model_is_exported_and_called_out_of_date(trained, capsys):
    before = card(trained, "before")
    edit_experiment(trained, dataset={"path": "data/t.csv", "max_pixels": 5000}, evaluate={"max_tokens": 50})
    run(trained, stages=["dataset"])
    capsys.readouterr()
    after = card(trained, "after")
    assert re.search(r"It is out of date: .*dataset.*5000", capsys.readouterr().out)
    assert "out of date" in after and "out of date" not in before and table(after) == table(before) != []
    for file in ("model.safetensors", "ton.json", "chat_template.jinja"):
        assert (trained.root / "after" / file).read_bytes() == (trained.root / "before" / file).read_bytes()
    assert Model(trained.root / "after").ask(None, "Count 1?").tokens


def test_an_adapter_is_not_merged_into_weights_that_have_changed(trained):
    with (trained.root / "model/model.safetensors").open("r+b") as weights:
        weights.seek(-4, 2)
        weights.write(b"\0\0\0\1")
    with pytest.raises(TonError, match="`model` has changed or moved since the arm `ton` was evaluated"):
        card(trained)


def test_an_arm_that_never_ran_is_refused(trained):
    edit_experiment(trained, arms={"ton": {}, "new": {"corpus": {"dropout": 0.9}}})
    with pytest.raises(TonError, match="`ton run exp --arm new` makes it"):
        export_arm(trained, "exp", trained.root / "out", "new", None)


def test_a_stale_arm_of_an_earlier_release_is_exported_with_its_objective(project):
    export_arm(unpack("project-38717cb", project), "exp", folder := project.root / "again", "routed", None)
    text = (folder / "README.md").read_text()
    assert "out of date" in text and '"grpo.think_price": 0.1' in text and text.count("think_price") == 1
    columns = "image_hash, question, mode, completion"
    rows = sql(
        project,
        f"select distinct {columns} from history.final_predictions join history.examples using (example_id) "
        "where arm = 'routed' order by all limit 3",
    )
    model = Model(folder)
    assert [model.ask(image_path(project, row[0]), *row[1:3]).completion for row in rows] == [r[3] for r in rows] != []
