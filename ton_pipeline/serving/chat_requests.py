"""The body of an OpenAI chat request, as far as `ton serve` can obey it. Any other setting is refused by name."""

import random
from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from ton_pipeline.data.limits import MAX_IMAGES
from ton_pipeline.errors import TonError
from ton_pipeline.example import Turn
from ton_pipeline.models.template_probe import Switch
from ton_pipeline.serving.options import Options, first_problem
from ton_pipeline.serving.prompting import MAX_TURNS
from ton_pipeline.serving.questions import Question
from ton_pipeline.serving.request_images import read_images

NEUTRAL = {
    "n": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
    "logprobs": False,
    "response_format": {"type": "text"},
    "stop": [],
    "tools": [],
}
"""Settings that are not supported, each with the value that asks for nothing. Many clients send those."""
BOOKKEEPING = ("user", "metadata", "store")
"""Fields that have no bearing on the reply."""


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Address(BaseModel):
    url: str


class _Image(BaseModel):
    type: Literal["image_url"]
    image_url: _Address


class _Message(BaseModel):
    """An earlier reply's thought, in a field of its own, is left out as chat templates leave it out."""

    role: Literal["system", "developer", "user", "assistant"]
    content: list[Annotated[_Text | _Image, Field(discriminator="type")]] = Field(max_length=100)

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @property
    def urls(self) -> list[str]:
        return [part.image_url.url for part in self.content if isinstance(part, _Image)]

    @property
    def turn(self) -> Turn:
        text = "\n".join(part.text for part in self.content if isinstance(part, _Text))
        return Turn("system" if self.role == "developer" else self.role, text, len(self.urls))


class _TemplateArguments(BaseModel):
    """Those of the export's chat template. The only others may be the base model's own switch for thinking."""

    model_config = ConfigDict(extra="allow")
    enable_thinking: bool | None = None
    kind: str | None = None
    add_instruction: bool = True
    frame: list[float] | None = None
    """The template cannot measure an image. The server does, so it has no use for this."""

    def thinking(self, switch: Switch) -> bool | None:
        if not (others := self.model_extra):
            return self.enable_thinking
        if others not in (switch.on, switch.off):
            raise TonError(f"chat_template_kwargs.{next(iter(others))}: this setting is not supported")
        return others == switch.on


class _StreamOptions(BaseModel):
    include_usage: bool = False


class ChatRequest(Options):
    model: str | None = None
    messages: list[_Message] = Field(min_length=1, max_length=MAX_TURNS)
    max_tokens: int | None = Field(None, ge=1, validation_alias=AliasChoices("max_completion_tokens", "max_tokens"))
    seed: int = Field(default_factory=lambda: random.getrandbits(63))
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    chat_template_kwargs: _TemplateArguments = _TemplateArguments()

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            raise TonError(first_problem(error)) from error

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {
            key: value
            for key, value in body.items()
            if key not in BOOKKEEPING and value not in (None, NEUTRAL.get(key))
        }

    def options(self, thinking: bool | None) -> Options:
        """`thinking` forces a mode, as a template argument can."""
        switched = {False: "skip", True: "think", None: None}[thinking]
        if switched and self.mode not in ("auto", switched):
            raise TonError(f"`enable_thinking` asks for the mode `{switched}`, and `mode` for `{self.mode}`")
        own = self.model_dump(include=set(Options.model_fields))
        kind = self.kind or self.chat_template_kwargs.kind
        return Options.model_validate(own | {"mode": switched or self.mode, "kind": kind})

    def question(self, image_hosts: Collection[str]) -> Question:
        *history, last = (message.turn for message in self.messages)
        if last.role != "user":
            raise TonError("the last message must be the user's")
        if any(turn.images and turn.role != "user" for turn in history):
            raise TonError("only a user's message may hold an image")
        if len(urls := [url for message in self.messages for url in message.urls]) > MAX_IMAGES:
            raise TonError(f"it has {len(urls)} images, over the limit of {MAX_IMAGES}")
        return Question(read_images(urls, image_hosts), last.text, tuple(history))
