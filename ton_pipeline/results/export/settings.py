"""`ton.json`: what an export needs besides its weights and processor, to answer as it was evaluated."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel

from ton_pipeline.answers.points import Frame
from ton_pipeline.errors import TonError
from ton_pipeline.example import Example
from ton_pipeline.runtime.experiment.settings import Image
from ton_pipeline.runtime.store.files import read_json

FILE, FORMAT = "ton.json", 1


class ExportSettings(BaseModel):
    format: int = FORMAT
    prompt: str
    """The user's turn, with `{question}`, and for points `{width}` and `{height}`."""
    kind: str
    prompts: dict[str, str] = {}
    """For a model that was trained on several kinds of answer, the prompt of each. `kind` is the commonest."""
    cues: dict[str, dict[str, float]] = {}
    """The commonest words of each kind's questions, by which a new question's kind is told."""
    coordinates: str
    image: Image
    stored_pixels: int
    """The dataset scaled larger images down to this area, before the processor saw them."""
    max_tokens: int
    threshold: float | None
    opening_ids: list[int]
    blank_ids: list[int]
    skip_ids: list[int]
    decision: tuple[int, int]

    @classmethod
    def read(cls, folder: Path) -> Self:
        if (content := read_json(folder / FILE) if folder.is_dir() else None) is None:
            raise TonError(f"{folder} has no {FILE}. Name a folder that `ton export` wrote.")
        if content["format"] > FORMAT:
            raise TonError(f"{folder} is an export of format {content['format']}. Upgrade ton-pipeline to read it.")
        return cls.model_validate(content)


def fill(prompt: str, example: Example, frame: Frame) -> str:
    sized = prompt.replace("{width}", f"{frame[0]:.0f}").replace("{height}", f"{frame[1]:.0f}")
    return sized.replace("{question}", example.question)
