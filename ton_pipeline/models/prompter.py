"""Prompts and targets as token ids. It needs the model's processor, and none of its weights."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image as Pillow
from torch import Tensor
from transformers import AutoConfig, AutoProcessor

from ton_pipeline.answers.completion import TAG, write_completion
from ton_pipeline.answers.native import STYLES
from ton_pipeline.answers.points import UNIT, Frame
from ton_pipeline.answers.prompts import FOR_NATIVE_BLOCKS, Template
from ton_pipeline.answers.scoring import SPATIAL
from ton_pipeline.errors import TonError
from ton_pipeline.example import Example
from ton_pipeline.models.families import NO_IMAGE, family_of, image_token, placeholders
from ton_pipeline.models.forcing import Forcing
from ton_pipeline.models.think_block import REPLY, TAGS, ThinkBlock, native_block
from ton_pipeline.packed.model import FeatureStore, PackedModel
from ton_pipeline.packed.sequences import Ids, Prompt
from ton_pipeline.runtime.experiment.settings import Image
from ton_pipeline.runtime.store.files import read_json

# An export's chat template holds the base model's between these. The empty texts keep Jinja from trimming its ends.
BASE_START, BASE_END = '{#- The template of the base model. -#}{{ "" }}', '{{ "" }}{#- Its end. -#}'


class Prompter:
    def __init__(
        self,
        folder: Path,
        limits: Image,
        coordinates: str = "auto",
        *,
        remote_code: bool = False,
        system: str | None = None,
        taught_tags: bool = False,
    ) -> None:
        """`taught_tags` says that the weights have learned TON's tags, whatever block their template has."""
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
        """Whether the model takes images. A text-only model's processor is its tokenizer."""
        if self.sees != hasattr(self.processor, "image_processor"):
            raise TonError(f"model: {folder} is not a vision-language model with an image token and a processor.")
        if getattr(self.config, "quantization_config", None):
            raise TonError(
                f"model: {folder} is quantised, and training needs the whole weights. Name the model that it was made "
                "from, and set `tuning.bits: 4` to train it in 4 bits."
            )
        self.tokenizer = self.processor.tokenizer if self.sees else self.processor
        template = self.processor.chat_template or self.tokenizer.chat_template
        self.processor.chat_template = template.get("default") if isinstance(template, dict) else template
        if not self.processor.chat_template:
            raise TonError(f"model: {folder} has no chat template. Choose the family's Instruct model.")
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        if BASE_START in self.processor.chat_template:  # an export, whose template would add an instruction to ours
            self.processor.chat_template = self.processor.chat_template.split(BASE_START, 1)[1].rsplit(BASE_END, 1)[0]
            self.tokenizer.response_template = None
        self.family = family_of(self.config)
        sizes = None if limits.min_pixels == Image().min_pixels else limits.min_pixels, limits.max_pixels
        self.image_options = self.family.limit_images(self.processor, self.config, *sizes) if self.family else {}
        self.coordinates = (
            (self.family.coordinates if self.family else "unit") if coordinates == "auto" else coordinates
        )
        self.context: int = self.config.get_text_config().max_position_embeddings
        self.never_sampled = placeholders(self.config)
        self._slots: dict[tuple[int, int], tuple[Ids, Tensor | None]] = {}
        self._pixels = functools.lru_cache(maxsize=32)(self._read_pixels)
        control = [t.content for t in self.tokenizer.added_tokens_decoder.values() if t.special]
        self.control = re.compile("|".join(re.escape(token) for token in control if not TAG.fullmatch(token)))
        if system and (found := self.control.search(system)):
            raise TonError(f"prompt.system: this model reads `{found[0]}` as a control token. Remove it.")
        self.system, self.system_turns = system, [self._turn("system", system)] if system else []
        self.block = (None if taught_tags else self._own_block()) or TAGS
        self.native = self.block.native
        self._lead, self._end = self._assistant_turn()
        if system and system.strip() not in self._render("?", 0):
            raise TonError("prompt.system: this model's chat template drops it. Put it into `prompt.template`.")
        stops = read_json(folder / "generation_config.json", {}).get("eos_token_id") or []
        stops = [stops] if isinstance(stops, int) else stops
        self.end_ids = frozenset({self.encode(self._end)[-1], self.tokenizer.eos_token_id, *stops})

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

    def prompt(self, example: Example, template: Template) -> Prompt:
        if example.images and not self.sees:
            raise TonError(
                f"model: this `{self.config.model_type}` model reads only text, and example {example.example_id} has "
                "an image. Choose a vision-language model."
            )
        slots = [self._slot(image) for image in example.images] if self.family else []
        frame = self._frame(example, slots)
        message = self.wording(template)(example, frame)
        self.refuse_control_tokens(message, example)
        text = self._render(message, len(example.images))
        if not self.family:
            ids = self.inputs([text], [example.images])["input_ids"][0]
            return Prompt(message, text, example.images, tuple(map(int, ids)), (), frame)
        if expanded := self.family.with_image_tokens(self.processor, text):
            return Prompt(message, text, example.images, self.encode(expanded), (), frame)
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
        turns = [*self.system_turns, self._turn("user", "?")]
        switch = {"enable_thinking": True} if self.native else {}
        return self._render("?", 0).removeprefix(self.processor.apply_chat_template(turns, tokenize=False, **switch))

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

    def _read_pixels(self, image: Path) -> dict[str, Tensor]:
        with Pillow.open(image) as opened:
            return dict(self.processor.image_processor(images=[[opened]], return_tensors="pt"))

    def _turn(self, role: str, text: str, images: int = 0) -> dict[str, Any]:
        parts = [*[{"type": "image"}] * images, {"type": "text", "text": text}]
        return {"role": role, "content": parts if self.sees else text}

    def _render(self, message: str, images: int, reply: dict[str, str] | None = None) -> str:
        turns = [*self.system_turns, self._turn("user", message, images)]
        return self._chat(turns, True if self.native else None, reply).removesuffix(self.block.prefill)

    def _chat(self, turns: list[dict[str, Any]], thinking: bool | None, reply: dict[str, str] | None) -> str:
        turns = [*turns, reply | self._turn("assistant", reply["content"])] if reply else turns
        switch = {} if thinking is None else {"enable_thinking": thinking}
        return str(self.processor.apply_chat_template(turns, tokenize=False, add_generation_prompt=not reply, **switch))

    def _own_block(self) -> ThinkBlock | None:
        return native_block(
            self.processor.chat_template, lambda text, *rest: self._chat([self._turn("user", text)], *rest)
        )

    def _assistant_turn(self) -> tuple[str, str]:
        """What the template writes before a reply, and after it up to the end token."""
        prompt, whole = self._render("?", 1), self._render("?", 1, {"content": REPLY})
        before, found, tail = whole.rpartition(REPLY)
        if not found or not (self.native or before.startswith(prompt)):
            raise TonError(
                "model: its chat template does not write a reply after its own prompt, so there is no target to "
                "train on. Use the family's Instruct model."
            )
        # Some templates put an empty think block before every reply, though their model never writes one.
        lead = "" if self.native else re.sub(r"<think>\s*</think>\s*", "", before[len(prompt) :])
        end = self.control.search(tail)
        return lead, end[0] if end else self.tokenizer.eos_token

    def _slot(self, image: Path) -> tuple[Ids, Tensor | None]:
        """The tokens and the grid of an image, which depend on its size alone."""
        with Pillow.open(image) as opened:
            size = opened.size
        if size not in self._slots:
            placeholder = str(self.processor.image_token)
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
