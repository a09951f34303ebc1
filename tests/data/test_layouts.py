"""Reasoning data as it is published gives the right example, or a stop that names the key."""

import json
import re

import pytest
import yaml

from tests.data.layouts import OTHERS, PASSAGE, PROSE, UNREAD, WITH_A_THOUGHT, WITHOUT_A_THOUGHT, Q, W, chat, read, user
from tests.helpers import DATA, ROOT, ingest, needs_data, save_pictures, write_csv
from ton_pipeline.answers.accepted import accepted
from ton_pipeline.answers.choices import options_in
from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.errors import TonError

PLAIN = {"question": Q, "answer": "12"}


@pytest.mark.parametrize("name", WITH_A_THOUGHT | WITHOUT_A_THOUGHT)
def test_each_layout_gives_the_same_example(project, name):
    (each,), _ = read(project, [(WITH_A_THOUGHT | WITHOUT_A_THOUGHT)[name]], warnings := [])
    assert (each.question, each.answer, each.kind, each.history, warnings) == (Q, "12", "number", (), [])
    assert each.thought == (W if name in WITH_A_THOUGHT else None)


@pytest.mark.parametrize("name", OTHERS)
def test_questions_in_parts_options_and_golds(project, name):
    record, question, answer = OTHERS[name]
    (each,), _ = read(project, [record])
    assert (each.question, each.answer) == (question or record["question"], answer)


@pytest.mark.parametrize("names", UNREAD)
def test_a_column_that_could_matter_stops_the_run_until_a_key_settles_it(project, names):
    cells, mapping = UNREAD[names]
    records = [{"question": "And one jug?", "answer": "4"}, PLAIN | cells]
    with pytest.raises(TonError) as caught:
        read(project, records)
    assert "line 2" in str(caught.value) and f"`dataset.columns: {{{mapping}}}`" in str(caught.value)
    assert f"`dataset.unused: [{names}]`" in str(caught.value)
    (each, _), _ = read(project, records, unused=names.split(", "))
    assert (each.question, each.thought) == (Q, None) and set(names.split(", ")) <= each.columns.keys()


@pytest.mark.parametrize("name", ["generations", "r1_response"])
def test_a_thought_in_a_column_of_replies_is_not_dropped_and_the_first_right_one_is_taken(project, name):
    wrong, right = "<think>Guess.</think>\\boxed{7}", f"<think>{W}</think>The answer is \\boxed{{12}}."
    records = [PLAIN | {name: [wrong, right] if name == "generations" else right}]
    with pytest.raises(TonError, match=re.escape(f"`dataset.columns: {{thought: [{name}]}}`")):
        read(project, records)
    assert read(project, records, columns={"thought": name})[0][0].thought == W
    assert read(project, [PLAIN | {name: wrong}], columns={"thought": name})[0][0].thought is None


def test_the_suggested_mappings_work(project):
    def one(record, **columns):
        return read(project, [record], columns=columns)[0][0]

    assert one(PLAIN | {"facts": ["One.", "Two."]}, question=["facts", "question"]).question == f"One.\nTwo.\n{Q}"
    assert one(chat("12") | {"support": PASSAGE}, question=["support", "messages"]).question == f"{PASSAGE}\n{Q}"
    assert one({"body": {"messages": [user(Q)]}, "answer": "12"}, question="body").question == Q
    with pytest.raises(TonError, match=r"thought: \[scratch\]"):
        one(chat("12", scratch=W))
    assert one(chat("12", scratch=W), thought="scratch").thought == W
    with pytest.raises(TonError, match=r"holds objects, with the fields text.*question: task\.FIELD"):
        one({"task": {"text": Q}, "answer": "12"}, question="task")
    assert one({"task": {"text": Q}, "answer": "12"}, question="task.text").question == Q


def test_a_label_beside_a_reply_or_in_a_log_may_be_no_answer(project):
    with pytest.raises(TonError, match="`label` could be the answer"):
        read(project, [{"prompt": Q, "completion": "7", "label": False}])
    logged = [{"messages": [user(Q)], "label": "sums"}]
    with pytest.raises(TonError, match="`label` could be the answer"):
        read(project, logged, golds="optional")
    assert read(project, logged, golds="optional", unused=["label"])[0][0].answer == ""
    assert read(project, logged, golds="optional", columns={"answer": "label"})[0][0].answer == "sums"
    assert read(project, [chat("12") | {"label": "sums"}])[0][0].answer == "12"


def test_prose_is_no_gold_unless_the_kind_is_named(project):
    records = [chat(reply, f"{Q} ({n})") for n, reply in enumerate(PROSE)]
    with pytest.raises(TonError, match=r"(?s)6 of 6 rows were rejected.*is prose.*dataset\.kind: text"):
        read(project, records)
    assert read(project, records[:1], kind="text")[0][0].answer == PROSE[0]


def test_a_reply_that_has_no_one_answer_is_rejected(project):
    cut_off = {"choices": [{"message": {"role": "assistant", "content": "1"}, "finish_reason": "length"}]}
    records = [
        chat("12"),
        chat(f"<think>{W}"),
        chat("So \\boxed{2} and \\boxed{3}."),
        {"messages": [user(Q)]} | cut_off,
    ]
    examples, reasons = read(project, records, max_rejected=1)
    assert len(examples) == 1
    assert [re.search("never ends|several different|is empty", reason)[0] for reason in reasons] == [
        *("never ends", "several different", "is empty")
    ]


def test_wrong_answers_become_options_with_the_gold_in_any_place(project):
    header = ("Question", "Correct Answer", "Incorrect Answer 1", "Incorrect Answer 2", "Incorrect Answer 3")
    write_csv(project.root / "t.csv", [header, *((f"Which is number {n}?", n, n + 1, n + 2, n + 3) for n in range(24))])
    examples, _ = ingest(project, path="t.csv")
    assert {each.answer for each in examples} == {*"ABCD"}
    for each in examples:
        options = options_in(each.question)
        assert len(options) == 4 and f"number {options['ABCD'.index(each.answer)]}?" in each.question


def test_a_padded_result_is_a_number_and_a_code_is_not(project):
    golds = {"Find 1045 modulo 1000.": "045", "What is the zip code?": "02134", "Repeat 007.": "007"}
    examples, _ = read(project, [{"problem": question, "answer": gold} for question, gold in golds.items()])
    right = [Scorer(project).match(each.kind, each.answer.lstrip("0"), each.answer).correct for each in examples]
    assert right == [True, False, False]


def test_rows_that_contradict_each_other_are_rejected(project):
    golds = [("Is kelp a fish?", "No"), ("Is kelp a fish?", "Yes"), ("Half?", "0.5"), ("Half?", "0.50")]
    examples, reasons = read(project, [{"question": q, "answer": a} for q, a in golds], max_rejected=1)
    assert [each.question for each in examples] == ["Half?"] * 2
    assert reasons == [f"the same question has different answers: see also t.jsonl line {n}" for n in (2, 1)]


def test_a_missing_header_is_named(project):
    write_csv(project.root / "t.csv", [("Which is odd?", 2, 3, "B"), ("Which is even?", 4, 5, "A")])
    with pytest.raises(TonError, match=r"has no header.*add a header"):
        ingest(project, path="t.csv")


@pytest.mark.parametrize(
    ("others", "iso"),
    [(["25/03/2021"], ["2021-04-03"]), (["03/25/2021"], ["2021-03-04"]), ([], []), (["25/03/2021", "03/25/2021"], [])],
)
def test_the_other_golds_show_whether_the_day_comes_first(project, others, iso):
    records = [{"question": f"Day {n}?", "answer": gold} for n, gold in enumerate(["03/04/2021", *others])]
    examples, _ = read(project, records)
    assert [accepted(each.answer) for each in examples] == [["03/04/2021", *iso], *([gold] for gold in others)]


def test_the_recipe_for_own_data_infers_the_kind(project):
    save_pictures(project.root / "data", 1)
    write_csv(project.root / "data/table.csv", [("image", "question", "answer"), ("0.png", "How full?", "0.5")])
    recipe = yaml.safe_load((ROOT / "ton_pipeline/recipes/own-data.yaml").read_text())
    (each,), _ = ingest(project, **recipe["dataset"])
    assert Scorer(project).match(each.kind, "0.50", each.answer).correct


@needs_data
def test_math500_and_bbh_are_read_whole(project):
    examples, rejects = ingest(project, path=str(file := DATA / "math500/test.jsonl"))
    given = [json.loads(line) for line in file.read_text().splitlines()]
    assert rejects == []
    assert {(each.question, each.answer) for each in examples} == {(r["problem"].strip(), r["answer"]) for r in given}
    assert all(each.thought for each in examples)
    tasks = sorted(DATA.glob("bbh/*.json"))
    for file in tasks:
        examples, rejects = ingest(project, path=str(file))
        wanted = sorted((r["input"].strip(), r["target"]) for r in json.loads(file.read_text())["examples"])
        assert (sorted((each.question, each.answer) for each in examples), rejects) == (wanted, [])
    assert len(tasks) == 10
