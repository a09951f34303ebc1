"""`ton.json`: what an export needs besides its weights and processor, to answer as it was evaluated."""

import re
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from ton_pipeline.answers.points import Frame
from ton_pipeline.data.records.conversion import LABELS
from ton_pipeline.errors import TonError, suggest
from ton_pipeline.example import Example
from ton_pipeline.runtime.experiment.settings import Image
from ton_pipeline.runtime.store.files import read_json
from ton_pipeline.serving.kinds import Cues, likeliest

FILE, FORMAT = "ton.json", 3
"""Format 1 has the base model's chat template, 2 one that adds the instruction, and 3 may also be an adapter."""


class Base(BaseModel):
    """The model that an exported adapter goes on."""

    name: str
    commit: str | None
    """Of a model on the Hub."""
    precision: str
    rank: int
    """The adapter's."""
    sample: str
    """The hash of a sample of its weights."""


class ExportSettings(BaseModel):
    format: int = FORMAT
    prompt: str
    """The user's turn, with `{question}`, and for points `{width}` and `{height}`."""
    kind: str
    prompts: dict[str, str] = {}
    """For a model that was trained on several kinds of answer, the prompt of each. `kind` is the commonest."""
    message_ends: tuple[str, str] | None = None
    """Where the user's prompt function reads more than the question, the caller must write the whole message. These
    are the first and the last word of every such message, each empty if it varied."""
    cues: Cues = {}
    question: str = ""
    """The question of every training example, if they all had the same."""
    labels: str = ""
    """The line that listed the possible answers under every training question, if there was one."""
    needs_image: bool = True
    """Every training example had one."""
    verbatim: bool = False
    """The dataset kept every word of its rows, as it does with `golds: optional`."""
    unused: list[str] = []
    """The columns that the dataset kept from the model."""
    system: str | None = None
    native: bool = False
    """The model thinks in the block that its own template knows, and replies without answer tags."""
    own_style: bool = False
    """It is such a model, and has had no SFT or GRPO. So it replies in its own words."""
    base: Base | None = None
    """For an export that is an adapter."""
    coordinates: str
    frame: Frame | None = None
    """The width and height in whose units points are written, if that is the same for every example."""
    image: Image
    stored_pixels: int
    """The dataset scaled larger images down to this area, before the processor saw them."""
    pixel_range: tuple[float, float] | None = None
    """The levels that the dataset made black and white, in images with more than 8 bits."""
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

    @property
    def prompt_of(self) -> dict[str, str]:
        return self.prompts or {self.kind: self.prompt}

    @property
    def own_template(self) -> bool:
        """The export adds nothing to a conversation, so it keeps the base model's chat template."""
        is_verbatim = set(self.prompt_of.values()) == {"{question}"} and not self.message_ends
        return self.own_style and is_verbatim and not self.system

    @property
    def instruction_ends(self) -> list[tuple[str, str]]:
        """How each kind's message starts and ends, once it has its instruction."""
        pieces = (re.split(r"\{(?:question|width|height)\}", prompt) for prompt in self.prompt_of.values())
        return [(parts[0], parts[-1]) for parts in pieces if parts[0] or parts[-1]]

    def has_instruction(self, message: str) -> bool:
        return any(message.startswith(start) and message.endswith(end) for start, end in self.instruction_ends)

    def completed(self, question: str) -> str:
        """A bare question as it was put in training."""
        question = question.strip() or self.question
        return question + self.labels if question and LABELS not in question else question

    def kind_of(self, question: str) -> str:
        return likeliest(question, self.prompt_of, self.cues)

    def check_kind(self, kind: str | None) -> None:
        if kind and kind not in self.prompt_of:
            raise TonError(f"The model was not trained on the kind `{kind}`. {suggest(kind, self.prompt_of)}")


def fill(prompt: str, example: Example, frame: Frame) -> str:
    sized = prompt.replace("{width}", f"{frame[0]:.0f}").replace("{height}", f"{frame[1]:.0f}")
    return sized.replace("{question}", example.question)
