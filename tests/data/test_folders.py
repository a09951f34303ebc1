"""Data sets that are folders: of tables, of images, and of detection annotations."""

import json
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.helpers import DATA, ingest, needs_data, picture, write_csv
from ton_pipeline.answers.accepted import accepted
from ton_pipeline.errors import TonError
from ton_pipeline.runtime.store.files import write_json


def put(project, name, content=None):
    (file := project.root / "d" / name).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(content) if content is not None else picture(name, (100, 50)).save(file)
    return file


def found(project, **keys):
    examples, rejects = ingest(project, path="d", **keys)
    assert rejects == []
    return sorted((each.split, each.question, each.answer) for each in examples)


def test_an_image_folder_with_metadata(project):
    for split in ("train", "val"):
        put(project, f"{split}/a.png")
    put(project, "train/metadata.jsonl", json.dumps({"file_name": "a.png", "question": "Lit?", "answer": "yes"}))
    write_csv(project.root / "d/val/metadata.csv", [("file_name", "question", "answer"), ("a.png", "Lit?", "no")])
    assert found(project) == [("train", "Lit?", "yes"), ("validation", "Lit?", "no")]


def test_an_image_folder_without_metadata(project):
    for name in ("train/owl/1.png", "train/test tube/1.JPG", "test/owl/1.png", "train/owl/.hidden.png"):
        put(project, name)
    asked = "What does the image show?\nChoose one of: owl; test tube"
    assert found(project) == [("test", asked, "owl"), ("train", asked, "owl"), ("train", asked, "test tube")]
    assert {question for _, question, _ in found(project, question="What?")} == {"What?"}


def parquet(project, name, labels):
    rows = [
        {"image": put(project, f".{name}{n}.png").read_bytes(), "question": "Q?", "answer": a}
        for n, a in enumerate(labels)
    ]
    pq.write_table(pa.Table.from_pylist(rows), project.root / "d" / f"{name}-00000-of-00001.parquet")


def test_a_files_name_gives_its_split(project):
    for name in ("train", "testmini", "minival", "part"):
        parquet(project, name, "a")
    assert [split for split, *_ in found(project)] == ["minival", "testmini", "train", "train"]


def test_a_limit_takes_a_seeded_sample_of_a_sorted_file(project):
    parquet(project, "train", "a" * 40 + "b" * 40)
    keys = {"path": "d", "limit": {"train": 20}, "fractions": {}}
    first, other = (ingest(project, seed=seed, **keys)[0] for seed in (0, 1))
    assert 5 <= Counter(each.answer for each in first)["b"] <= 15
    assert len(first) == len(other) == 20
    assert {each.example_id for each in first} != {each.example_id for each in other}


# In pixels of 100x50.
OBJECTS = {"train": [("cup", 10, 10, 20, 20), ("cup", 50, 0, 100, 25)], "test": [("pen", 0, 25, 50, 50)]}


def voc(project):
    for split, objects in OBJECTS.items():
        put(project, f"JPEGImages/{split}1.jpg")
        put(project, f"ImageSets/Main/{split}.txt", f"{split}1\n")
        corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
        box = "<object><name>{}</name><bndbox>" + corners + "</bndbox></object>"
        size = "<size><width>100</width><height>50</height></size>" if split == "train" else ""
        put(
            project,
            f"Annotations/{split}1.xml",
            f"<annotation>{size}{''.join(box.format(*o) for o in objects)}</annotation>",
        )


def coco(project):
    for split, objects in OBJECTS.items():
        put(project, f"{split}2017/1.jpg")
        boxes = [
            {"image_id": 1, "category_id": len(n) + ord(n[0]), "bbox": [x, y, r - x, b - y]}
            for n, x, y, r, b in objects
        ]
        images = [{"id": 1, "file_name": "1.jpg", "width": 100, "height": 50}]
        categories = [{"id": len(name) + ord(name[0]), "name": name} for name in ("cup", "pen")]
        content = {"images": images, "annotations": boxes, "categories": categories}
        write_json(project.root / f"d/annotations/instances_{split}2017.json", content)


def yolo(project):
    put(project, "data.yaml", "names: {0: cup, 1: pen}")
    for split, labels in {"train": "0 .15 .3 .1 .2\n0 .75 .25 .5 .5\n", "test": "1 0 .5 .5 .5 .5 1 .2 .9"}.items():
        put(project, f"images/{split}/1.jpg")
        put(project, f"labels/{split}/1.txt", labels)


@pytest.mark.parametrize("layout", [voc, coco, yolo])
def test_each_layout_of_boxes_gives_the_same_questions(project, layout):
    layout(project)
    count = "How many instances of {} are in the image?".format
    assert [(split, question, accepted(gold)) for split, question, gold in found(project, source=layout.__name__)] == [
        ("test", count("cup"), ["0"]),
        ("test", count("pen"), ["1"]),
        ("test", "Point to the pen.", ["[0.0, 0.5, 0.5, 1.0]"]),
        ("train", count("cup"), ["2"]),
        ("train", count("pen"), ["0"]),
        ("train", "Point to any one cup.", ["[0.5, 0.0, 1.0, 0.5]", "[0.1, 0.2, 0.2, 0.4]"]),
    ]
    examples, _ = ingest(project, source=layout.__name__, path="d", questions=["point"])
    assert len({each.images for each in examples}) == len(examples) == 2
    with pytest.raises(TonError, match=f"`source: {layout.__name__}`"):
        ingest(project, path="d")
    with pytest.raises(TonError, match="Did you mean `cup`"):
        ingest(project, source=layout.__name__, path="d", classes=["cups"])


def test_a_broken_annotation_costs_only_its_image(project):
    voc(project)
    put(project, "Annotations/test1.xml", "<annotation>")
    examples, rejects = ingest(project, source="voc", path="d", max_rejected=1)
    assert (len(examples), [reject["source_row"] for reject in rejects]) == (2, ["Annotations/test1.xml"])


@needs_data
def test_bccd(project):
    keys = {"source": "voc", "path": str(DATA / "bccd"), "classes": ["WBC"], "use": {"train": "test"}}
    examples, rejects = ingest(project, **keys)
    names = (DATA / "bccd/ImageSets/Main/test.txt").read_text().split()
    cells = sum((DATA / f"bccd/Annotations/{name}.xml").read_text().count(">WBC<") for name in names)
    counts = [int(each.answer) for each in examples if each.kind == "number"]
    assert (len(counts), sum(counts), rejects) == (len(names), cells, [])
    assert sum(len(accepted(each.answer)) for each in examples if each.kind == "point") == cells
