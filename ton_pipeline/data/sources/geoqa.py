"""GeoQA (Chen et al., 2021), as Geo170K (Gao et al., 2023) distributes it."""

import re
from collections.abc import Iterator
from pathlib import Path

from ton_pipeline.data.rows import Context, Row
from ton_pipeline.data.settings import GeoQa
from ton_pipeline.data.sources.published import listed_rows, published

REPOSITORY = "https://huggingface.co/datasets/Luckyjhg/Geo170K/resolve/main"
G_LLAVA = "https://github.com/pipilurj/G-LLaVA"
LIST = "geoqa_test_prompts.jsonl"
_INSTRUCTION = re.compile(r"\A\s*(?:<image>\s*)?(?:First perform reasoning.*?\n)?\s*(?:Question:\s*)?", re.DOTALL)
_VERDICT = re.compile(r"\bAnswer\s*:\s*\(?([A-E])\)?\.?\s*\Z")


def read(options: GeoQa, context: Context) -> Iterator[Row]:
    root = context.project.path(options.path)
    release = root / "Geo170K"
    images = (release / "images", f"and unpack {REPOSITORY}/images.zip")
    if options.questions == "list":
        yield from listed_rows(context, root, LIST, images)
        return
    names = ("qa_tuning.json", "test_questions.jsonl", "test_answers.jsonl")
    context.require(images, *((release / name, f"{name}, which {G_LLAVA} links to,") for name in names))
    yield from _training(release)
    yield from _test(release)


def _training(release: Path) -> Iterator[Row]:
    """Each reply is a worked solution that ends in a letter, so it brings its own thought."""
    with published(release / "qa_tuning.json") as entries:
        for number, entry in enumerate(entries, 1):
            question, reply = (turn["value"] for turn in entry["conversations"][:2])
            verdict = _VERDICT.search(reply)
            yield Row(
                [release / "images" / entry["image"]],
                _INSTRUCTION.sub("", question),
                verdict[1] if verdict else "",
                reply[: verdict.start()] if verdict else None,
                kind="choice",
                where=f"qa_tuning.json record {number}",
                problem=None if verdict else "the solution does not end in `Answer:` and a letter",
            )


def _test(release: Path) -> Iterator[Row]:
    with published(release / "test_answers.jsonl", lines=True) as entries:
        letters = {entry["question_id"]: entry["text"] for entry in entries}
    with published(release / "test_questions.jsonl", lines=True) as entries:
        for number, entry in enumerate(entries, 1):
            yield Row(
                [release / "images" / entry["image"]],
                _INSTRUCTION.sub("", entry["text"]),
                letters.get(entry["question_id"], ""),
                split="test",
                kind="choice",
                where=f"test_questions.jsonl line {number}",
            )
