"""The base class and field types of an experiment file's sections."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from ton_pipeline.errors import suggest
from ton_pipeline.plugins import is_plugin

Rate = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
MEMORY_ONLY = "memory only"
"""Marks a key that only trades memory for time. Changing it makes nothing stale."""


def unset(value: Any) -> bool:
    """For `exclude_if`. A key that stays out of the parameters until it is set leaves stored outputs fresh."""
    return value is None


def named(*builtin: str) -> AfterValidator:
    """Accepts a built-in name or a user's `file.py:function`."""

    def check(name: str) -> str:
        if name not in builtin and not is_plugin(name):
            hint = f"{suggest(name, builtin)} " if builtin else ""
            raise ValueError(f"`{name}` is not known. {hint}Name your own function as `file.py:function`.")
        return name

    return AfterValidator(check)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, dict) and cls.model_config["extra"] == "forbid":
            for key in given:
                if key not in cls.model_fields:
                    raise UnknownKeyError(str(key), suggest(str(key), cls.model_fields))
        return given


class UnknownKeyError(ValueError):
    def __init__(self, key: str, hint: str) -> None:
        super().__init__(f"unknown key. {hint}")
        self.key = key
