"""Pascal VOC: an XML file for each image, and lists of the splits in ImageSets/Main."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from PIL import Image

from ton_pipeline.data.files.folders import split_of_folders
from ton_pipeline.data.rows import Context, Row, split_name
from ton_pipeline.data.settings import Detection
from ton_pipeline.data.sources.detection import Annotated, Files, questions
from ton_pipeline.errors import TonError


def read(options: Detection, context: Context) -> Iterator[Row]:
    files = Files(options, context)
    annotations = [file for file in files.all if file.suffix.lower() == ".xml"]
    if not annotations:
        raise TonError(f"dataset.path: {files.root} has no XML files of Pascal VOC.")
    lists = [f for f in files.all if f.parent.name in ("Main", "ImageSets") and f.stem in ("train", "val", "test")]
    listed = {name: split_name(file.stem) for file in lists for name in file.read_text("utf-8-sig").split()}
    found = (_read(files, f, listed.get(f.stem) or split_of_folders(f, files.root) or "train") for f in annotations)
    return questions(found, options, context.seed)


def _read(files: Files, file: Path, split: str) -> Annotated:
    found = Annotated(file, files.name(file), split)
    try:
        tree = ElementTree.parse(file)
        # Files that are renamed together keep the old name inside.
        image = files.image(file.name, file, split) or files.image(tree.findtext("filename", ""), file, split)
        if image is None:
            raise ValueError("there is no image of its name")
        found.image, size = image, (float(tree.findtext("size/width") or 0), float(tree.findtext("size/height") or 0))
        if not all(size):
            with Image.open(image) as opened:
                size = opened.size
        for each in tree.findall("object"):
            corners = tuple(float(each.findtext(f"bndbox/{key}", "")) for key in ("xmin", "ymin", "xmax", "ymax"))
            found.add(each.findtext("name", "").strip() or "object", corners, size)
    except (ElementTree.ParseError, OSError, ValueError) as error:
        found.problem = f"the annotation cannot be used: {error}"
    return found
