"""The `dataset` keys of an experiment file: those that every source has, and each source's own."""

import functools
import re
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, PlainSerializer, PlainValidator, model_validator
from pydantic.json_schema import SkipJsonSchema

from ton_pipeline.answers.scoring import KINDS
from ton_pipeline.errors import TonError, suggest
from ton_pipeline.plugins import is_plugin
from ton_pipeline.runtime.experiment.section import Count, Rate, Section, named, unset
from ton_pipeline.runtime.experiment.validation import validate

Kind = Annotated[str, named("auto", *KINDS)]
Role = Literal["image", "question", "answer", "options", "thought", "split"]
OMITTED_IF_UNSET = ("option_answers", "label_names", "coordinates", "box", "choices", "image_optional", "unused")
"""Keys that stay out of the parameters unless they are set. Add each new key here, or every dataset goes stale."""


class Source(Section):
    source: str = "table"
    """A built-in source, or your own `file.py:function`."""
    kind: Kind = "number"
    """How answers are matched: `number`, `text`, `choice`, `point`, `action`, or your own `file.py:function`.
    `auto` infers it for each row, and is the default of `table` and `hub`."""
    use: dict[str, str] | None = None
    """Which of the source's splits to take, and as what: `{train: validation, test: test}`. By default all."""

    def as_written(self) -> dict[str, Any]:
        unset = {key for key in OMITTED_IF_UNSET if key in type(self).model_fields and getattr(self, key) is None}
        return self.model_dump(mode="json", exclude=unset)

    def local_path(self) -> str | None:
        return getattr(self, "path", None)

    def hub_repo(self) -> tuple[str, str | None] | None:
        """The name and revision of the Hub data set that this source reads, if any."""
        return None


class Scenes(Source):
    scenes: Annotated[int, Field(ge=1, le=100_000)] = 400
    """Pictures to draw."""
    task: Literal["shapes", "sums", "receipts"] = "shapes"
    """`shapes` asks an easy and a hard question of each picture. `sums` asks for the sum of its one to four digits.
    `receipts` asks for the total of three prices, which 70% of the receipts print."""


class Clevr(Source):
    path: str = "data/CLEVR_v1.0"
    """The folder of CLEVR, CoGenT or the generator's output."""
    questions: Annotated[
        list[Literal["items", "color", "shape", "size", "material", "counting", "all"]], Field(min_length=1)
    ] = ["items"]
    """`items` and the four attributes are counted in the scene graphs. `counting` and `all` read the question files."""
    per_attribute: Count | None = None
    """For each image and attribute, ask about this many of its values. By default all."""


class SuperClevr(Source):
    path: str = "data/super_clevr"
    """The folder that holds `images/` and the list, scenes or questions."""
    questions: Literal["list", "items", "counting", "all"] = "list"
    """`list` is the paper's 200 questions, `items` counts each scene's objects, and the rest read question files."""


class GeoQa(Source):
    path: str = "data/geoqa"
    """The folder that holds `Geo170K/`, and the paper's test list."""
    questions: Literal["list", "choices"] = "list"
    """`list` is the paper's 754 questions without choices. `choices` is Geo170K's own multiple-choice files."""


class Geometry3k(Source):
    path: str | None = None
    """The folder of the raw release. Without it, the Hub's hiyouga/geometry3k is read."""
    revision: str | None = None
    """The revision of the Hub copy."""
    choices: bool | None = None
    """Ask with the four choices, and take their letter as the answer. It needs the raw release."""

    @model_validator(mode="after")
    def _choices_are_at_hand(self) -> Self:
        if self.choices and not self.path:
            raise ValueError("`choices` needs the raw release. Set `path`.")
        return self

    def hub_repo(self) -> tuple[str, str | None] | None:
        return None if self.path else ("hiyouga/geometry3k", self.revision)


class TabMwp(Source):
    path: str = "data/tabmwp"
    """The folder that holds `tables/` and the files of problems."""
    problems: Literal["1k", "all"] = "1k"
    """`1k` is the authors' sample of the validation and test splits. `all` is the three whole splits."""


class Gsm8k(Source):
    path: str = "data/gsm8k"
    """The folder that holds `train.jsonl` and `test.jsonl`."""


class Svamp(Source):
    path: str = "data/svamp"
    """The folder that holds `SVAMP.json`, the test split, and MAWPS as `mawps/train.csv` and `mawps/dev.csv`."""


class Aitz(Source):
    kind: Kind = "action"
    path: str = "data/android_in_the_zoo"
    """The folder that holds `train/` and `test/`."""
    domains: (
        Annotated[list[Literal["general", "google_apps", "install", "web_shopping", "single"]], Field(min_length=1)]
        | None
    ) = None
    """The domains of `train` and `test`, by default all. Each other domain's test episodes are a split of its name."""
    history: Annotated[int, Field(ge=0)] = 4
    """Earlier actions shown in the question."""


class Detection(Source):
    path: str
    """The folder that holds the annotations and the images."""
    questions: Annotated[list[Literal["count", "point"]], Field(min_length=1)] = ["count", "point"]
    """What to ask about each class in an image."""
    classes: Annotated[list[str], Field(min_length=1)] | None = None
    """The classes to ask about. By default all."""


class Records(Source):
    kind: Kind = "auto"
    columns: dict[Role, str | list[str]] = {}
    """Your column, or list of columns, for `image`, `question`, `answer`, `options`, `thought` or `split`."""
    unused: list[str] | None = None
    """Columns that the model is not to see, though they could hold part of the question, an option or a thought."""
    question: str | None = None
    """One question for every row."""
    offer_labels: bool = False
    """List the file's distinct answers in the question, as choices."""
    image_root: str | None = None
    """The folder that image cells are relative to. By default the table's own."""
    image_optional: bool | None = None
    """Take a row whose image cell is empty as a question in text alone. By default it is rejected."""
    option_answers: Literal["letter", "text", "index0", "index1"] | None = None
    """What the answer of a row with options is. An index counts from 0 or from 1. It is needed where the rows
    do not settle it."""
    label_names: list[str] | None = None
    """The names of the classes 0, 1, 2 and so on, for a file that has only their numbers."""
    coordinates: Literal["unit", "pixels", "thousandths", "percent"] | None = None
    """The units of points and boxes. By default 0 to 1, or pixels for an answer with a value of 2 or more."""
    box: Literal["xyxy", "xywh", "cxcywh"] | None = None
    """A box is two corners (the default), a corner and a size, or a centre and a size."""


class Table(Records):
    path: str
    """A CSV, TSV, JSON, JSON Lines, Parquet or xlsx file, a folder of those, or a folder of images."""
    sheet: str | None = None
    """The worksheet of an xlsx file, where several have data."""
    encoding: str = "utf-8-sig"
    """The encoding of a text file, such as `cp1252` or `utf-16`."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of `number` answers. It must be given when an answer could be read either way."""


class Hub(Records):
    name: str
    """The data set's name on the Hugging Face Hub."""
    config: str | None = None
    """Its configuration, where it has several."""
    revision: str | None = None
    """A branch, tag or commit. The commit that it names at first use is kept."""

    def hub_repo(self) -> tuple[str, str | None] | None:
        return self.name, self.revision


class Own(Source):
    """A user's source. Its function gets `path` and every key that is not ours."""

    model_config = ConfigDict(extra="allow")
    kind: Kind = "text"
    path: str | None = None
    """A file or folder. Changing its content makes the dataset stale."""


SOURCES: dict[str, type[Source]] = {
    "scenes": Scenes,
    "clevr": Clevr,
    "superclevr": SuperClevr,
    "geoqa": GeoQa,
    "geometry3k": Geometry3k,
    "tabmwp": TabMwp,
    "gsm8k": Gsm8k,
    "svamp": Svamp,
    "aitz": Aitz,
    "voc": Detection,
    "coco": Detection,
    "yolo": Detection,
    "table": Table,
    "hub": Hub,
}


class Dataset(Section):
    golds: Literal["required", "optional"] = Field(default="required", exclude_if=lambda golds: golds == "required")
    """With `optional`, a row needs no answer, its messages stay exactly as logged, and no logged reply is a gold."""
    fractions: dict[str, Rate] | None = None
    """Splits to make from the training rows. Where no source has a held-out split: validation 0.1 and test 0.2."""
    group_by: str | None = None
    """A column whose equal values stay in one split. By default rows go by their first image, or their question."""
    limit: dict[str, Count] = {}
    """The most rows in a split, such as `{train: 1000, test: 200}`."""
    max_rejected: Rate = 0.05
    """The stage fails above this share of bad rows."""
    max_pixels: Annotated[int, Field(ge=4096)] = 4_194_304
    """A larger image is scaled down to this area before it is stored."""
    pixel_range: tuple[float, float] | None = Field(default=None, exclude_if=unset)
    """The values of black and white in images of more than 8 bits. By default the bits that the brightest one needs."""
    seed: int = 0
    """Seeds the splits, the samples and the drawn scenes."""

    @model_validator(mode="after")
    def _values_agree(self) -> Self:
        total = sum((self.fractions or {}).values())
        if total > 1 + 1e-6 or ("train" in (self.fractions or {}) and total < 1 - 1e-6):
            raise ValueError(f"`fractions` add up to {total:g}. Make that 1, or leave `train` out to give it the rest.")
        if self.pixel_range and self.pixel_range[0] >= self.pixel_range[1]:
            raise ValueError("`pixel_range` is the value of black and then a larger one of white, as in [0, 4095].")
        return self


@dataclass(frozen=True)
class DatasetOptions:
    common: Dataset
    main: Source
    splits: dict[str, Source]
    """Splits that come from other sources than the main one."""

    def sources(self) -> list[Source]:
        return [self.main, *self.splits.values()]

    def with_kind(self, kind: str, sources: list[Source]) -> Self:
        def own(source: Source) -> Source:
            return source.model_copy(update={"kind": kind}) if any(source is each for each in sources) else source

        return replace(self, main=own(self.main), splits={name: own(source) for name, source in self.splits.items()})

    def as_written(self) -> dict[str, Any]:
        splits = {name: source.as_written() for name, source in self.splits.items()}
        return {**self.common.model_dump(mode="json"), **self.main.as_written(), "splits": splits}


@functools.lru_cache(maxsize=4096)
def column_name(written: Hashable) -> str:
    """`Part No.` becomes `part_no`."""
    return re.sub(r"\W+", "_", str(written).casefold()).strip("_")


def parse_dataset(given: object) -> DatasetOptions:
    if isinstance(given, DatasetOptions):
        return given
    if given is None:
        raise TonError("dataset: this key is required. Add, for example, `dataset: {source: scenes}`.")
    if not isinstance(given, dict):
        raise TonError("dataset: expected keys and values, such as `{source: table, path: data/parts.csv}`.")
    splits = given.get("splits") or {}
    if not isinstance(splits, dict):
        raise TonError("dataset.splits: expected a source for each name, such as `test: {source: table, path: t.csv}`.")
    own = {key: value for key, value in given.items() if key != "splits" and key not in Dataset.model_fields}
    main = _source(own, "dataset", also=[*Dataset.model_fields, "splits"])
    return DatasetOptions(
        validate(Dataset, {key: value for key, value in given.items() if key in Dataset.model_fields}, "dataset"),
        main,
        {name: _source(source, f"dataset.splits.{name}", like=main) for name, source in splits.items()},
    )


def _source(given: object, key: str, also: list[str] | None = None, like: Source | None = None) -> Source:
    name = given.get("source", "table" if "path" in given else None) if isinstance(given, dict) else None
    if not isinstance(given, dict) or not isinstance(name, str):
        raise TonError(f"{key}.source: this key is required. {suggest('', SOURCES)}")
    if name not in SOURCES and not is_plugin(name):
        raise TonError(f"{key}.source: `{name}` is not known. {suggest(name, SOURCES)}")
    schema = SOURCES.get(name, Own)
    for unknown in given.keys() - schema.model_fields.keys() if schema is not Own else ():
        hint = suggest(unknown, [*schema.model_fields, *(also or [])])
        raise TonError(f"{key}.{unknown}: unknown key for the source `{name}`. {hint}")
    inherited = {}
    if like and issubclass(schema, Records | Own) and ("kind" in like.model_fields_set or like.kind != "auto"):
        inherited = {} if isinstance(like, Detection) else {"kind": like.kind}
    return validate(schema, inherited | given, key)


DatasetSection = Annotated[DatasetOptions, PlainValidator(parse_dataset), PlainSerializer(DatasetOptions.as_written)]


class DatasetKeys(Section):
    dataset: Annotated[DatasetSection, Field(default=None, validate_default=True), SkipJsonSchema()]
