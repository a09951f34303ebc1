"""Super-CLEVR (Li et al., 2023), and the list of 200 counting questions that the paper tests on."""

from collections.abc import Iterator
from pathlib import Path

from ton_pipeline.data.rows import Context, Row
from ton_pipeline.data.settings import SuperClevr
from ton_pipeline.data.sources.clevr import HOW_MANY, is_counting, question_row
from ton_pipeline.data.sources.published import listed_rows, published

REPOSITORY = "https://huggingface.co/datasets/RyanWW/Super-CLEVR/resolve/main"
LIST = "superclevr_test200_counting_problems.jsonl"


def read(options: SuperClevr, context: Context) -> Iterator[Row]:
    root = context.project.path(options.path)
    images = (root / "images", f"and unpack {REPOSITORY}/images.zip")
    if options.questions == "list":
        yield from listed_rows(context, root, LIST, images)
    elif options.questions == "items":
        files = sorted([*root.glob("superCLEVR_scenes*.json"), *root.glob("scenes/*.json")])
        context.require(
            images, (files[0] if files else root / "superCLEVR_scenes.json", f"{REPOSITORY}/superCLEVR_scenes.json")
        )
        for file in files:
            with published(file) as content:
                for scene in content.get("scenes", [content]):
                    image, count = root / "images" / scene["image_filename"], len(scene["objects"])
                    yield Row(
                        [image], HOW_MANY, str(count), split=_split(image), columns={"objects": count}, where=image.name
                    )
    else:
        # The two variants on redundancy repeat the main file's questions in other words.
        files = [file for file in sorted(root.glob("superCLEVR_questions*.json")) if "Redundant" not in file.name]
        name = "superCLEVR_questions_30k.json"
        context.require(images, (files[0] if files else root / name, f"{REPOSITORY}/{name}"))
        for file in files:
            with published(file) as content:
                for index, entry in enumerate(content["questions"]):
                    if options.questions == "all" or is_counting(entry):
                        image = root / "images" / entry["image_filename"]
                        yield question_row(entry, image, _split(image), f"{file.name} question {index}")


def _split(image: Path) -> str:
    """An image's split. The data set is one run of 30,000 images, cut by number."""
    number = int(image.stem.rsplit("_", 1)[1])
    return "train" if number < 20_000 else "validation" if number < 25_000 else "test"
