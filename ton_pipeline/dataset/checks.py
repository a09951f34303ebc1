"""What a row's text must be to become an example."""

import re

from ton_pipeline.answers.completion import TAG
from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.dataset.rows import Row

MAX_QUESTION = 20_000
MAX_THOUGHT = 50_000
MAX_ANSWER = 2_000
MAX_IMAGES = 8
_MARKER = re.compile(r"[ \t]*<image>\s*")
_EXAMPLES = {"point": " Write `[x, y]` or `[x1, y1, x2, y2]`, in 0 to 1.", "action": ' Write, say, {"action": "home"}.'}


def clean(row: Row, scorer: Scorer) -> str | None:
    """Trims the row's text, takes out its image markers, and returns why it is to be rejected, if it is."""
    if row.problem:
        return row.problem
    texts = {
        "question": (row.question, MAX_QUESTION),
        "thought": (row.thought or "", MAX_THOUGHT),
        "answer": (row.answer, MAX_ANSWER),
    }
    for name, (text, limit) in texts.items():
        if len(text) > limit:
            return f"the {name} has {len(text):,} characters, over the limit of {limit:,}"
        if re.search(r"[\ud800-\udfff]", text):
            return f"the {name} holds half of a Unicode surrogate pair"
    question, markers = _MARKER.subn(" ", row.question.replace("\r\n", "\n"))
    row.question, row.answer = question.strip(), row.answer.strip()
    row.thought = (row.thought or "").replace("\r\n", "\n").strip() or None
    if not row.images:
        return "the row has no image"
    if len(row.images) > MAX_IMAGES:
        return f"the row has {len(row.images)} images, over the limit of {MAX_IMAGES}"
    if markers and markers != len(row.images):
        return f"the question has {markers} <image> markers for {len(row.images)} images"
    if not row.question or not row.answer:
        return f"the {'answer' if row.question else 'question'} is empty"
    if tag := TAG.search(row.answer) or TAG.search(row.thought or ""):
        return f"the answer or thought holds the tag {tag[0]}"
    assert row.kind
    if not scorer.match(row.kind, row.answer, row.answer).correct:
        return f"the answer does not match itself as `{row.kind}`: {row.answer[:60]}.{_EXAMPLES.get(row.kind, '')}"
    return None
