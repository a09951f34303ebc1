"""Prompts and targets as token ids. It needs the model's processor, and none of its weights."""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path
from typing import Any

from PIL import Image as Pillow
from torch import Tensor
from transformers import AutoConfig, AutoProcessor

from ton_pipeline.answers.completion import SKIP, TAG, write_completion
from ton_pipeline.answers.points import UNIT, Frame
from ton_pipeline.answers.prompts import Template
from ton_pipeline.answers.scoring import SPATIAL
from ton_pipeline.errors import TonError
from ton_pipeline.example import Example
from ton_pipeline.modeling.families import NO_IMAGE, family_of, image_token
from ton_pipeline.modeling.packed import FeatureStore, PackedModel
from ton_pipeline.modeling.sequences import Ids, Prompt
from ton_pipeline.runtime.experiment.settings import Image

_MARK = "TARGET"
# An export's chat template holds the base model's between these. The empty texts keep Jinja from trimming its ends.
BASE_START, BASE_END = '{#- The template of the base model. -#}{{ "" }}', '{{ "" }}{#- Its end. -#}'


@dataclass(frozen=True)
class Forcing:
    """Token ids that force a mode. They are cut from whole targets, because tags share tokens with their neighbours."""

    opening: Ids
    """What a skip and a thought start with."""
    blank: Ids
    """The tokens that, after `opening`, would leave the thought blank."""
    skip: Ids
    """A skip, up to its answer."""
    decision: slice
    """The tokens of `skip` whose joint probability is `p_skip`."""

    def steer(self, mode: str) -> tuple[Ids, Ids]:
        """The tokens that a mode forces, and those that it bans right after them."""
        return {"think": (self.opening, self.blank), "skip": (self.skip, ())}.get(mode, ((), ()))

    def p_skip(self, log_probs: tuple[float, ...]) -> float:
        """From the log-probabilities of a forced skip's tokens."""
        return math.exp(sum(log_probs[self.decision]))


class Prompter:
    def __init__(self, folder: Path, limits: Image, coordinates: str = "auto", *, remote_code: bool = False) -> None:
        try:
            self.config = AutoConfig.from_pretrained(folder, trust_remote_code=remote_code)
            self.processor: Any = AutoProcessor.from_pretrained(
                folder, padding_side="left", trust_remote_code=remote_code
            )
        except (ValueError, OSError) as error:
            own_code = "It runs code of its own. If you trust that, set `trust_remote_code: true`."
            cause = own_code if "custom code" in str(error) else str(error).splitlines()[0]
            raise TonError(f"model: {folder} does not load. {cause}") from error
        self.image_id = image_token(self.config)
        self.sees = self.image_id != NO_IMAGE
        """A text-only model does not, and its processor is its tokenizer."""
        if self.sees != hasattr(self.processor, "image_processor"):
            raise TonError(f"model: {folder} is not a vision-language model with an image token and a processor.")
        if not self.processor.chat_template:
            raise TonError(f"model: {folder} has no chat template. Choose the family's Instruct model.")
        self.tokenizer = self.processor.tokenizer if self.sees else self.processor
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        if BASE_START in self.processor.chat_template:  # an export, whose template would add an instruction to ours
            self.processor.chat_template = self.processor.chat_template.split(BASE_START, 1)[1].rsplit(BASE_END, 1)[0]
            self.tokenizer.response_template = None
        self.family = family_of(self.config)
        self.image_options = (
            self.family.limit_images(self.processor, self.config, limits.min_pixels, limits.max_pixels)
            if self.family
            else {}
        )
        self.coordinates = (
            (self.family.coordinates if self.family else "unit") if coordinates == "auto" else coordinates
        )
        self.context: int = self.config.get_text_config().max_position_embeddings
        self.never_sampled = [self.image_id] if self.sees else []
        self._slots: dict[tuple[int, int], tuple[Ids, Tensor | None]] = {}
        self._pixels = functools.lru_cache(maxsize=32)(self._read_pixels)
        control = [t.content for t in self.tokenizer.added_tokens_decoder.values() if t.special]
        self.control = re.compile("|".join(re.escape(token) for token in control if not TAG.fullmatch(token)))
        self._lead, self._end = self._assistant_turn()
        self.end_ids = frozenset({self.encode(self._end)[-1], self.tokenizer.eos_token_id})

    def encode(self, text: str) -> Ids:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def decode(self, ids: Ids) -> str:
        """A completion's text without its end token. Any other control token stays visible."""
        body = ids[:-1] if ids and ids[-1] in self.end_ids else ids
        return str(self.tokenizer.decode(body, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def prompt(self, example: Example, template: Template) -> Prompt:
        if example.images and not self.sees:
            raise TonError(
                f"model: this `{self.config.model_type}` model reads only text, and example {example.example_id} has "
                "an image. Choose a vision-language model."
            )
        slots = [self._slot(image) for image in example.images] if self.family else []
        frame = self._frame(example, slots)
        message = template(example, frame)
        self.refuse_control_tokens(message, example)
        text = self._render(message, len(example.images))
        if not self.family:
            ids = self.inputs([text], [example.images])["input_ids"][0]
            return Prompt(message, text, example.images, tuple(map(int, ids)), (), frame)
        pending = iter(slots)
        ids = [
            each for token in self.encode(text) for each in (next(pending)[0] if token == self.image_id else [token])
        ]
        return Prompt(message, text, example.images, tuple(ids), tuple(g for _, g in slots if g is not None), frame)

    def inputs(self, texts: list[str], images: Sequence[Sequence[Path]], **options: Any) -> Any:
        """The processor's own output, for the plain path."""
        if any(images):
            options["images"] = [[Pillow.open(image) for image in own] for own in images]
        return self.processor(text=texts, add_special_tokens=False, **options)

    def target_text(self, completion: str) -> str:
        """A completion as the chat template writes it, through the end token."""
        return self._lead + completion + self._end

    def target(self, completion: str) -> Ids:
        return self.encode(self.target_text(completion))

    def opening(self, words: str) -> Ids:
        """The start of a reply, to force."""
        return self.encode(self._lead + words)

    def packed(self, model: Any, cache: FeatureStore | None = None) -> PackedModel:
        """The model on the fast path, which only a known family has."""
        assert self.family
        return PackedModel(model, self.family, self.end_ids, self._pixels, cache)

    def refuse_control_tokens(self, text: str, example: Example) -> None:
        if found := self.control.search(text):
            raise TonError(
                f"Example {example.example_id} holds `{found[0]}`, which this model reads as a control token "
                f"and not as text. Remove it from the data. The question is: {example.question[:80]}"
            )

    @functools.cached_property
    def reply_header(self) -> str:
        """What the template writes to make the model reply, such as `Assistant:`."""
        turns = [self._turn("user", "?")]
        return self._render("?", 0).removeprefix(self.processor.apply_chat_template(turns, tokenize=False))

    @functools.cached_property
    def forcing(self) -> Forcing:
        skips = [self.target(write_completion(SKIP, answer)) for answer in ("3", "yes", "[0", '{"', "-1")]
        skip = tuple(commonprefix(skips))
        opening = tuple(commonprefix([skip, *(self.target(write_completion(t, "3")) for t in ("The", "3", "A"))]))
        closed = next(n for n in range(len(skip) + 1) if "</think>" in self.decode(skip[:n]))
        unwritten = "<think>".removeprefix(self.decode(opening).lstrip())
        texts = self.tokenizer.batch_decode([[token] for token in range(len(self.tokenizer))])
        leaves_blank = re.compile(re.escape(unwritten) + r"(\s+$|\s*<)")
        blank = {token for token, text in enumerate(texts) if leaves_blank.match(text)} | self.end_ids
        return Forcing(opening, tuple(sorted(blank)), skip, slice(len(opening), closed))

    def _read_pixels(self, image: Path) -> dict[str, Tensor]:
        with Pillow.open(image) as opened:
            return dict(self.processor.image_processor(images=[[opened]], return_tensors="pt"))

    def _turn(self, role: str, text: str, images: int = 0) -> dict[str, Any]:
        parts = [*[{"type": "image"}] * images, {"type": "text", "text": text}]
        return {"role": role, "content": parts if self.sees else text}

    def _render(self, message: str, images: int, reply: str | None = None) -> str:
        turns = [self._turn("user", message, images)]
        if reply is not None:
            turns.append(self._turn("assistant", reply))
        return str(self.processor.apply_chat_template(turns, tokenize=False, add_generation_prompt=reply is None))

    def _assistant_turn(self) -> tuple[str, str]:
        """What the template writes before a reply, and after it up to the end token."""
        prompt = self._render("?", 1)
        for reply in (write_completion(SKIP, "3"), write_completion("Two cubes.", "3"), _MARK):
            whole = self._render("?", 1, reply)
            if TAG.search(prompt) or not whole.startswith(prompt) or reply not in whole[len(prompt) :]:
                raise TonError(
                    "model: its chat template writes or rewrites the think block, so the model could not choose "
                    "when to think. Use the family's Instruct model, whose template leaves replies alone."
                )
        lead, tail = whole[len(prompt) :].split(_MARK)
        end = self.control.search(tail)
        return lead, end[0] if end else self.tokenizer.eos_token

    def _slot(self, image: Path) -> tuple[Ids, Tensor | None]:
        """The tokens and the grid of an image, which depend on its size alone."""
        with Pillow.open(image) as opened:
            size = opened.size
        if size not in self._slots:
            placeholder = self.tokenizer.convert_ids_to_tokens(self.image_id)
            blank = Pillow.new("RGB", size, "white")
            out = self.processor(text=[placeholder], images=[[blank]], add_special_tokens=False, return_tensors="pt")
            self._slots[size] = tuple(out["input_ids"][0].tolist()), out.get("image_grid_thw")
        return self._slots[size]

    def _frame(self, example: Example, slots: list[tuple[Ids, Tensor | None]]) -> Frame:
        if example.kind not in SPATIAL or self.coordinates == "unit":
            return UNIT
        if self.coordinates == "thousandths":
            return (1000.0, 1000.0)
        if slots and (grid := slots[-1][1]) is not None:
            patch = self.processor.image_processor.patch_size
            return (float(grid[0, 2] * patch), float(grid[0, 1] * patch))
        with Pillow.open(example.images[-1]) as image:
            return (float(image.width), float(image.height))
