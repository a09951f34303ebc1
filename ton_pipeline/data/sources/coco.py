"""COCO: a JSON file of images, categories and boxes for each split."""

from collections.abc import Iterator
from pathlib import Path

from ton_pipeline.data.files.folders import split_of_folders, usual_split
from ton_pipeline.data.images.boxes import corners
from ton_pipeline.data.rows import Context, Row
from ton_pipeline.data.settings import Detection
from ton_pipeline.data.sources.detection import Annotated, Files, questions
from ton_pipeline.data.sources.published import published
from ton_pipeline.errors import TonError


def read(options: Detection, context: Context) -> Iterator[Row]:
    files = Files(options, context)
    candidates = [file for file in files.all if file.suffix.lower() == ".json"]
    # The official release has captions and key points beside the instances.
    chosen = [file for file in candidates if file.name.startswith("instances")] or candidates
    found = [image for file in chosen for image in _read(files, file)]
    if not found:
        raise TonError(f"dataset.path: {files.root} has no JSON file with COCO's `images` and `annotations`.")
    return questions(found, options, context.seed)


def _read(files: Files, file: Path) -> list[Annotated]:
    named = next(filter(None, map(usual_split, file.stem.split("_"))), None)
    split = named or split_of_folders(file, files.root) or "train"
    # The outlines are most of a large file, and are not needed.
    with published(file, without="segmentation") as content:
        if not isinstance(content, dict) or not {"images", "annotations"} <= content.keys():
            return []
        names = {category["id"]: category["name"] for category in content["categories"]}
        images = {}
        for image in content["images"]:
            path = files.image(image["file_name"], file, split)
            found = Annotated(path or file, f"{files.name(file)} image {image['id']}", split)
            found.problem = None if path else f"there is no image file {image['file_name']}"
            images[image["id"]] = found, (image["width"], image["height"])
        for each in content["annotations"]:
            (found, size), name = images[each["image_id"]], names[each["category_id"]]
            if each.get("iscrowd"):
                found.crowded.add(name)
            elif len(each.get("bbox") or ()) != 4 or not all(size):
                found.problem = "an annotation has no box, or the image has no size"
            else:
                found.add(name, corners(tuple(map(float, each["bbox"])), "xywh"), size)
    return [found for found, _ in images.values()]
