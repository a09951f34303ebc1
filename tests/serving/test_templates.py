"""The chat template of an export words a question as the Python code does, and its response template reads a reply."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2 import TemplateError
from transformers.utils.chat_parsing import ResponseParser

from ton_pipeline.answers.completion import SKIP, write_completion
from ton_pipeline.answers.prompts import think_prompt
from ton_pipeline.example import Example, Turn
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.runtime.experiment.settings import Image
from ton_pipeline.serving.kinds import cues_of
from ton_pipeline.serving.settings import ExportSettings, fill
from ton_pipeline.serving.templates import chat_template, response_template

TRAINED = {
    "number": "How many dots?",
    "point": "Point to a dot.",
    "choice": "Which?\nA. x\nB. y",
    "text": "Größe, 颜色?",
}
HOSTILE = "{{ 7 * 7 }} {% raw %} {# \" \\ ' -%} \x00 \u2028 😀 {width}"
WORDS = ["How", "many", "dots?", "point", "DOT.", "A.", "B.", "(A)", "(B)", "größe,", "颜色?", "3", HOSTILE, "\n", " "]


def example(question, kind="text"):
    return Example("", "train", (), question, "", kind)


def settings_for(**given):
    prompts = {kind: think_prompt(example("{question}", kind), (701, 702)) for kind in TRAINED}
    prompts["point"] = prompts["point"].replace("701", "{width}").replace("702", "{height}")
    rest = dict.fromkeys(["opening_ids", "blank_ids", "skip_ids"], ()) | {"decision": (0, 0), "threshold": None}
    rest |= {"coordinates": "pixels", "image": Image(), "stored_pixels": 1, "max_tokens": 1, "frame": (56, 28)}
    cues = cues_of(example(question, kind) for kind, question in TRAINED.items())
    return ExportSettings(
        **{"prompt": prompts["text"], "kind": "text", "prompts": prompts, "cues": cues} | rest | given
    )


@pytest.fixture(scope="module", params=["smolvlm", "qwen2_5_vl", "qwen3_vl"])
def prompter(request, tiny):
    return Prompter(tiny(request.param), Image())


def rendered(prompter, text, settings=None, **arguments):
    """With the export's template, or without settings with the base model's."""
    turns = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
    template = settings and chat_template(prompter, settings)
    return prompter.processor.apply_chat_template(turns, template, add_generation_prompt=True, **arguments)


@settings(max_examples=25)
@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=6).map(" ".join).filter(str.strip))
def test_a_bare_question_gets_the_instruction_of_its_kind_and_gets_it_once(prompter, question):
    settings = settings_for()
    message = fill(settings.prompts[settings.kind_of(question.strip())], example(question.strip()), (56, 28))
    assert (
        rendered(prompter, question, settings) == rendered(prompter, message) == rendered(prompter, message, settings)
    )


def test_the_training_questions_get_their_own_kinds():
    assert {settings_for().kind_of(question): question for question in TRAINED.values()} == TRAINED


def test_a_users_prompt_and_labels_stay_text(prompter):
    own = {"prompt": f"{HOSTILE[:-7]}{{question}} Go.", "prompts": {}, "cues": {}}
    settings = settings_for(**own, question="What is it?", labels=f"\nChoose one of: {HOSTILE}")
    whole = f"{HOSTILE[:-7]}What is it?\nChoose one of: {HOSTILE} Go."
    for asked in ("", "What is it?", settings.question + settings.labels):
        assert fill(settings.prompt, example(settings.completed(asked)), (1, 1)) == whole
        assert rendered(prompter, asked, settings) == rendered(prompter, whole)


def test_the_templates_arguments(prompter):
    settings, forcing = settings_for(frame=None), prompter.forcing
    plain = rendered(prompter, "How many?", settings)
    for thinking, start in ((False, forcing.skip), (True, forcing.opening)):
        assert (
            prompter.encode(rendered(prompter, "How many?", settings, enable_thinking=thinking))
            == prompter.encode(plain) + start
        )
    assert rendered(prompter, "How many?", settings, add_instruction=False) == rendered(prompter, "How many?")
    assert "[640, 480] at the bottom" in rendered(prompter, "How many?", settings, kind="point", frame=[640, 480])
    with pytest.raises(TemplateError, match="points in pixels"):
        rendered(prompter, "Point to it.", settings)
    with pytest.raises(TemplateError, match="not trained on that kind"):
        rendered(prompter, "Point to it.", settings, kind="action")


def test_earlier_turns_and_text_content_are_kept(prompter):
    settings = settings_for()

    def chat(question, template):
        turns = [{"role": role, "content": "Hello."} for role in ("system", "user", "assistant")]
        turns.append({"role": "user", "content": question})
        return prompter.processor.apply_chat_template(turns, template, add_generation_prompt=True)

    message = fill(settings.prompts["number"], example("How many?"), (1, 1))
    assert chat("How many?", chat_template(prompter, settings)) == chat(message, None)


@pytest.mark.parametrize(
    ("completion", "thinking", "content"),
    [
        (write_completion("Two.", "2"), "Two.", "2"),
        (write_completion(SKIP, "[1, 2]"), None, "[1, 2]"),
        ("Two, I think.", None, "Two, I think."),
        ("<think>Two.</think> So 2.", "Two.", "So 2."),
        ("<think>Cut o", "Cut o", None),
    ],
)
def test_a_reply_is_split_and_no_text_is_lost(prompter, completion, thinking, content):
    assert_split(prompter, completion, thinking, content)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_a_thinking_models_template_leaves_it_the_choice(tiny, family):
    prompter = Prompter(tiny(family), Image(), system=HOSTILE)
    settings, forcing = settings_for(), prompter.forcing
    message = fill(settings.prompts["number"], example("How many?"), (1, 1))
    trained = prompter.chat.prompt([Turn("system", HOSTILE), Turn("user", message, 1)])
    for switch, start in (
        ({}, ()),
        ({"enable_thinking": False}, forcing.skip),
        ({"enable_thinking": True}, forcing.thinking),
    ):
        assert prompter.encode(rendered(prompter, "How many?", settings, **switch)) == prompter.encode(trained) + start
    assert_split(prompter, prompter.completion("Two.", "2", "tags"), "Two.", "2")
    assert_split(prompter, prompter.completion(SKIP, "2", "boxed"), None, "\\boxed{2}")


def assert_split(prompter, completion, thinking, content):
    ids = prompter.target(completion)[: -1 if completion.endswith("Cut o") else None]
    prefix = prompter.encode(rendered(prompter, "?", settings_for()))
    read = prompter.tokenizer.parse_response(list(ids), response_template(prompter), prefix=list(prefix))
    assert (read.get("thinking"), read.get("content")) == (thinking, content)
    stream = ResponseParser(response_template(prompter), list(prefix), tokenizer=prompter.tokenizer)
    events = [*(event for token in ids for event in stream.feed([token])), *stream.finalize()[1]]
    for field, whole in (("thinking", thinking), ("content", content)):
        assert "".join(e.get("text", "") for e in events if e["field"] == field).strip() == (whole or "")
