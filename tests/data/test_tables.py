import json

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.helpers import ingest, picture, save_pictures, write_csv
from ton_pipeline.errors import TonError
from ton_pipeline.runtime.store.files import write_json

HEADER = ["image", "question", "answer"]
ROWS = [[f"img/{n}.png", f"Größe, {n}?", answer] for n, answer in enumerate(["None", "NA", "007", "1.10", "0"])]
CLEAN = sorted((question, answer) for _, question, answer in ROWS)


@pytest.fixture(autouse=True)
def images(project):
    save_pictures(project.root / "img", 40)


def read(project, name="t.csv", **options):
    examples, rejects = ingest(project, source="table", path=name, **options)
    assert rejects == []
    return sorted((each.question, each.answer) for each in examples)


def text(separator=",", header=HEADER, rows=ROWS):
    return "".join(separator.join(f'"{c}"' if "," in c else c for c in row) + "\n" for row in [header, *rows])


SAVED = {
    "clean": text(),
    "semicolons": text(";"),
    "tabs": text("\t"),
    "space after the comma": text(", "),
    "byte-order mark": "\ufeff" + text(),
    "windows line ends": text().replace("\n", "\r\n"),
    "windows paths": text().replace("/", "\\"),
    "capitals": text(header=[" Image", "QUESTION ", "Answer"]),
    "empty rows": "\n,,\n" + text().replace("\n", "\n,,\n\n"),
    "title": 'Parts, 12" batch;;\nexported today\n\n' + text(";"),
    "sep line": "sep=;\n" + text(";"),
    "empty columns": text().replace("\n", ",,\n"),
    "no last line end": text().rstrip(),
    "joined files": text(rows=ROWS[:2]) + text(rows=ROWS[2:]),
}


@pytest.mark.parametrize("variant", SAVED)
def test_a_csv_as_people_save_it(project, variant):
    (project.root / "t.csv").write_bytes(SAVED[variant].encode())
    assert read(project) == CLEAN


def test_every_format_keeps_answers_as_typed(project):
    records = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
    lines = [json.dumps(record).replace('"1.10"', "1.10").replace('"0"', "0") for record in records]
    (project.root / "t.jsonl").write_text("\n\n".join(lines))
    (project.root / "t.json").write_text(f"[{','.join(lines)}]")
    pq.write_table(pa.Table.from_pylist(records), project.root / "t.parquet")
    book = openpyxl.Workbook()
    for row in [["Parts"], [], HEADER, *ROWS]:
        book.active.append(row)
    for cell, value, shown in (("C6", 7, "000"), ("C7", 1.1, "0.00"), ("C8", 0, "General")):
        book.active[cell].value, book.active[cell].number_format = value, shown
    book.save(project.root / "t.xlsx")
    assert [read(project, f"t.{ending}") for ending in ("jsonl", "json", "parquet", "xlsx")] == [CLEAN] * 4


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (text().encode("cp1252"), {}, "set `dataset.encoding`"),
        (
            b"image;question;answer\nimg/0.png;Q?;2,5\n",
            {"kind": "number"},
            "row 2: the answer `2,5` has a decimal comma",
        ),
        (b'image,question,answer\nimg/0.png,"Q?,2\nimg/1.png,Q?,3\n', {}, "line 2: a quote opens and never closes"),
        (b"image,answer,Answer\n", {}, "two columns are called `answer`"),
        (b"image,label\nimg/0.png,a\n", {}, "`dataset.question`"),
        (text().encode(), {"columns": {"answer": "anser"}}, "no column `anser`. Did you mean `answer`?"),
        (b"image,question,answer\nimg/0.png,One, or two?,2\n", {}, "more cells than the header"),
        (b"image,question,answer\nimg/0.png,Q?,left\n", {"kind": "point"}, "does not match itself as `point`"),
        (b"image,question,answer\nimg/0.png,Q?," + b"7" * 3000, {}, "over the limit of 2,000"),
        (b"", {}, "is empty"),
    ],
    ids=range(10),
)
def test_a_bad_or_ambiguous_file_names_the_cause(project, content, options, message):
    (project.root / "t.csv").write_bytes(content)
    with pytest.raises(TonError) as caught:
        read(project, **options)
    assert message in str(caught.value)


def test_the_remedies_work(project):
    (project.root / "t.csv").write_bytes("Foto;Frage;Maß\n0.png;Größe?;1.002,5\n".encode("cp1252"))
    columns = {"image": "Foto", "question": "Frage", "answer": "Maß"}
    options = {"encoding": "cp1252", "decimal": ",", "kind": "number", "columns": columns, "image_root": "img"}
    assert read(project, **options) == [("Größe?", "1002.5")]


def test_labels_with_one_question_and_groups_that_stay_together(project):
    rows = [(f"img/{n}.png", ["dent", "Ok", "ok"][n % 3], n // 4) for n in range(40)]
    write_csv(project.root / "t.csv", [("image", "label", "Batch No."), *rows])
    options = {"question": "Which?", "offer_labels": True, "group_by": "Batch No.", "fractions": {"test": 0.5}}
    examples, _ = ingest(project, source="table", path="t.csv", **options)
    assert {each.question for each in examples} == {"Which?\nChoose one of: dent; ok"}
    assert len({(each.columns["batch_no"], each.split) for each in examples}) == 10
    assert {each.split for each in examples} == {"train", "test"}


QUESTION, REPLY = "<image>\nHow many bolts?", "<think>Two and one.</think><answer> 3 </answer>"


@pytest.mark.parametrize(
    "record",
    [
        {"image": "img/0.png", "question": QUESTION, "answer": 3},
        {"images": ["img/0.png"], "problem": QUESTION, "answer": "3"},
        {"image": "img/0.png", "problem": "How many bolts?", "solution": "<answer> 3 </answer>"},
        {
            "images": ["img/0.png"],
            "conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": REPLY}],
        },
        {
            "images": ["img/0.png"],
            "messages": [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": REPLY}],
        },
        {
            "images": [{"path": "img/0.png"}],
            "prompt": [{"role": "user", "content": QUESTION}],
            "reward_model": {"ground_truth": "3"},
        },
    ],
)
def test_other_trainers_records(project, record):
    write_json(project.root / "t.json", [record])
    (each,), _ = ingest(project, source="table", path="t.json")
    assert (len(each.images), each.question, each.answer) == (1, "How many bolts?", "3")
    assert each.thought == ("Two and one." if REPLY in json.dumps(record) else None)


def test_two_images_stay_two_and_markers_must_agree(project):
    two = {"images": ["img/0.png", "img/1.png"], "answer": "a"}
    write_json(project.root / "t.json", [two | {"question": "<image><image>Which?"}, two | {"question": QUESTION}])
    (each,), (reject,) = ingest(project, source="table", path="t.json", max_rejected=1)
    assert len(set(each.images)) == 2
    assert reject["reason"] == "the question has 1 <image> markers for 2 images"


def test_splits_from_different_sources(project):
    (project.root / "t.csv").write_text(text())
    splits = {"drawn": {"source": "scenes", "scenes": 2}}
    examples, _ = ingest(project, source="table", path="t.csv", splits=splits)
    assert (
        sorted((each.split, each.kind) for each in examples)
        == [("drawn", "number")] * 4 + [("train", "number")] * 2 + [("train", "text")] * 3
    )


@pytest.mark.parametrize("limit", [{}, {"train": 4}])
@pytest.mark.parametrize("large", [False, True])
def test_a_hub_data_set_is_read_at_its_pinned_commit_and_sampled(project, monkeypatch, limit, large):
    """The real `datasets` library reads a local copy of a repository, which is sorted by its label."""
    features = datasets.Features(
        {
            "image": datasets.Image(),
            "problem": datasets.Value("string"),
            "label": datasets.ClassLabel(names=["ok", "dent"]),
        }
    )
    for split, count in (("train", 8), ("test", 2)):
        rows = [{"image": picture(f"{split}{n}"), "problem": "Which?", "label": 2 * n // count} for n in range(count)]
        datasets.Dataset.from_list(rows, features).to_parquet(
            project.root / f"repo/data/{split}-00000-of-00001.parquet"
        )
    load, calls = datasets.load_dataset, []

    def local(name, config, revision, streaming):
        calls.append((name, revision, streaming))
        return load(str(project.root / "repo"), streaming=streaming, cache_dir=str(project.root / "hub"))

    monkeypatch.setattr("ton_pipeline.data.sources.hub.WHOLE_GB", -1 if large else 1)
    monkeypatch.setattr(datasets, "load_dataset", local)
    monkeypatch.setattr("ton_pipeline.runtime.store.pins._look_up", lambda *_: "c" * 40)
    examples, _ = ingest(project, source="hub", name="some/set", limit=limit)
    assert calls[-1] == ("some/set", "c" * 40, bool(limit) and large)
    assert sorted(each.split for each in examples) == ["test"] * 2 + ["train"] * limit.get("train", 8)
    assert {each.answer for each in examples if each.split == "train"} == {"ok", "dent"}
