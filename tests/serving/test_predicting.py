import csv
import json
from dataclasses import asdict
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image
from typer.testing import CliRunner

import ton_pipeline
from tests.helpers import PreemptedError, write_csv
from ton_pipeline.cli.app import app
from ton_pipeline.errors import TonError
from ton_pipeline.serving.answering import Answerer
from ton_pipeline.serving.questions import QuestionReader
from ton_pipeline.serving.settings import ExportSettings

ADDED = ["answer", "thought", "skipped", "p_skip", "completion", "tokens", "frame", "kind", "content", "truncated"]
ADDED += ["error"]


@pytest.fixture
def images(exported):
    return exported("mixed")[0].root / "data"


@pytest.fixture
def predict(exported, images, tmp_path):
    def command(table, out="out.jsonl", *flags, kinds="mixed", status=0):
        arguments = [exported(kinds)[1], tmp_path / table, "--out", tmp_path / out, *flags]
        root = [] if (tmp_path / table).is_dir() else ["--image-root", images]
        done = CliRunner().invoke(app, ["predict", *map(str, [*root, *arguments])], catch_exceptions=False)
        assert done.exit_code == status, done.output
        lines = (tmp_path / out).read_text().splitlines() if out.endswith("jsonl") else []
        return [json.loads(line) for line in lines], done.output

    return command


@pytest.fixture
def asked(monkeypatch):
    """The number of prompts in each batch that reached the model. A None in the list stops the next batch but one."""
    sizes, generate = [], Answerer.replies

    def spy(self, prompts, *rest):
        if sizes[:1] == [None] and len(sizes) > 1:
            raise PreemptedError
        sizes.append(len(prompts))
        return generate(self, prompts, *rest)

    monkeypatch.setattr(Answerer, "replies", spy)
    return sizes


@pytest.mark.parametrize("mode", ["auto", "think", "skip", "dial"])
def test_batches_give_what_asking_one_by_one_gives(exported, images, mode):
    model, table = ton_pipeline.Model(exported("mixed")[1]), pd.read_csv(images / "t.csv", nrows=7).iloc[::-1]
    table = table[["image", "question", "options"]].set_axis(list("abcdefg"))
    questions = table.question + table.options.map({"few|lots": "\nA. few\nB. lots"}).fillna("")
    p_skips = [
        model.ask(images / image, question).p_skip for image, question in zip(table.image, questions, strict=True)
    ]
    threshold = sum(sorted(p_skips)[2:4]) / 2 if mode == "dial" else None
    out = model.predict(table, mode, threshold, image_root=images, batch_size=3)
    assert list(out) == [*table, *ADDED] and out[list(table)].equals(table) and out.error.isna().all()
    for (_, row), question in zip(out.iterrows(), questions, strict=True):
        reply = asdict(model.ask(images / row.image, question, mode, threshold))
        assert {name: None if row[name] != row[name] else row[name] for name in reply} == reply | {
            "p_skip": pytest.approx(reply["p_skip"], rel=1e-3)
        }
    assert mode != "dial" or out.skipped.nunique() == 2


def test_a_frame_may_hold_pictures_paths_and_bytes(exported, images):
    model, file = ton_pipeline.Model(exported("one")[1]), images / "0.png"
    cells = [Image.open(file), file, str(file), {"bytes": file.read_bytes()}, [file], None]
    out = model.predict(pd.DataFrame({"Image": cells, "Answer": 1}))  # the question is that of training
    assert out.p_skip[:5].tolist() == pytest.approx([out.p_skip[0]] * 5, rel=1e-3)
    assert (out.Answer.tolist(), out.predicted_answer[0], out.error[5]) == ([1] * 6, "1", "the row has no image")
    assert list(model.predict(pd.DataFrame({"image": []}))) == ["image", *ADDED]


def test_a_bad_row_costs_only_itself_and_is_all_that_is_asked_again(predict, asked, tmp_path, images):
    (tmp_path / "broken.png").write_text("no image")
    rows = [("0.png", "How many?"), (tmp_path / "late.png", "How many?"), (tmp_path / "broken.png", "How many?")]
    rows += [("1.png", ""), ("1.png", "<|im_end|>"), ("1.png", "How", "many?"), ("2.png", "How many?")]
    write_csv(tmp_path / "t.csv", [("image", "question"), *rows, rows[0]])
    out, said = predict("t.csv", status=3)
    causes = [None, "no image file", "not in an image", "question is empty", "control token", "more cells", None, None]
    assert [cause and cause in row["error"] for cause, row in zip(causes, out, strict=True)] == [
        c and True for c in causes
    ]
    assert [row["completion"] is None for row in out] == [bool(cause) for cause in causes]
    assert "3 of 8 rows" in said and asked == [2]
    (tmp_path / "late.png").write_bytes((images / "0.png").read_bytes())
    again, _ = predict("t.csv", status=3)
    assert asked == [2, 1] and again[1]["completion"] == out[0]["completion"] and again[2:] == out[2:]


def test_an_interrupted_run_goes_on_unless_its_options_changed(predict, asked, tmp_path):
    write_csv(tmp_path / "t.csv", [("image", "question"), *((f"{n}.png", "How many?") for n in range(5))])
    whole, _ = predict("t.csv", "whole.jsonl", "--batch-size", 2)
    for out, flags, batches in (("same.jsonl", [], [2, 1]), ("other.jsonl", ["--mode", "think"], [2, 2, 1])):
        asked[:] = [None]
        with pytest.raises(PreemptedError):
            predict("t.csv", out, "--batch-size", 2)
        assert not (tmp_path / out).exists()
        with (tmp_path / f"{out}.progress").open("a") as journal:
            journal.write('\n["cut sh')
        asked.clear()
        rows, _ = predict("t.csv", out, "--batch-size", 2, *flags)
        assert asked == batches and (rows == whole) == (not flags)
    assert not list(tmp_path.glob("*.progress"))


def test_a_table_as_people_save_it_gives_the_clean_ones_answers(predict, tmp_path):
    write_csv(
        tmp_path / "clean.csv", [("image", "question"), ("0.png", "How many dots?"), ("1.png", "Point to a dot.")]
    )
    text = "Dots, März\r\n\r\nPhoto;QUESTION\r\n.\\0.png;<image>How many dots? \r\n;\r\n1.png;Point to a dot.\r\n"
    (tmp_path / "saved.csv").write_text(text, encoding="cp1252")
    with pytest.raises(TonError, match="set `--encoding`"):
        predict("saved.csv")
    with pytest.raises(TonError, match="no image column among photo, question"):
        predict("saved.csv", "a.jsonl", "--encoding", "cp1252")
    saved, _ = predict("saved.csv", "a.jsonl", "--encoding", "cp1252", "--image-column", "photo")
    assert [row["p_skip"] for row in saved] == [row["p_skip"] for row in predict("clean.csv")[0]]
    assert list(saved[0]) == ["Photo", "QUESTION", *ADDED]


def test_every_format_keeps_the_rows_own_cells(predict, tmp_path):
    own = [{"id": 7, "note": "=1+1", "tags": ["a", 1.5]}, {"id": "007", "answer": "é"}]
    (tmp_path / "t.jsonl").write_text("\n".join(json.dumps({"image": "0.png", **row}) for row in own))
    out, said = predict("t.jsonl", "out.jsonl", "--question", "How many dots?")
    assert [{name: row[name] for name in each} for row, each in zip(out, own, strict=True)] == own
    assert "`predicted_answer`" in said
    for name in ("out.csv", "out.parquet"):
        predict("t.jsonl", name, "--question", "How many dots?")
    first, second = csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines(keepends=True))
    assert (first["note"], first["tags"], second["id"], second["answer"]) == ("'=1+1", '["a", 1.5]', "007", "é")
    assert pd.read_parquet(tmp_path / "out.parquet").id.tolist() == ["7", "007"]
    again, _ = predict("out.parquet", "again.jsonl", "--question", "How many dots?")
    assert [row["predicted_completion"] for row in again] == [row["completion"] for row in out]


def test_a_conversation_is_asked_with_its_earlier_turns(predict, exported, images, tmp_path):
    history = [{"role": "user", "content": "Point to a dot."}, {"role": "assistant", "content": "[0.5, 0.5]"}]
    question = {"role": "user", "content": "<image>How many dots?"}
    rows = [{"image": "0.png", "messages": messages} for messages in ([*history, question], [question])]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    model, (out, _) = ton_pipeline.Model(exported("mixed")[1]), predict("t.jsonl")
    p_skips = [model.ask(images / "0.png", "How many dots?", history=each).p_skip for each in (history, [])]
    assert [row["p_skip"] for row in out] == pytest.approx(p_skips, rel=1e-3) != p_skips[::-1]


def test_a_passage_joins_its_question_unless_training_left_it_out(exported):
    settings, row = ExportSettings.read(exported("mixed")[1]), {"image": "0.png", "Context": "There are two dots here."}

    def asked(row, unused=(), **named):
        reader = QuestionReader(settings.model_copy(update={"unused": unused}), Path(), "t.csv", named=named)
        return reader.read([row])[0].text

    assert asked(row | {"question": "How many?"}) == "There are two dots here.\n\nHow many?"
    assert asked(row | {"question": "How many?"}, unused=["context"]) == "How many?"
    assert asked({"image": "0.png", "input": "How many?"}, question="input") == "How many?"


def test_a_folder_is_a_table_of_its_images(predict, tmp_path, images):
    (tmp_path / "new/day 1").mkdir(parents=True)
    for name in ("day 1/b.PNG", "a.png", ".hidden.png", "notes.txt"):
        (tmp_path / "new" / name).write_bytes((images / "0.png").read_bytes())
    assert [(row["image"], row["answer"]) for row in predict("new", kinds="one")[0]] == [
        ("a.png", "1"),
        ("day 1/b.PNG", "1"),
    ]
    with pytest.raises(TonError, match="give `--question`"):
        predict("new", "mixed.jsonl")


def test_no_file_is_overwritten(predict, tmp_path):
    write_csv(tmp_path / "t.csv", [("image", "question"), ("0.png", "How many?")])
    (tmp_path / "mine.csv").write_text("mine")
    for name in ("t.csv", "mine.csv"):
        (tmp_path / f"{name}.progress").touch()
    for out, message in (("t.csv", "the table itself"), ("mine.csv", "exists already"), ("out.txt", r"one of \.csv")):
        with pytest.raises(TonError, match=message):
            predict("t.csv", out)
    assert (tmp_path / "mine.csv").read_text() == "mine"


def test_an_answer_is_replaced_only_by_the_same_rows(predict, asked, tmp_path):
    header, first, failing = ("id", "image", "question"), (1, "0.png", "How many?"), (2, "none.png", "How many?")
    write_csv(tmp_path / "t.csv", [header, first, failing])
    write_csv(tmp_path / "other.csv", [header, (1, "1.png", "How many?")])
    write_csv(tmp_path / "renumbered.csv", [header, (7, *first[1:])])
    before, _ = predict("t.csv", status=3)
    written = (out := tmp_path / "out.jsonl").read_bytes()
    for table, *flags in (
        ["other.csv"],
        ["renumbered.csv"],
        ["t.csv", "--image-root", tmp_path],
        ["t.csv", "--mode", "skip"],
    ):
        with pytest.raises(TonError, match="would lose, to 1 of its rows"):
            predict(table, "out.jsonl", *flags)
        assert out.read_bytes() == written

    out.write_bytes(written + b'{"note": "mine"}\n')
    with pytest.raises(TonError, match="exists already"):
        predict("t.csv")
    out.write_bytes(written)
    write_csv(tmp_path / "t.csv", [header, (2, "1.png", "How many?"), first])
    after, _ = predict("t.csv")
    assert (after[1], after[0]["error"], asked) == (before[0], None, [1, 1])
    assert not list(tmp_path.glob("*.progress"))


def test_a_file_that_appears_during_the_run_is_kept(predict, tmp_path, monkeypatch):
    write_csv(tmp_path / "t.csv", [("image", "question"), ("0.png", "How many?")])
    out, generate = tmp_path / "out.jsonl", Answerer.replies
    monkeypatch.setattr(Answerer, "replies", lambda *given: out.write_text("theirs") and generate(*given))
    with pytest.raises(TonError, match="exists already"):
        predict("t.csv")
    assert out.read_text() == "theirs"
