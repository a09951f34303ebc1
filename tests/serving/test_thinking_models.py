"""The export of a model that already thinks is asked, sampled and read as the original is."""

import json

import pytest
from transformers import AutoTokenizer

from tests.helpers import made_once, plan, run, sql, tiny_experiment, write_csv, write_experiment
from tests.serving.exports import in_process
from ton_pipeline import Model
from ton_pipeline.cli.export import export_arm
from ton_pipeline.packed.sequences import Cutoff, Generation
from ton_pipeline.project import Project
from ton_pipeline.serving.chat import Chat
from ton_pipeline.serving.loading import Export
from ton_pipeline.stages.baseline import with_pinned_baseline

HISTORY = [
    {"role": "system", "content": "You are a tutor. End with 'Final answer: N'."},
    {"role": "user", "content": "What is 2 + 2?"},
    {"role": "assistant", "content": "Final answer: 4"},
]
MESSAGES = [*HISTORY, {"role": "user", "content": " And twice that?\n"}]


@pytest.fixture(scope="module")
def folder(shared, tiny):
    def export(root):
        project = Project(root)
        experiment = tiny_experiment(project, tiny("smollm3"), sft=None, grpo=None, prompt={"template": "verbatim"})
        rows = [(f"My secret {n}?", answer, "test") for n, answer in enumerate(["1", "cat"])]
        write_csv(root / "data/t.csv", [("question", "answer", "split"), *rows])
        write_experiment(project, experiment | {"dataset": {"path": "data/t.csv"}})
        with_pinned_baseline(plan(project), "exp")
        run(project)
        export_arm(project, "exp", root / "export", None, None)

    return made_once(shared / "exported-thinker", export) / "export"


class Scripted:
    """An engine that keeps what it was asked, and writes one text."""

    def __init__(self, prompter, text):
        self.ids, self.asked = prompter.target(text), []

    def generate(self, requests, max_tokens, temperature):
        self.asked += [(request, temperature) for request in requests]
        return [Generation(self.ids[:max_tokens], len(self.ids) > max_tokens) for _ in requests]


def scripted(folder, text, **body):
    """The reply's message, and what the engine was asked."""
    export = Export(folder)
    engine = Scripted(export.prompter, text)
    _, completion = Chat(export, engine, ()).complete(
        json.dumps({"messages": MESSAGES, "max_tokens": 99} | body).encode()
    )
    return completion["choices"][0]["message"], *engine.asked[0]


def test_it_keeps_its_own_template_and_sampling_and_none_of_the_prompts(folder, tiny):
    for name in ("chat_template.jinja", "generation_config.json"):
        assert (folder / name).read_bytes() == (tiny("smollm3") / name).read_bytes()
    assert [file.name for file in folder.iterdir() if b"secret" in file.read_bytes()] == []
    assert "sampled once, at temperature 0.6" in (folder / "README.md").read_text()


@pytest.mark.parametrize("arguments", [{}, {"enable_thinking": True}, {"enable_thinking": False}], ids=str)
def test_the_model_sees_what_its_own_template_makes_of_the_messages(folder, tiny, arguments):
    _, request, _ = scripted(folder, "8", chat_template_kwargs=arguments)
    own = AutoTokenizer.from_pretrained(tiny("smollm3")).apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_dict=False, **arguments
    )
    assert ([*request.prompt.ids, *request.forced], request.banned) == (own, ())


def test_its_sampling_is_the_default_and_a_requests_own_outranks_it(folder):
    _, request, temperature = scripted(folder, "8")
    assert (temperature, request.cutoff) == (0.6, Cutoff(top_p=0.95))
    _, request, temperature = scripted(folder, "8", temperature=0, top_k=5)
    assert (temperature, request.cutoff) == (0, Cutoff(top_k=5, top_p=0.95))


def test_a_seed_gives_the_reply_of_ask(folder):
    model, answer = Model(folder), in_process(folder)
    asked = [model.ask(None, MESSAGES[-1]["content"], history=HISTORY, seed=seed).completion for seed in (1, 2)]
    served = [answer(messages=MESSAGES, seed=seed)["choices"][0]["message"]["completion"] for seed in (1, 2)]
    assert served == asked and asked[0] != asked[1]


def test_the_content_is_the_whole_reply_in_its_own_words(folder):
    reply = "Twice 4 is 8.\n\nFinal answer: 8"
    text = f"<think>\nDouble it.\n</think>\n{reply}"
    message, *_ = scripted(folder, text)
    assert [message[name] for name in ("content", "reasoning", "answer")] == [reply, "Double it.", "8"]
    message, *_ = scripted(folder, text, max_tokens=26)
    assert reply.startswith(message["content"]) and message["answer"] is None
    message, *_ = scripted(folder, text, max_tokens=8)
    assert (message["content"], message["reasoning"]) == (None, "Double")
    message, *_ = scripted(folder, reply, chat_template_kwargs={"enable_thinking": False})
    assert (message["content"], message["skipped"]) == (reply, True)


def test_a_reply_with_no_short_answer_has_content_and_no_answer(folder):
    letter = "Dear all, we have come a long way this year. Keep going, and thank you for every late evening."
    asked = [{"role": "user", "content": "Write a pep talk."}]
    message, *_ = scripted(folder, f"<think>\nBe kind.\n</think>\n{letter}", messages=asked, max_tokens=200)
    assert [message[name] for name in ("content", "answer", "kind")] == [letter, None, None]


def test_by_default_a_question_gets_its_sampled_completion_of_the_evaluation(folder):
    query = "select question, mode, completion from predictions join examples using (example_id)"
    model, rows = Model(folder), sql(Project(folder.parent), query)
    assert [model.ask(None, question, mode).completion for question, mode, _ in rows] == [row[2] for row in rows] != []
