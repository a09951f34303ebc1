import json

import pytest

from tests.helpers import DATA, ingest, needs_data, run, save_pictures, sql, write_csv
from ton_pipeline.errors import TonError

ROWS = [(f"What is {n} and 1?", n + 1) for n in range(30)]


def test_a_table_without_images_keeps_each_question_in_one_split(project):
    write_csv(project.root / "t.csv", [("question", "answer"), *ROWS, *((f"  {q.upper()}", a) for q, a in ROWS)])
    examples, rejects = ingest(project, warnings := [], path="t.csv")
    assert (len(examples), rejects, {example.images for example in examples}) == (60, [], {()})
    assert len({(example.answer, example.split) for example in examples}) == 30
    assert {example.split for example in examples} == {"train", "validation", "test"}
    assert warnings == []
    run(project, stages=["dataset"])
    assert sql(project, "select count(distinct group_id) from example_groups") == [(30,)]


@pytest.mark.parametrize(("fitted", "held_out"), [("train", "test"), ("train", "validation"), ("validation", "test")])
def test_a_held_out_question_that_is_also_fitted_on_is_reported(project, fitted, held_out):
    rows = [("One?", 1, fitted), ("Two?", 2, "train"), ("one ?", 1, held_out), ("Six?", 6, held_out)]
    write_csv(project.root / "t.csv", [("question", "answer", "split"), *rows])
    ingest(project, warnings := [], path="t.csv")
    assert [text.split(",")[0] for text in warnings] == [f"1 examples of `{held_out}` are also in `{fitted}`"]
    run(project, stages=["dataset"])
    seen = sql(project, "select question, matched_by from seen_in_training join examples using (example_id)")
    assert seen == [("one ?", "text")]


@pytest.mark.parametrize("cell", ["a/0.JPG", "['0.png', '1.png']"])
def test_images_under_an_unknown_name_are_not_passed_over(project, cell):
    write_csv(project.root / "t.csv", [("photo", "question", "answer"), (cell, "How many?", 1)])
    with pytest.raises(TonError, match="has no `image` column among photo"):
        ingest(project, path="t.csv")


def test_rows_with_and_without_an_image_mix_only_when_asked_to(project):
    save_pictures(project.root, 1)
    shown, plain = {"image": "0.png", "question": "How many?", "answer": 1}, {"question": "Two?", "answer": 2}

    def read(*records, **keys):
        (project.root / "t.json").write_text(json.dumps(records))
        return ingest(project, path="t.json", max_rejected=1, **keys)

    assert "dataset.image_optional" in read(shown, plain)[1][0]["reason"]
    with pytest.raises(TonError, match=r"dataset\.image_optional"):
        read(plain, shown)
    needing = [{"question": "What is in <image 1>?", "answer": 1}, {"question": "Where?", "answer": "[0.5, 0.5]"}]
    examples, rejects = read(plain, shown, *needing, image_optional=True)
    assert sorted((example.answer, len(example.images)) for example in examples) == [("1", 1), ("2", 0)]
    assert [reject["reason"] for reject in rejects] == [
        "the question refers to image 1, and the row has 0",
        "a `point` answer needs an image",
    ]


@needs_data
def test_gsm8k(project):
    examples, rejects = ingest(project, source="gsm8k", path=str(DATA / "gsm8k"), limit={"train": 500})
    assert (len(examples), rejects) == (500 + 1319, [])
    assert all(example.answer.lstrip("-").isdecimal() for example in examples)
    assert not any(mark in example.thought for example in examples for mark in ("<<", "####"))


@needs_data
def test_svamp_and_mawps_have_the_steps_of_their_equations(project):
    examples, rejects = ingest(project, source="svamp", path=str(DATA / "svamp"))
    assert (len(examples), rejects, sum(example.split == "test" for example in examples)) == (2921, [], 1000)
    worked = [example for example in examples if example.thought]
    assert len(worked) > 0.97 * len(examples)
    assert all(float(each.thought[:-1].split()[-1]) == pytest.approx(float(each.answer)) for each in worked)
    assert not any("number0" in example.question or " ?" in example.question for example in examples)
    assert {"9 + 27 = 36. 36 - 20 = 16.", "76 - 25 = 51."} <= {example.thought for example in worked}
