import json
import shutil
from collections import Counter

import pytest
from PIL import Image

from tests.helpers import DATA, artifact, ingest, needs_data, picture, save_pictures
from ton_pipeline.errors import TonError
from ton_pipeline.runtime.store.files import write_json


def counts(examples):
    return Counter(each.split for each in examples)


def test_scenes_bring_worked_thoughts_for_hard_questions_only(project):
    examples, _ = ingest(project, source="scenes", scenes=20)
    assert Counter((each.columns["difficulty"], bool(each.thought)) for each in examples) == {
        ("easy", False): 20,
        ("hard", True): 20,
    }
    assert all(each.thought.endswith(f"= {each.answer}.") for each in examples if each.thought)


@pytest.mark.parametrize("source", ["clevr", "superclevr", "geoqa", "aitz", "geometry3k", "tabmwp"])
def test_missing_data_prints_its_address_and_its_place(project, source):
    with pytest.raises(TonError, match=rf"(?s)https://.*so that this exists: {project.root}/nowhere"):
        ingest(project, source=source, path="nowhere")


def test_cogent_in_its_official_layout(project):
    for split in ("trainA", "valA", "valB", "testB"):
        name = f"CLEVR_{split}_000000.png"
        (project.root / "c/images" / split).mkdir(parents=True)
        picture(split).save(project.root / "c/images" / split / name)
        entry = {"split": split, "image_filename": name, "question": "How many cubes?"}
        entry |= {} if split == "testB" else {"answer": "2", "program": [{"function": "count"}]}
        other = entry | {"question": "Any?", "answer": "yes", "program": [{"function": "exist"}]}
        write_json(
            project.root / f"c/questions/CLEVR_{split}_questions.json",
            {"questions": [entry, other][: len(entry) - 3 or 1]},
        )
    examples, _ = ingest(project, source="clevr", path="c", questions=["counting"])
    assert counts(examples) == {"train": 1, "test": 1, "cogent_b": 1}


def test_geo170k_with_its_choices(project):
    release = project.root / "g" / "Geo170K"
    (release / "images").mkdir(parents=True)
    for name in "ab":
        picture(name).save(release / f"images/{name}.png")
    asked = (
        "First perform reasoning, then finally select the question from the choices.\nQuestion: x?\nChoices:\nA:1\nB:2"
    )
    turns = [{"value": f"<image>\n{asked}"}, {"value": "Twice one is 2.\nAnswer:B"}]
    write_json(release / "qa_tuning.json", [{"image": "a.png", "conversations": turns}])
    write_json(release / "test_questions.jsonl", {"question_id": 0, "image": "b.png", "text": asked})
    write_json(release / "test_answers.jsonl", {"question_id": 0, "text": "A"})
    examples, _ = ingest(project, source="geoqa", path="g", questions="choices")
    assert {(each.split, each.question, each.answer, each.thought) for each in examples} == {
        ("train", "x?\nChoices:\nA:1\nB:2", "B", "Twice one is 2."),
        ("test", "x?\nChoices:\nA:1\nB:2", "A", None),
    }


@needs_data
@pytest.mark.parametrize(
    ("options", "rows", "images"),
    [
        ({"source": "clevr", "path": "CLEVR_v1.0"}, 267, 267),
        ({"source": "clevr", "path": "clevr_generator_output", "questions": ["all"]}, 200, 20),
        ({"source": "clevr", "path": "clevr_generator_output", "questions": ["items", "shape"]}, 80, 20),
        ({"source": "superclevr", "path": "super_clevr", "questions": "items"}, 10, 10),
        ({"source": "superclevr", "path": "super_clevr", "questions": "all"}, 463, 5),
    ],
)
def test_real_counting_data(project, options, rows, images):
    examples, rejects = ingest(project, **options | {"path": str(DATA / options["path"])})
    assert (len(examples), len({each.images for each in examples}), rejects) == (rows, images, [])
    assert not {"True", "False"} & {each.answer for each in examples}


@needs_data
def test_real_geometry3k_and_the_diagrams_that_its_splits_share(project):
    use = {"train": "validation", "test": "test"}
    examples, rejects = ingest(project, source="geometry3k", path=str(DATA / "geometry3k"), use=use)
    assert (counts(examples), rejects) == ({"train": 300, "test": 601}, [])
    assert 60 <= artifact(project, "dataset").metrics["overlap"]["test"] <= 80


@needs_data
@pytest.mark.parametrize(
    ("source", "name", "rows"),
    [("superclevr", "superclevr_test200_counting_problems.jsonl", 200), ("geoqa", "geoqa_test_prompts.jsonl", 754)],
)
def test_the_papers_test_lists_with_stand_in_images(project, source, name, rows):
    shutil.copy(DATA / "r1v" / name, project.root)
    for line in (project.root / name).read_text().splitlines():
        file = project.root / json.loads(line)["image_path"]
        file.parent.mkdir(parents=True, exist_ok=True)
        picture(file.name, (8, 8)).save(file)
    examples, rejects = ingest(project, source=source, path=".")
    assert (counts(examples), rejects) == ({"test": rows}, [])


@needs_data
def test_the_real_aitz_episode(project):
    examples, _ = ingest(project, source="aitz", path=str(DATA / "android_in_the_zoo"), history=2)
    steps = sorted(examples, key=lambda each: each.columns["episode_step"])
    assert [json.loads(step.answer) for step in steps] == [
        {"action": "home"},
        {"action": "scroll", "direction": "up"},
        {"action": "click", "point": [0.607, 0.498]},
        {"action": "complete"},
    ]
    assert all(step.thought for step in steps)
    assert len(counts(steps)) == 1
    assert [line[:2] for line in steps[3].question.splitlines()[2:-1]] == ["2.", "3."]


def test_receipts_show_their_difficulty_in_the_image_alone(project):
    examples, _ = ingest(project, source="scenes", task="receipts", scenes=100)
    assert {each.question for each in examples} == {"What is the total?"}
    assert 60 <= sum(each.columns["difficulty"] == "easy" for each in examples) <= 80
    assert 0 < sum(each.thought is None for each in examples) < 20
    for each in examples:
        darkest, _ = Image.open(each.images[0]).convert("L").crop((0, 200, 256, 256)).getextrema()
        assert (darkest < 128) == (each.columns["difficulty"] == "easy")
        if each.thought:
            a, b, c = map(int, each.thought.split(".")[0].removeprefix("I see ").split(","))
            assert each.thought.endswith(f". {a} + {b} = {a + b}. {a + b} + {c} = {each.answer}.")
            assert int(each.answer) == a + b + c


def test_tabmwp_puts_options_and_units_in_the_question(project):
    root, plain = project.root / "data/tabmwp", {"ques_type": "q", "ans_type": "a", "grade": 3, "unit": None}
    save_pictures(root / "tables", 2)
    chosen = {"question": "Who?", "choices": ["Ann", "Bo, Jr."], "answer": "Ann", "solution": "Look.\n\n Ann won.\n"}
    summed = {"question": "How much?", "choices": None, "answer": "1,200.50", "unit": "$", "solution": "Add."}
    write_json(root / "problems_dev1k.json", {"0": plain | chosen})
    write_json(root / "problems_test1k.json", {"1": plain | summed})
    examples, _ = ingest(project, source="tabmwp")
    assert sorted((e.split, e.question, e.kind, e.answer, e.thought) for e in examples) == [
        ("test", "How much? (Unit: $)", "number", "1,200.50", "Add."),
        ("validation", "Who?\nOptions: Ann; Bo, Jr.", "text", "Ann", "Look.\nAnn won."),
    ]
    with pytest.raises(TonError, match=r"problems_train\.json"):
        ingest(project, source="tabmwp", problems="all")


@needs_data
def test_the_real_tabmwp(project):
    examples, rejects = ingest(project, source="tabmwp", path=str(DATA / "tabmwp"))
    assert (counts(examples), rejects) == ({"validation": 1000, "test": 700}, [])
    assert all(each.thought for each in examples)
