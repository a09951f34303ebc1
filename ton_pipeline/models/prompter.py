"""Prompts and targets as token ids. It needs the model's processor, and none of its weights."""

import datetime
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import jinja2
from PIL import Image as Pillow
from transformers import AutoConfig, AutoProcessor

from ton_pipeline.answers.completion import write_completion
from ton_pipeline.answers.native import STYLES
from ton_pipeline.answers.points import UNIT, Frame
from ton_pipeline.answers.prompts import BE_BRIEF, FOR_NATIVE_BLOCKS, Template
from ton_pipeline.answers.scoring import SPATIAL
from ton_pipeline.errors import TonError
from ton_pipeline.example import Example, Turn
from ton_pipeline.models.chat_format import ChatFormat
from ton_pipeline.models.families import NO_IMAGE, family_of, image_token, placeholders
from ton_pipeline.models.forcing import Forcing
from ton_pipeline.models.generation_config import GenerationSettings
from ton_pipeline.models.image_limits import limit_images
from ton_pipeline.models.image_tokens import ImageTokens, Slot, expanded
from ton_pipeline.models.think_block import TAGS
from ton_pipeline.packed.model import FeatureStore, PackedModel
from ton_pipeline.packed.sequences import Cutoff, Ids, Prompt
from ton_pipeline.runtime.experiment.settings import Image
from ton_pipeline.runtime.params import ModelParams


@dataclass(frozen=True, eq=False)
class ChatPrompt(Prompt):
    """A prompt with the conversation that it was made from, for a server that applies the template itself."""

    turns: tuple[Turn, ...]
    """All of them, from any system prompt to the question."""
    arguments: dict[str, Any]
    """The template's switch, as it was set."""


class Prompter:
    def __init__(
        self,
        folder: Path,
        limits: Image,
        coordinates: str = "auto",
        *,
        remote_code: bool = False,
        system: str | None = None,
        thinks: bool | None = None,
        date: datetime.date | None = None,
    ) -> None:
        self.config, self.processor = _load(folder, remote_code=remote_code)
        self.image_id = image_token(self.config)
        self.sees = self.image_id != NO_IMAGE
        """Whether the model takes images. A text-only model's processor is its tokenizer."""
        self.tokenizer = self.processor.tokenizer if self.sees else self.processor
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        self.family = family_of(self.config)
        self.image_options = limit_images(self.processor, self.config, limits) if self.sees else {}
        self.coordinates = (
            (self.family.coordinates if self.family else "unit") if coordinates == "auto" else coordinates
        )
        self.context: int = self.config.get_text_config().max_position_embeddings
        self.never_sampled = placeholders(self.config)
        self._images = ImageTokens(self.processor)

        self.chat = ChatFormat(self.processor, thinks=thinks, date=date)
        self.block, self.native, self.control = self.chat.block, self.chat.block.native, self.chat.control
        self.system = system
        self._system_turns = [Turn("system", system)] if system else []
        self.system_turns = [self.chat.message(turn) for turn in self._system_turns]
        if system and (found := self.control.search(system)):
            raise TonError(f"prompt.system: this model reads `{found[0]}` as a control token. Remove it.")
        if system and not self.chat.keeps_system_prompts:
            raise TonError("prompt.system: this model's chat template drops it. Put it into `prompt.template`.")

        own = GenerationSettings.read(folder)
        self.end_ids = frozenset({self.encode(self.chat.end)[-1], self.tokenizer.eos_token_id, *own.end_ids})
        self.temperature, self.cutoff = (own.temperature, own.cutoff) if self.native else (0.0, Cutoff())
        """How the model is evaluated and served: as its makers say if it already thinks, and otherwise greedily."""

    @classmethod
    def of(cls, folder: Path, params: ModelParams, *, taught_tags: bool = False) -> Self:
        """For a stage. With `taught_tags` the weights have learned TON's tags, whatever block their template has."""
        return cls(
            folder,
            params.image,
            params.prompt.coordinates,
            remote_code=params.trust_remote_code,
            system=params.prompt.system,
            thinks=False if taught_tags else params.prompt.thinks,
            date=params.prompt.date,
        )

    def encode(self, text: str) -> Ids:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def decode(self, ids: Ids) -> str:
        """A completion's text without its end token. Any other control token stays visible."""
        body = ids[:-1] if ids and ids[-1] in self.end_ids else ids
        return self.block.with_think_tags(self.spelled(body))

    def spelled(self, ids: Ids) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def wording(self, template: Template) -> Template:
        """The prompt template to use. A model that already thinks is not asked to, and answers without tags."""
        return FOR_NATIVE_BLOCKS.get(template, template) if self.native else template

    def completion(self, thought: str, answer: str, style: str = "plain") -> str:
        """What the model is taught to write. `style` is how one that already thinks gives its answers."""
        if not self.native:
            return write_completion(thought, answer)
        return self.block.around(thought) + STYLES[style].format(answer)

    def prompt(self, example: Example, template: Template) -> ChatPrompt:
        """The example's earlier turns and its question. Its own system prompt takes the place of `prompt.system`."""
        return self._prompt(example, template, self._history(example), thinking=True)

    def prompt_without_thinking(self, example: Example, template: Template) -> ChatPrompt:
        """With the model's own no-think switch on, or else its empty block. What follows is the reply alone."""
        return self._prompt(example, template, self._history(example), thinking=False)

    def brief_prompt(self, example: Example, template: Template) -> ChatPrompt:
        """With a request to be brief at the end of the system prompt, or of the question if the template has none."""
        history = self._history(example)
        if not self.chat.keeps_system_prompts:
            wording = self.wording(template)
            return self.prompt(example, lambda each, frame: f"{wording(each, frame)}\n\n{BE_BRIEF}")
        if history and history[0].role == "system":
            history[0] = history[0]._replace(text=f"{history[0].text}\n\n{BE_BRIEF}")
        else:
            history.insert(0, Turn("system", BE_BRIEF))
        return self._prompt(example, template, history, thinking=True)

    def inputs(self, texts: list[str], images: Sequence[Sequence[Path]], **options: Any) -> Any:
        """The processor's own output, for the plain path."""
        if any(images):
            options["images"] = [[Pillow.open(image) for image in own] for own in images]
        return self.processor(text=texts, add_special_tokens=False, **options)

    def target_text(self, completion: str) -> str:
        """A completion as the chat template writes it, through the end token."""
        return self.chat.lead + completion + self.chat.end

    def target(self, completion: str) -> Ids:
        return self.encode(self.target_text(completion))

    def opening(self, words: str) -> Ids:
        """The start of a reply, to force."""
        return self.encode(self.chat.lead + words)

    def packed(self, model: Any, cache: FeatureStore | None = None) -> PackedModel:
        """The model on the fast path, which only a known family has."""
        assert self.family
        return PackedModel(model, self.family, self.end_ids, self._images.pixels, cache)

    def refuse_control_tokens(self, text: str, example: Example) -> None:
        if found := self.control.search(text):
            raise TonError(
                f"Example {example.example_id} holds `{found[0]}`, which this model reads as a control token "
                f"and not as text. Remove it from the data. The question is: {example.question[:80]}"
            )

    @functools.cached_property
    def reply_header(self) -> str:
        """What the template writes to make the model reply, such as `Assistant:`."""
        return self.chat.reply_header([*self._system_turns, Turn("user", "?")])

    @functools.cached_property
    def forcing(self) -> Forcing:
        return Forcing.of(self)

    @property
    def no_thought(self) -> Ids:
        """What a model that already thinks must start with, to give a plain reply."""
        return self.encode(self.block.empty) if self.native else ()

    @property
    def untrained_tags(self) -> list[int]:
        """The think tags that are tokens of their own, in a model that was never taught to write them."""
        tokens = self.tokenizer.get_added_vocab()
        return [] if self.native else [tokens[tag] for tag in TAGS.tags if tag in tokens]

    def _history(self, example: Example) -> list[Turn]:
        has_its_own = any(turn.role == "system" for turn in example.history)
        return [*([] if has_its_own else self._system_turns), *example.history]

    def _prompt(self, example: Example, template: Template, history: list[Turn], *, thinking: bool) -> ChatPrompt:
        if example.images and not self.sees:
            raise TonError(
                f"model: this `{self.config.model_type}` model reads only text, and example {example.example_id} has "
                "an image. Choose a vision-language model."
            )
        slots = [self._images.slot(image) for image in example.images] if self.family else []
        frame = self._frame(example, slots)
        message = self.wording(template)(example, frame)
        turns = (*history, Turn("user", message, len(example.images) - sum(turn.images for turn in history)))
        text = self._text(example, turns, thinking=thinking)
        ids, grids = self._ids(text, example.images, slots), tuple(grid for _, grid in slots if grid is not None)
        arguments = self.chat.switch.on if thinking else self.chat.switch.off
        return ChatPrompt(message, text, example.images, ids, grids, frame, turns, arguments)

    def _text(self, example: Example, turns: Sequence[Turn], *, thinking: bool) -> str:
        for turn in turns:
            self.refuse_control_tokens(turn.text, example)
        try:
            text = self.chat.prompt(turns) if thinking else self.chat.prompt_without_thinking(turns)
        except jinja2.TemplateError as error:
            raise TonError(
                f"The model's chat template refuses the conversation of example {example.example_id}: {error} "
                f"Mend or remove that row. The question is: {example.question[:80]}"
            ) from error
        if thinking and self.chat.shuts_off_thinking(text):
            raise TonError(
                f"The messages of example {example.example_id} turn the model's thinking off, so there is no thought "
                "to shorten. Take the switch, such as `/no_think`, out of its system prompt, or remove such rows. "
                f"The question is: {example.question[:80]}"
            )
        return text

    def _ids(self, text: str, images: Sequence[Path], slots: list[Slot]) -> Ids:
        """With each image's placeholder expanded to its tokens."""
        if not self.family:
            return tuple(map(int, self.inputs([text], [images])["input_ids"][0]))
        if whole := self.family.with_image_tokens(self.processor, text):
            return self.encode(whole)
        return expanded(self.encode(text), self.image_id, slots)

    def _frame(self, example: Example, slots: list[Slot]) -> Frame:
        if example.kind not in SPATIAL or self.coordinates == "unit":
            return UNIT
        if self.coordinates == "thousandths":
            return (1000.0, 1000.0)
        if slots and (grid := slots[-1].grid) is not None:
            patch = self.processor.image_processor.patch_size
            return (float(grid[0, 2] * patch), float(grid[0, 1] * patch))
        with Pillow.open(example.images[-1]) as image:
            return (float(image.width), float(image.height))


def _load(folder: Path, *, remote_code: bool) -> tuple[Any, Any]:
    """The model's configuration and processor."""
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=remote_code)
        processor = AutoProcessor.from_pretrained(folder, padding_side="left", trust_remote_code=remote_code)
    except (ValueError, OSError) as error:
        own_code = "It runs code of its own. If you trust that, set `trust_remote_code: true`."
        cause = own_code if "custom code" in str(error) else str(error).splitlines()[0]
        raise TonError(f"model: {folder} does not load. {cause}") from error
    if (image_token(config) != NO_IMAGE) != hasattr(processor, "image_processor"):
        raise TonError(f"model: {folder} is not a vision-language model with an image token and a processor.")
    if getattr(config, "quantization_config", None):
        raise TonError(
            f"model: {folder} is quantised, and training needs the whole weights. Name the model that it was made "
            "from, and set `tuning.bits: 4` to train it in 4 bits."
        )
    return config, processor
