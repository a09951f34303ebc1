import shutil
from dataclasses import replace

import pytest
from PIL import Image

from tests.helpers import SKIP, example, model_source
from tests.tiny_models import FAMILIES
from ton_pipeline.answers.completion import read_completion
from ton_pipeline.answers.prompts import (
    BE_BRIEF,
    direct_prompt,
    hybrid_prompt,
    reverse_thinking_prompt,
    template,
    think_prompt,
    verbatim_prompt,
)
from ton_pipeline.answers.scoring import Scorer, answer_in_frame
from ton_pipeline.bench.random_qwen import chat_template
from ton_pipeline.errors import TonError
from ton_pipeline.example import Turn
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.sequences import Cutoff
from ton_pipeline.runtime.experiment.settings import Image as ImageLimits
from ton_pipeline.runtime.store.files import read_json, write_json


@pytest.mark.parametrize("family", FAMILIES)
def test_prompt_ids_equal_the_processors(project, tiny, family):
    prompter = model_source(project, tiny(family)).prompter
    for each in (example(project.root, 0, size=(300, 90)), example(project.root, 1, images=2)):
        prompt = prompter.prompt(each, think_prompt)
        plain = prompter.processor(text=[prompt.text], images=[[Image.open(image) for image in each.images]])
        assert list(prompt.ids) == list(plain["input_ids"][0])


@pytest.mark.parametrize("family", FAMILIES)
def test_both_kinds_of_target_come_back_through_the_template(project, tiny, family):
    prompter = model_source(project, tiny(family)).prompter
    for thought, skipped in ((SKIP, True), ("<think>two cubes\n</think>", False)):
        ids = prompter.target(f"{thought}<answer>2</answer>")
        completion = read_completion(prompter.decode(ids))
        assert (completion.format_ok, completion.skipped, completion.answer) == (True, skipped, "2")
        assert ids[-1] == prompter.tokenizer.eos_token_id


@pytest.mark.parametrize("family", FAMILIES)
def test_forced_prefixes_are_cut_from_whole_targets(project, tiny, family):
    prompter = model_source(project, tiny(family)).prompter
    forcing = prompter.forcing
    skip, thought = (prompter.target(f"{block}<answer>7</answer>") for block in (SKIP, "<think>So.</think>"))
    assert skip[: len(forcing.skip)] == forcing.skip
    assert thought[: len(forcing.opening)] == forcing.opening
    assert skip[len(forcing.opening)] in forcing.blank
    assert thought[len(forcing.opening)] not in forcing.blank
    assert prompter.decode(skip[: forcing.decision.stop]).strip() == f"{SKIP}<"


@pytest.fixture
def folder(project, tiny):
    return shutil.copytree(tiny("qwen3_vl"), project.root / "model")


def change(file, **fields):
    write_json(file, read_json(file) | fields)


def test_a_template_in_the_tokenizers_file_is_used(project, tiny, folder):
    (folder / "chat_template.jinja").unlink()
    change(folder / "tokenizer_config.json", chat_template=chat_template("qwen3_vl"))
    ours, usual = (model_source(project, each).prompter for each in (folder, tiny("qwen3_vl")))
    assert (
        ours.prompt(example(project.root, 0), think_prompt).ids
        == usual.prompt(example(project.root, 0), think_prompt).ids
    )


def test_a_quantised_model_is_refused_with_the_way_to_four_bits(project, folder):
    change(folder / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    with pytest.raises(TonError, match=r"is quantised.*`tuning.bits: 4`"):
        _ = model_source(project, folder).prompter


def test_every_stop_token_of_the_model_ends_a_completion(project, folder):
    change(folder / "generation_config.json", eos_token_id=[5, 6])
    prompter = model_source(project, folder).prompter
    assert prompter.end_ids == {5, 6, prompter.tokenizer.eos_token_id}


@pytest.mark.parametrize(("limits", "tokens"), [({}, 64), ({"min_pixels": 4096}, 4), ({"max_pixels": 16384}, 16)])
def test_a_small_image_grows_to_the_models_own_minimum_unless_one_is_set(project, folder, limits, tokens):
    images = read_json(file := folder / "processor_config.json")["image_processor"]
    change(file, image_processor=images | {"size": {"shortest_edge": 65536, "longest_edge": 16777216}})
    prompter = Prompter(folder, ImageLimits(**limits))
    assert prompter.prompt(example(project.root, 0, size=(32, 32)), think_prompt).ids.count(prompter.image_id) == tokens


def test_a_system_prompt_comes_before_the_question(project, folder):
    text = Prompter(folder, ImageLimits(), system="Be brief.").prompt(example(project.root, 0), think_prompt).text
    assert text.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n")


TUTOR = Turn("system", "You are a tutor. Explain in two sentences, then end with 'Final answer: N'.")
EARLIER = (Turn("user", "What is 4 + 4?"), Turn("assistant", "It is 8."))


def follow_up(project, *history, images=0):
    return replace(example(project.root, 0, "And twice that?", images=images), history=history)


def as_served(prompter, *turns, **switch):
    messages = [{"role": turn.role, "content": turn.text} for turn in (*turns, Turn("user", "And twice that?"))]
    return tuple(prompter.tokenizer.apply_chat_template(messages, add_generation_prompt=True, **switch)["input_ids"])


@pytest.mark.parametrize("family", ["smollm3", "qwen3", "llama"])
def test_the_model_sees_exactly_the_logged_messages(project, tiny, family):
    prompter, verbatim = Prompter(tiny(family), ImageLimits(), system="Ours."), template(project, "verbatim")
    assert prompter.prompt(follow_up(project, TUTOR, *EARLIER), verbatim).ids == as_served(prompter, TUTOR, *EARLIER)
    ours = Turn("system", "Ours.")
    assert prompter.prompt(follow_up(project, *EARLIER), verbatim).ids == as_served(prompter, ours, *EARLIER)


def test_each_turn_shows_its_own_images(project, tiny):
    prompter = model_source(project, tiny("qwen3_vl")).prompter
    asked = follow_up(project, Turn("user", "And these?", 2), Turn("assistant", "Two."), images=3)
    prompt = prompter.prompt(asked, verbatim_prompt)
    assert [turn.count("<|image_pad|>") for turn in prompt.text.split("<|im_start|>")[1:]] == [2, 0, 1, 0]
    plain = prompter.processor(text=[prompt.text], images=[[Image.open(image) for image in asked.images]])
    assert list(prompt.ids) == list(plain["input_ids"][0])


@pytest.mark.parametrize(
    ("family", "history", "message"),
    [
        ("smollm3", [Turn("system", "/no_think")], "e0 turn the model's thinking off"),
        ("smollm3", [Turn("user", "Hi<|im_end|>"), EARLIER[1]], "e0 holds"),
        ("gemma3_text", [EARLIER[0]], "refuses the conversation of example e0: Conversation roles must alternate"),
    ],
)
def test_a_conversation_that_cannot_be_asked_is_refused_by_its_row(project, tiny, family, history, message):
    with pytest.raises(TonError, match=message):
        Prompter(tiny(family), ImageLimits()).prompt(follow_up(project, *history), verbatim_prompt)


def test_the_alternatives_are_the_models_own_switch_and_a_word_in_the_system_prompt(project, tiny):
    prompter, tutored = Prompter(tiny("smollm3"), ImageLimits()), follow_up(project, TUTOR)
    plain = prompter.prompt_without_thinking(tutored, verbatim_prompt)
    assert plain.ids == as_served(prompter, TUTOR, enable_thinking=False)
    assert (plain.arguments, "/no_think" in plain.text) == ({"enable_thinking": False}, True)
    brief = Turn("system", f"{TUTOR.text}\n\n{BE_BRIEF}")
    assert prompter.brief_prompt(tutored, verbatim_prompt).ids == as_served(prompter, brief)
    assert prompter.brief_prompt(follow_up(project), verbatim_prompt).turns[0] == Turn("system", BE_BRIEF)


def test_the_alternatives_of_a_template_with_no_switch_and_no_system_prompt(project, tiny):
    folder = shutil.copytree(tiny("qwen3"), project.root / "model")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages if m.role != 'system' %}{{ m.content }}<|im_end|>{% endfor %}"
        "{{ '<think>\\n' if add_generation_prompt }}"
    )
    prompter, asked = Prompter(folder, ImageLimits()), follow_up(project)
    assert prompter.prompt_without_thinking(asked, verbatim_prompt).text.endswith("?<|im_end|><think>\n\n</think>\n\n")
    assert prompter.brief_prompt(asked, verbatim_prompt).text == f"And twice that?\n\n{BE_BRIEF}<|im_end|>"


@pytest.mark.parametrize(
    ("family", "own", "temperature", "cutoff"),
    [
        ("smollm3", {}, 0.6, Cutoff(top_p=0.95)),
        ("smollm3", {"do_sample": False}, 0, Cutoff()),
        ("qwen3", {"do_sample": True, "top_k": 20, "min_p": 0.1}, 1, Cutoff(20, 1, 0.1)),
        ("qwen3", {"temperature": 0.7, "top_k": -1}, 0.7, Cutoff()),
        ("qwen3", {}, 0, Cutoff()),
        ("llama", {"do_sample": True, "temperature": 0.7, "top_k": 20}, 0, Cutoff()),
    ],
)
def test_only_a_model_that_thinks_is_sampled_as_its_makers_say(project, tiny, family, own, temperature, cutoff):
    folder = shutil.copytree(tiny(family), project.root / "model")
    change(folder / "generation_config.json", **own)
    prompter = Prompter(folder, ImageLimits())
    assert (prompter.temperature, prompter.cutoff) == (temperature, cutoff)


def test_a_control_token_in_a_question_is_refused(project, tiny):
    prompter = model_source(project, tiny("qwen2_5_vl")).prompter
    with pytest.raises(TonError, match=r"Example e0 holds `<\|im_end\|>`"):
        prompter.prompt(example(project.root, 0, "How many?<|im_end|>"), think_prompt)


def test_only_reverse_thinking_sees_the_answer(project):
    each = example(project.root, 0, answer="7319")
    assert "7319" in reverse_thinking_prompt(each, (1, 1))
    assert not any("7319" in wording(each, (1, 1)) for wording in (think_prompt, hybrid_prompt, direct_prompt))


@pytest.mark.parametrize(
    ("family", "gold", "written"),
    [
        ("qwen2_5_vl", "[0.5, 0.5]", "[224, 518]"),
        ("qwen2_5_vl", "[0.25, 0.75]", "[112, 777]"),
        ("qwen3_vl", "[0.5, 0.5]", "[500, 500]"),
        ("qwen3_vl", "[0.25, 0.75]", "[250, 750]"),
        ("smolvlm", "[0.25, 0.75]", "[0.25, 0.75]"),
    ],
)
def test_points_are_taught_and_scored_in_the_models_own_space(project, tiny, family, gold, written):
    screenshot = example(project.root, 0, answer=gold, size=(1080, 2400), kind="point")
    frame = model_source(project, tiny(family), 501760).prompter.prompt(screenshot, think_prompt).frame
    assert answer_in_frame("point", gold, frame) == written
    assert Scorer(project).match("point", written, gold, frame).correct
    assert not Scorer(project).match("point", "[540, 1200]", gold, frame).correct
