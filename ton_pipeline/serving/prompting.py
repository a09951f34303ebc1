"""The checks and the image preparation that turn a question into a prompt, for `Model` and for `ton serve` alike."""

import functools
from pathlib import Path
from typing import NamedTuple

from ton_pipeline.data.examples import image_path
from ton_pipeline.data.images.storage import BadImageError, store_image
from ton_pipeline.data.limits import MAX_IMAGES
from ton_pipeline.data.rows import ImageSource
from ton_pipeline.errors import TonError
from ton_pipeline.example import Example
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.packed.sequences import Prompt
from ton_pipeline.project import Project
from ton_pipeline.serving.options import Options
from ton_pipeline.serving.questions import Question
from ton_pipeline.serving.settings import ExportSettings, fill

MAX_CHARACTERS, MAX_TURNS = 1_000_000, 1_000
"""Of a whole conversation. They bound the work that comes before the check against the model's context."""


class Asked(NamedTuple):
    prompt: Prompt
    kind: str | None
    """None for a model that is asked as its base model is, where nothing says what kind of answer to expect."""
    question: str
    may_think: bool
    """False where the model's own switch is off, as the caller or the messages asked."""


class PromptMaker:
    """Images are normalised as the dataset stage did, into `scratch`. It must last as long as the prompts."""

    def __init__(self, settings: ExportSettings, prompter: Prompter, scratch: Path) -> None:
        self._settings, self._prompter, self._scratch = settings, prompter, Project(scratch)
        self._stored_once = functools.cache(self._stored)

    def prompt(
        self, question: Question, options: Options, *, add_instruction: bool = True, thinking: bool = True
    ) -> Asked:
        """The text of a `TonError` says why the question cannot be asked."""
        settings, prompter = self._settings, self._prompter
        is_bare = add_instruction and not settings.own_template and not settings.has_instruction(question.text)
        text = settings.completed(question.text) if is_bare else question.text
        self._check(question, text)
        first, last = settings.message_ends or ("", "")
        if add_instruction and not (text.strip().startswith(first) and text.strip().endswith(last)):
            raise TonError(
                "this model's prompt function reads more than the question, so send the whole message as that function "
                f"words it: `{first} … {last}`"
            )
        kind = options.kind or settings.kind_of(text)
        files = [self._stored_once(each) if isinstance(each, Path) else self._stored(each) for each in question.images]
        example = Example("asked", "", tuple(files), text, "", kind, history=question.history)
        wording = functools.partial(fill, settings.prompt_of[kind] if is_bare else "{question}")
        prompt = prompter.prompt(example, wording) if thinking else prompter.prompt_without_thinking(example, wording)
        if len(prompt.ids) + (max_tokens := options.max_tokens or settings.max_tokens) > prompter.context:
            raise TonError(
                f"the prompt has {len(prompt.ids):,} tokens and the reply up to {max_tokens:,}, "
                f"too many for the model's context of {prompter.context:,}"
            )
        has_kind = options.kind or not (settings.own_template and (settings.verbatim or settings.prompts))
        may_think = thinking and not prompter.chat.shuts_off_thinking(prompt.text)
        return Asked(prompt, kind if has_kind else None, text, may_think)

    def _check(self, question: Question, text: str) -> None:
        needs_image = self._settings.needs_image
        if not (text.strip() or (question.images and self._settings.own_template)):
            raise TonError("it needs a question" + " and at least one image" * needs_image)
        if needs_image and not question.images:
            raise TonError("it needs at least one image, as every training example had")
        if question.images and not self._prompter.sees:
            raise TonError("the model reads only text, and takes no image")
        if len(question.images) > MAX_IMAGES:
            raise TonError(f"it has {len(question.images)} images, over the limit of {MAX_IMAGES}")
        characters = len(text) + sum(len(turn.text) for turn in question.history)
        if characters > MAX_CHARACTERS or len(question.history) >= MAX_TURNS:
            raise TonError(f"a conversation has at most {MAX_CHARACTERS:,} characters and {MAX_TURNS:,} messages")

    def _stored(self, source: ImageSource) -> Path:
        try:
            image = store_image(self._scratch, source, self._settings.stored_pixels, self._settings.pixel_range)
        except BadImageError as error:
            raise TonError(str(error)) from error
        return image_path(self._scratch, image.stored)
