from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache

from tests.helpers import model_source
from ton_pipeline.models.paragraphs import BOX_TOKENS, ROOM, Paragraphs
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.runtime.experiment.settings import Image

SMOLLM3 = try_to_load_from_cache("HuggingFaceTB/SmolLM3-3B", "tokenizer.json")
THOUGHT = "<think>\nIt is 3.5. So\nwe add.\n\nWait:\n\n$$x$$\n\nSo 18.\n</think>\n\nFirst.\n\nThen 18."


def before_points(prompter, text):
    ids = prompter.encode(prompter.block.with_own_tags(text))
    return [prompter.decode(ids[:at]) for at in range(len(ids) + 1) if Paragraphs(prompter).is_point(ids[:at])]


def assert_points_end_paragraphs_inside_the_block(prompter):
    ends = ["<think>\n", "we add.\n\n", "Wait:\n\n", "x$$\n\n"]
    assert before_points(prompter, THOUGHT) == [THOUGHT[: THOUGHT.index(end) + len(end)] for end in ends]
    assert before_points(prompter, "No block.\n\nAt all.\n\n") == []


@pytest.mark.parametrize("family", ["qwen3", "gemma4"])
def test_a_native_thought_can_end_at_its_start_and_after_each_paragraph(project, tiny, family):
    assert_points_end_paragraphs_inside_the_block(model_source(project, tiny(family)).prompter)


def test_a_taught_thought_can_end_after_each_sentence(project, tiny):
    prompter = model_source(project, tiny("llama")).prompter
    assert before_points(prompter, "<think>A. B\nC</think><answer>1.5</answer>") == ["<think>A.", "<think>A. B\n"]
    assert before_points(prompter, "<think>\n\n</think><answer>1</answer>") == []
    assert Paragraphs(prompter).answer_of(prompter.encode("</think><answer>7</answer>")[1:]) == "7"
    assert Paragraphs(prompter).answer_of(prompter.encode("</and on.</think><answer>7</answer>")[1:]) is None


@pytest.mark.skipif(not isinstance(SMOLLM3, str), reason="SmolLM3's tokenizer is not in the Hugging Face cache")
def test_the_real_smollm3():
    prompter = Prompter(Path(SMOLLM3).parent, Image())
    paragraphs = Paragraphs(prompter)
    branching = paragraphs.branching
    assert_points_end_paragraphs_inside_the_block(prompter)
    assert prompter.spelled((paragraphs.closing,)) == "</think>"
    assert branching.forced[0] == paragraphs.closing
    assert len(branching.forced) + BOX_TOKENS <= ROOM
    for answer in ("18", "-3", "\\frac{1}{2}", "\\$5", "B"):
        ids = prompter.encode(f"{prompter.spelled(branching.forced)}{{{answer}}}$. And more")
        assert ids[: len(branching.forced)] == branching.forced  # the cue ends between two tokens
        own = ids[len(branching.forced) :]
        end = next(at for at, token in enumerate(own) if token in branching.end_ids)
        assert (paragraphs.answer_of(own[: end + 1]), prompter.spelled(own[end + 1 :])) == (answer, " And more")

    whole = prompter.encode(THOUGHT)
    stopped, skipped = (
        prompter.encode(f"<think>\n{kept}</think>\n\n18") for kept in ("It is 3.5. So\nwe add.\n\n", "")
    )
    assert [paragraphs.was_stopped(ids, whole) for ids in (stopped, skipped, whole)] == [True, False, False]
    assert not paragraphs.was_stopped(stopped, stopped)
