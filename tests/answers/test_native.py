import pytest

from ton_pipeline.answers.native import STYLES, style_of
from ton_pipeline.answers.scoring import read


def read_native(text, kind="text"):
    return read(text, kind, native=True)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("42", "42"),
        ("**42**\n", "42"),
        ("First 6 × 7.\n\n42", "42"),
        ("So the answer is **42**", "42"),
        ("**Final Answer:**\n42\nI hope that helps.", "42"),
        (r"Not \boxed{1}, but $\boxed{\frac{1}{2}}$.", r"\frac{1}{2}"),
        (r"\boxed{\text{red}}", "red"),
        (r"\boxed{4", None),
        ("<answer> B </answer>", "B"),
        ('```json\n{\n"action": "back"\n}\n```', '{\n"action": "back"\n}'),
    ],
)
def test_the_answer_is_what_the_reply_marks(reply, answer):
    assert read_native(f"<think>\nThe answer is 7.\n</think>\n\n{reply}").answer == answer


@pytest.mark.parametrize(
    ("text", "format_ok", "skipped", "answer"),
    [
        ("<think>\n\n</think>\n\n3", True, True, "3"),
        ("<think>\nTwo and one.\n</think>\n\n3", True, False, "3"),
        ("3", False, False, "3"),
        ("<think>\nThe answer is 3", False, False, None),
        ("<think>\n\n</think>\n\n", False, False, None),
        ("<think>\n\n</think>\n\nTwo and one.</think>3", False, False, "3"),
        ("So <think></think>3", False, False, "3"),
    ],
)
def test_the_block_decides_format_and_skip(text, format_ok, skipped, answer):
    read = read_native(text)
    assert (read.format_ok, read.skipped, read.answer) == (format_ok, skipped, answer)


@pytest.mark.parametrize("style", STYLES)
def test_each_style_reads_back(style):
    text = "<think>\\boxed{1}</think>" + STYLES[style].format("{a}")
    assert (style_of(text), read_native(text).answer) == (style, "{a}")
