"""A log of chat requests, with few golds or none."""

import pytest

from tests.data.layouts import Q, assistant, chat, read, system, user
from tests.helpers import artifact, ingest, nodes, run, save_pictures, sql, write_csv, write_experiment
from ton_pipeline.cli.dataset_summary import understood
from ton_pipeline.data.examples import subject_of, training_examples
from ton_pipeline.errors import TonError
from ton_pipeline.example import Turn

TUTOR = "You are a tutor. Explain in two sentences, then end with 'Final answer: N'."


def test_rows_without_golds_need_a_key_that_the_error_names(project):
    records = [{"question": Q, "answer": "12"}, {"question": "Write a pep talk."}]
    for given in (records, records[1:]):
        with pytest.raises(TonError, match=r"dataset\.golds: optional"):
            read(project, given)
    examples, rejects = read(project, records, golds="optional")
    assert ([(each.answer, each.kind) for each in examples], rejects) == ([("12", "number"), ("", "text")], [])


def test_a_table_of_prompts_keeps_its_options_and_system_prompts(project):
    rows = [("prompt", "options", "system", "response"), ("Which?", "['up', 'down']", TUTOR, "A")]
    write_csv(project.root / "t.csv", rows)
    (each,), _ = ingest(project, path="t.csv", golds="optional")
    assert (each.question, each.answer, each.kind) == ("Which?\nA. up\nB. down", "", "choice")
    assert each.history == (Turn("system", TUTOR),)


@pytest.mark.parametrize(
    "logged",
    [
        lambda question, reply: chat(reply, question),
        lambda question, reply: {"prompt": question, "response": reply},
        lambda question, reply: {"request": {"messages": [user(question)]}, "response": {"choices": [{"text": reply}]}},
    ],
)
def test_a_logged_reply_is_no_gold_beside_the_users_golds(project, logged):
    records = [logged("One?", "1"), logged("Two?", "3") | {"answer": "2"}, logged("Write a pep talk.", "You got this.")]
    examples, _ = read(project, records, golds="optional")
    assert [each.answer for each in examples] == ["", "2", ""]
    examples, reasons = read(project, records, max_rejected=1)
    assert ([each.answer for each in examples], len(reasons)) == (["2"], 2)
    examples, _ = read(project, records[:2], columns={"answer": []})
    assert [each.answer for each in examples] == ["1", "3"]


def test_only_rows_with_a_gold_are_trained_on(project):
    records = [{"question": Q, "answer": "12"}, chat("4", "And one jug?")]
    examples, _ = read(project, records, golds="optional", fractions={})
    assert [each.answer for each in training_examples(examples)] == ["12"]
    with pytest.raises(TonError, match="SFT and GRPO need golds"):
        training_examples(examples[1:])


@pytest.mark.parametrize("golds", ["required", "optional"])
def test_a_conversation_keeps_its_turns_and_stays_in_one_split(project, golds):
    records = []
    for n in range(20):
        first = [system(TUTOR), user(f"What is {n} and 1?"), assistant(f"Add one. Final answer: {n + 1}")]
        records += [{"messages": first}, {"messages": [*first, user("And twice that?"), assistant(str(2 * n + 2))]}]
    examples, rejects = read(project, records, golds=golds)
    later = [each for each in examples if each.question == "And twice that?"]
    assert (len(later), len(examples), rejects) == (20, 40 if golds == "optional" else 60, [])
    for each in later:
        n = int(each.history[1].text.split()[2])
        assert each.history == tuple(Turn(turn["role"], turn["content"]) for turn in records[2 * n]["messages"])
        assert each.answer == ("" if golds == "optional" else str(2 * n + 2))
    assert len({(subject_of(each), each.split) for each in examples}) == 20
    assert {each.split for each in later} == {"train", "validation", "test"}
    run(project, stages=["dataset"])
    assert sql(project, "select count(distinct group_id) from example_groups") == [(20,)]
    assert sql(project, "select distinct text from turns where position = 0") == [(TUTOR,)]
    assert sql(project, "from seen_in_training") == []


def test_with_optional_golds_not_a_character_is_changed(project):
    turns = [system("You are a helpful assistant."), assistant("Hello! "), user(" Hi\r\n"), user("<image> is a tag.")]
    asked = f"{Q}\r\nPlease reason step by step, and put your final answer within \\boxed{{}}. /think\n"
    (each,), _ = read(project, [{"body": {"messages": [*turns, user(asked)]}}], golds="optional")
    assert (each.history, each.question) == (tuple(Turn(turn["role"], turn["content"]) for turn in turns), asked)


def test_a_system_prompt_is_part_of_the_content(project):
    contents = set()
    for prompt in ("Use litres.", "Use pints."):
        read(project, [{"messages": [system(prompt), user(Q), assistant("12")]}])
        contents.add(artifact(project, "dataset").content)
    assert len(contents) == 2


def test_a_request_is_one_example_and_an_untrained_reply_none(project):
    earlier = [user(Q), assistant("13", weight=0), user("Try again.")]
    for record in ({"messages": [*earlier, assistant("12", weight=1)]}, {"messages": earlier, "answer": "12"}):
        (each,), _ = read(project, [record])
        assert (each.history, each.answer) == ((Turn("user", Q), Turn("assistant", "13")), "12")


@pytest.mark.parametrize("inline", [True, False])
def test_each_turn_keeps_its_images(project, inline):
    save_pictures(project.root, 2)

    def shown(text, name):
        parts = [{"type": "image_url", "image_url": {"url": name}}, {"type": "text", "text": text}]
        return user(parts if inline else f"<image>\n{text}")

    turns = [user("Ready?"), assistant("yes"), shown("Red?", "0.png"), assistant("no"), shown("This?", "1.png")]
    record = {"messages": [*turns, assistant("yes")]} | ({} if inline else {"images": ["0.png", "1.png"]})
    examples, _ = read(project, [chat("4", "And one jug?"), record], golds="optional")
    assert [(each.question, len(each.images), [turn.images for turn in each.history]) for each in examples] == [
        ("And one jug?", 0, []),
        ("Ready?", 0, []),
        ("Red?", 1, [0, 0]),
        ("This?", 2, [0, 0, 1, 0]),
    ]
    assert examples[3].history[2].text == "Red?" and examples[3].images[:1] == examples[2].images
    assert len({subject_of(each) for each in examples[1:]}) == len({each.split for each in examples[1:]}) == 1


def test_what_a_model_here_cannot_be_given_is_rejected(project):
    audio = user([{"type": "input_audio", "input_audio": {"data": "AA"}}])
    records = [chat("12"), chat("12") | {"tools": [{"name": "add"}]}, chat("", tool_calls=[{}]), {"messages": [audio]}]
    examples, reasons = read(project, records, golds="optional", max_rejected=1)
    assert len(examples) == 1
    assert all(part in reason for part, reason in zip(["offers tools", "a tool", "audio"], reasons, strict=True))


def test_the_summary_shows_three_examples_message_by_message(project):
    follow_up = {"messages": [system(TUTOR), user(Q), assistant("12"), user("And twice that?")], "answer": "24"}
    records = [follow_up, {"messages": [user(Q)], "answer": "12"}, *(chat("Go!", f"Cheer {n}.") for n in range(9))]
    read(project, records, golds="optional")
    prompt = {"system": "Be kind.", "thinks": True}
    write_experiment(project, {"model": "a/b", "prompt": prompt, "dataset": {"path": "t.jsonl", "golds": "optional"}})
    asking = next(node.params for node in nodes(project) if node.stage.name == "predictions")
    said = " ".join(" ".join(understood(project, artifact(project, "dataset"), asking)).split())
    assert said.count("as the model will see it") == 3 and "9 of the examples have no gold" in said
    assert f"system: {TUTOR} user: {Q} assistant: 12 user: And twice that?" in said
    assert f"system: Be kind. user: {Q}" in said and "<think>" not in said
    assert all(gold in said for gold in ("gold: 24", "gold: 12", "An example without a gold"))
