"""Brings a row's text into its final form, and says why a row cannot become an example."""

import re

from ton_pipeline.answers.accepted import accepted
from ton_pipeline.answers.completion import TAG
from ton_pipeline.answers.points import read_point
from ton_pipeline.answers.scoring import LISTING, Scorer
from ton_pipeline.data.limits import MAX_ANSWER, MAX_HISTORY, MAX_IMAGES, MAX_QUESTION, MAX_THOUGHT
from ton_pipeline.data.records.golds import kind_of
from ton_pipeline.data.records.options import Readings, letter_options, offer
from ton_pipeline.data.records.solutions import is_prose
from ton_pipeline.data.rows import BadRecordError, Row
from ton_pipeline.data.settings import Source

NO_GOLD = "the answer is empty"
PROSE = "the answer is prose, with no short answer marked in it"
_MARKER = re.compile(r"[ \t]*<image>\s*")
_OTHER_MARKERS = re.compile(
    r"<\|vision_start\|><\|image_pad\|><\|vision_end\|>|<\|image\|>|<(?:Image|IMAGE|ImageHere)>"
)
_NUMBERED = re.compile(r"<\|?(?:image|img)[ _]?(\d{1,2})\|?>", re.IGNORECASE)
_APART = re.compile(
    rf"(?:^|(?<=[.?!:。？]))(?:[ \t]*{_NUMBERED.pattern})+(?:[ \t]*\n|[ \t]*$|[ \t]*(?=(?-i:[A-Z])|wh|how))",
    re.I | re.M,
)
_ERROR_VALUE = re.compile(r"#N/?[ADV]|#[¡¿]?[A-Z/0]{3,12}[!?]|#GETTING_DATA|#{4,}|Err:\d{3}")
_EXAMPLES = {"point": " Write `[x, y]` or `[x1, y1, x2, y2]`.", "action": ' Write, say, {"action": "home"}.'}


def prepare(row: Row, source: Source, *, optional_golds: bool = False) -> Readings | None:
    """Trims the text, takes out image markers, letters the options and sets the kind, or sets the row's problem."""
    try:
        if not row.problem:
            _trim(row)
            if row.answer:
                return _with_gold(row, source)
            if not optional_golds:
                raise BadRecordError(NO_GOLD)
            _without_gold(row, source)
    except BadRecordError as error:
        row.problem = str(error)
    return None


def _with_gold(row: Row, source: Source) -> Readings | None:
    readings = offer(row, getattr(source, "option_answers", None)) if row.options else None
    row.kind = row.kind or source.kind
    if row.kind == "auto":
        row.kind = kind_of(row)
        if row.kind == "text" and is_prose(taught := accepted(row.answer)[0], row.question):
            raise BadRecordError(f"{PROSE}: {taught[:60]}")
    return readings


def _without_gold(row: Row, source: Source) -> None:
    row.note("no_gold")
    if row.options:
        letter_options(row)
    row.kind = "choice" if row.options else row.kind or source.kind
    row.kind = "text" if row.kind == "auto" else row.kind


def mismatch(row: Row, scorer: Scorer) -> str | None:
    """A reason to reject the row if its gold does not match itself, as no reply could then be right."""
    assert row.kind
    if not row.answer or (row.answer.isalnum() and row.kind in ("number", "text", "choice")):
        return None
    for answer in accepted(row.answer) if row.kind in LISTING else [row.answer]:
        if not (read_point(answer) if row.kind == "point" else scorer.match(row.kind, answer, answer).correct):
            return f"the answer does not match itself as `{row.kind}`: {answer[:60]}.{_EXAMPLES.get(row.kind, '')}"
    return None


def _trim(row: Row) -> None:
    trim_question(row)
    _check_text("thought", row.thought or "", MAX_THOUGHT)
    _check_text("answer", row.answer, MAX_ANSWER)
    row.answer, row.thought = row.answer.strip(), (row.thought or "").replace("\r\n", "\n").strip() or None
    if row.answer and (tag := TAG.search(row.answer) or TAG.search(row.thought or "")):
        raise BadRecordError(f"the answer or thought holds the tag {tag[0]}")


def trim_question(row: Row) -> None:
    """Checks the images and the question, and takes the image markers out of it."""
    _check_text("question", "".join([row.question, *(row.options or [])]), MAX_QUESTION)
    if len(row.images) > MAX_IMAGES:
        raise BadRecordError(f"the row has {len(row.images)} images, over the limit of {MAX_IMAGES}")
    if row.history:
        row.note("history")
        _check_text("history", "".join(turn.text for turn in row.history), MAX_HISTORY)
    if row.verbatim and not row.images and row.question.strip():
        return
    question = _OTHER_MARKERS.sub("<image>", row.question.replace("\r\n", "\n"))
    question, markers = _MARKER.subn(" ", question)
    if markers and markers != (images := len(row.images) - sum(turn.images for turn in row.history)):
        raise BadRecordError(f"the question has {markers} <image> markers for {images} images")
    row.question = _in_words(row, question, apart=True).strip()
    row.options = row.options and [_in_words(row, option) for option in row.options]
    if not row.question:
        raise BadRecordError("the question is empty")


def _check_text(name: str, text: str, limit: int) -> None:
    if len(text) > limit:
        raise BadRecordError(f"the {name} has {len(text):,} characters, over the limit of {limit:,}")
    if re.search(r"[\ud800-\udfff]", text):
        raise BadRecordError(f"the {name} holds half of a Unicode surrogate pair")
    if _ERROR_VALUE.fullmatch(text.strip()) or (name == "question" and text.strip() in ('"', "''", "〃")):
        raise BadRecordError(f"the {name} is a spreadsheet's error value or a ditto mark: {text.strip()}")


def _in_words(row: Row, text: str, *, apart: bool = False) -> str:
    """Removes a marker such as `<image 2>` that stands apart, and inside a sentence puts it into words."""
    if not (numbers := [int(number) for number in _NUMBERED.findall(text)]):
        return text
    first = int(min(numbers) > 0)
    if len(row.images) != 1 and max(numbers) - first >= len(row.images):
        raise BadRecordError(f"the question refers to image {max(numbers)}, and the row has {len(row.images)}")
    if apart:
        text = _APART.sub(lambda found: " " if found.start() and text[found.start() - 1] != "\n" else "", text)
    single = len(row.images) == 1 and len(set(numbers)) == 1 and apart
    return _NUMBERED.sub(lambda found: "the image" if single else f"image {int(found[1]) + 1 - first}", text)
