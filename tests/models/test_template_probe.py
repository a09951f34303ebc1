"""Whether and how a model thinks, by the real templates that TRL bundles and by some of our own."""

import datetime
import functools
import re
from importlib import resources
from pathlib import Path

import pytest
import transformers
from huggingface_hub import try_to_load_from_cache

from tests.helpers import DATA, example, needs_data
from ton_pipeline.answers.prompts import verbatim_prompt
from ton_pipeline.bench.random_qwen import byte_vocabulary, chat_template
from ton_pipeline.errors import TonError
from ton_pipeline.example import Turn
from ton_pipeline.models.chat_format import ChatFormat
from ton_pipeline.models.generation_config import GenerationSettings
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.sequences import Cutoff
from ton_pipeline.runtime.experiment.settings import Image

ASKED = [Turn("user", "Why?")]
TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<eos>{% endfor %}"
HEADER = "{{ '<assistant>' if add_generation_prompt }}"
STRIPS = TURNS.replace("m.content", "m.content.split('</think>')[-1]") + HEADER
ON, OFF = {"enable_thinking": True}, {"enable_thinking": False}


@functools.cache
def tokenizer():
    return transformers.GPT2Tokenizer(vocab=byte_vocabulary([]), merges=[], bos_token="<bos>", eos_token="<eos>")


def format_of(template, **options):
    tokenizer().chat_template = template
    return ChatFormat(tokenizer(), **options)


def outcome(name):
    try:
        return "thinks" if format_of(chat_template(name)).block.native else "plain"
    except TonError as error:
        return "ask" if "prompt.thinks" in str(error) else "refused" if "already thinks" in str(error) else "plain"


def test_no_bundled_template_that_thinks_is_taken_for_one_that_does_not():
    kinds = {
        "thinks": r"deepseek_r1|deepseekv3(_v[256])?$|deepseekv4|diffusion_gemma|gemma4|glm|laguna|lfm2_2_5_v3"
        r"|mistral_(large|medium)|nemotron|olmo3_think|qwen3(_v2)?$|qwen3_[568]|qwen3_thinking",
        "refused": r"gptoss|inkling|muse",
        "ask": r"lfm2_2_5|lfm2_v3",
        "plain": r"cohere|gemma3?$|idefics|llama|llava|mistral(_v\d)?$|olmo3_instruct|phi|qwen2"
        r"|qwen3_(coder|instruct|vl)|smol|deepseekv3|lfm2",
    }
    names = [Path(file.name).stem for file in (resources.files("trl") / "chat_templates").iterdir()]
    expected = {name: next((kind for kind in kinds if re.match(kinds[kind], name)), None) for name in names}
    known = {name: kind for name, kind in expected.items() if kind and "training" not in name}
    assert len(known) > 100
    assert {name: outcome(name) for name in known} == known


@pytest.mark.parametrize(
    ("name", "on", "off", "thought", "skip"),
    [
        (
            "deepseekv3_v5",
            {"thinking": True},
            {"thinking": False},
            "<think>So.\n</think>\n\n",
            "<think>\n\n</think>\n\n",
        ),
        ("deepseekv4_1_flash", ON, OFF, "<think>So.</think>", "<think></think>"),
        ("glm4moe", ON, OFF, "\n<think>So.</think>\n", "\n<think></think>"),
        ("glm5_3", {}, {}, "<think>So.</think>", "<think></think>"),
        ("laguna", ON, OFF, "<think>\nSo.\n</think>\n", "<think>\n\n</think>\n"),
        (
            "mistral_medium_3_5",
            {"reasoning_effort": "high"},
            {"reasoning_effort": "none"},
            "[THINK]So.[/THINK]",
            "[THINK][/THINK]",
        ),
        ("nemotron_3_nano", ON, OFF, "<think>\nSo.\n</think>\n", "<think></think>"),
        ("qwen3_8", ON, OFF, "<think>\nSo.\n</think>\n\n", "<think>\n\n</think>\n\n"),
    ],
)
def test_the_switch_and_the_block_are_the_templates_own(name, on, off, thought, skip):
    chat = format_of(chat_template(name))
    assert (chat.switch.on, chat.switch.off, chat.block.around("So."), chat.block.empty) == (on, off, thought, skip)
    messages = [{"role": "user", "content": "Why?"}]
    own = functools.partial(tokenizer().apply_chat_template, messages, tokenize=False, add_generation_prompt=True)
    assert chat.prompt(ASKED) + chat.block.prefill == own(**on)
    assert chat.prompt_without_thinking(ASKED) == (own(**off) if off else chat.prompt(ASKED) + skip)


def test_a_switch_and_tags_of_any_name_are_found():
    chat = format_of(
        TURNS + HEADER + "{{ '<x:thought></x:thought>' if add_generation_prompt and use_reasoning is false }}"
    )
    assert (chat.switch.off, chat.block.tags) == ({"use_reasoning": False}, ("<x:thought>", "</x:thought>"))


@pytest.mark.parametrize("template", [STRIPS, "Reply as <think>...</think> and a solution." + TURNS + HEADER])
def test_a_template_that_only_strips_old_thoughts_or_only_asks_for_one_thinks(template):
    assert format_of(template).block.native
    assert not format_of(template, thinks=False).block.native


@pytest.mark.parametrize("template", [chat_template("lfm2_2_5"), TURNS + HEADER], ids=["ambiguous", "silent"])
def test_the_user_settles_what_a_template_does_not_show(template):
    assert [format_of(template, thinks=thinks).block.native for thinks in (True, False)] == [True, False]


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (chat_template("gptoss"), "analysis<|message|>…<|end|><|start|>assistant<|channel|>final"),
        ("{{ 'Show your work.' if thinking }}" + TURNS + HEADER, "has a switch for that, and names no tags"),
    ],
    ids=["channels", "no tags"],
)
def test_a_thought_that_cannot_be_handled_is_refused_with_the_reason(template, reason):
    with pytest.raises(TonError, match=re.escape(reason)):
        format_of(template)


def test_a_template_writes_the_date_that_it_is_given():
    date, written = datetime.date(2031, 2, 3), "%A, %-d %B %Y (%d/%m/%y, %F)"
    chat = format_of(f"{{{{ strftime_now('{written}') }}}}" + TURNS + HEADER, date=date)
    assert chat.prompt(ASKED) == "Monday, 3 February 2031 (03/02/31, 2031-02-03)<user>Why?<eos><assistant>"
    fixed = format_of(chat_template("llama3_2"), date=date).prompt(ASKED)
    messages = [{"role": "user", "content": "Why?"}]
    assert fixed == tokenizer().apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True, date_string="03 Feb 2031"
    )


@needs_data
def test_the_sampling_that_real_models_ask_for():
    qwen, gemma = (GenerationSettings.read(DATA / "model_configs" / model) for model in ("qwen3-4b", "gemma-4-e2b"))
    assert qwen == GenerationSettings(0.6, Cutoff(20, 0.95), (151645, 151643))
    assert gemma == GenerationSettings(1.0, Cutoff(64, 0.95), (1, 106, 50))


def test_smollm3_with_its_real_tokenizer_and_template(project):
    if not isinstance(cached := try_to_load_from_cache("HuggingFaceTB/SmolLM3-3B", "tokenizer.json"), str):
        pytest.skip("SmolLM3-3B is not in the Hugging Face cache")
    prompter = Prompter(Path(cached).parent, Image(), date=datetime.date(2031, 2, 3))
    asked = example(project.root, 0, images=0)
    thinking, plain = prompter.prompt(asked, verbatim_prompt), prompter.prompt_without_thinking(asked, verbatim_prompt)
    assert thinking.text.startswith("<|im_start|>system\n")
    assert "Today Date: 03 February 2031\nReasoning Mode: /think" in thinking.text
    assert "Reasoning Mode: /no_think" in plain.text
    assert prompter.forcing.skip == plain.ids[-4:] == (128002, 271, 128003, 198)
    assert (prompter.forcing.thinking, prompter.forcing.decision) == ((128002, 198), slice(1, 3))
    assert (prompter.temperature, prompter.cutoff, prompter.end_ids) == (0.6, Cutoff(top_p=0.95), {128012})
