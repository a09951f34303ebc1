import pytest

import ton_pipeline
from tests.helpers import run, sql, tiny_experiment, write_csv, write_experiment
from ton_pipeline.cli.export import export_arm
from ton_pipeline.errors import TonError

ASKED = {
    "number": ("How many dots?", "", "2"),
    "point": ("Point to a dot.", "", "[0.5, 0.5]"),
    "choice": ("How many dots?", "few|lots", "B"),
}


def test_each_kind_is_asked_as_it_was_trained(project, tiny):
    experiment = tiny_experiment(project, tiny("qwen2_5_vl"), sft=None, grpo=None, dataset={"path": "data/t.csv"})
    rows = [(f"{n}.png", *row, split) for n, split in enumerate(["train", "test"]) for row in ASKED.values()]
    write_csv(project.root / "data/t.csv", [("image", "question", "options", "answer", "split"), *rows])
    write_experiment(project, experiment)
    run(project)
    export_arm(project, "exp", project.root / "out", None, None)
    model = ton_pipeline.Model(project.root / "out")
    columns = "kind, source_image, question, completion, p_skip, predicted_answer"
    evaluated = sql(project, f"select {columns} from predictions join examples using (example_id) where mode = 'auto'")
    assert {kind for kind, *_ in evaluated} == ASKED.keys()
    for kind, image, question, completion, p_skip, answer in evaluated:
        reply = model.ask(project.root / image, question)
        assert (reply.completion, reply.answer, reply.p_skip) == (completion, answer, pytest.approx(p_skip, 1e-3, 0))
        other = model.ask(project.root / image, question, kind="number" if kind == "point" else "point")
        assert other.p_skip != pytest.approx(p_skip, 1e-3, 0)
    with pytest.raises(TonError, match="not trained on the kind `text`"):
        model.ask(project.root / image, question, kind="text")
