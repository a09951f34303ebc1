"""A stage's parameters: all that its output depends on, but its parents. Their JSON is what stored keys hash."""

import datetime
from collections.abc import Callable, Mapping
from typing import Any, Self, TypedDict, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from ton_pipeline.runtime.experiment.section import MEMORY_ONLY, Section, unset
from ton_pipeline.runtime.experiment.settings import Coordinates, Image, Prompt
from ton_pipeline.runtime.store.pins import RepoType

M = TypeVar("M", bound=BaseModel)
Json = dict[str, Any]
Commits = Callable[[RepoType, str, str | None], str | None]
"""Gives the commit of a Hub name and revision, if it is known."""

THINK_BLOCK = "think_block"
"""The metric that an output has if its model writes a native think block."""


class Params(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    version: int = 0
    code: dict[str, str] = {}
    """The hash of each file of the user's that the stage calls. The planner sets this and `version`."""

    @property
    def engine(self) -> str | None:
        """What generates the stage's text, if it generates any."""
        return None

    def pinned(self, commits: Commits) -> Self:
        """With the commit of each Hub name."""
        return self

    def as_json(self) -> Json:
        """A top-level parameter stays out while it has its default, so that adding one makes nothing stale."""
        defaults = {name for name, field in type(self).model_fields.items() if getattr(self, name) == field.default}
        return self.model_dump(mode="json", exclude=defaults)

    def keyed(self, stored: Json | None = None) -> Json:
        """The JSON, or one that was stored for this stage, without the values that only trade memory for time."""
        return _keyed(type(self), self.as_json() if stored is None else stored)


class PointFormat(Section):
    """The keys under `prompt` that hold whatever the wording."""

    coordinates: Coordinates
    system: str | None = Field(default=None, exclude_if=unset)
    thinks: bool | None = Field(default=None, exclude_if=unset)
    date: datetime.date | None = Field(default=None, exclude_if=unset)

    @classmethod
    def of(cls, prompt: Prompt) -> Self:
        return cls(coordinates=prompt.coordinates, system=prompt.system, thinks=prompt.thinks, date=prompt.date)


class ModelFields(TypedDict):
    model: str
    revision: str | None
    model_files: str | None
    trust_remote_code: bool
    precision: str
    image: Image


class ModelParams(Params):
    """Of a stage that loads the model. It gets a process of its own, and its turn on a device."""

    model: str
    revision: str | None = None
    commit: str | None = None
    model_files: str | None = None
    """The hash of a model that is a folder."""
    trust_remote_code: bool = False
    precision: str
    image: Image
    prompt: Prompt | PointFormat

    def pinned(self, commits: Commits) -> Self:
        if self.model_files or not (commit := commits("model", self.model, self.revision)):
            return self
        return self.model_copy(update={"commit": commit, "revision": None})

    def as_json(self) -> Json:
        return ({} if self.model_files or self.commit else {"revision": None}) | super().as_json()


class PromptedParams(ModelParams):
    """Of a stage that asks with the experiment's `prompt.template`."""

    prompt: Prompt


def edited(section: M, edits: Mapping[str, Any]) -> M:
    """A copy with new values for keys, which are named as in `grpo.max_tokens`. Keys that it lacks are passed over."""
    for key, value in edits.items():
        name, _, rest = key.partition(".")
        inner = getattr(section, name, None)
        if name in type(section).model_fields and (not rest or isinstance(inner, BaseModel)):
            section = section.model_copy(update={name: edited(inner, {rest: value}) if inner and rest else value})
    return section


def _keyed(schema: type[BaseModel], given: Json) -> Json:
    keyed = dict(given)
    for name, field in schema.model_fields.items():
        inner = field.annotation
        if name in given and MEMORY_ONLY in field.metadata:
            keyed[name] = field.default
        elif isinstance(given.get(name), dict) and isinstance(inner, type) and issubclass(inner, BaseModel):
            keyed[name] = _keyed(inner, given[name])
    return keyed
