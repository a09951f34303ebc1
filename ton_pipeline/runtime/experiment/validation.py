"""Turns pydantic's findings into messages that name the key and the remedy."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from ton_pipeline.errors import TonError
from ton_pipeline.runtime.experiment.section import UnknownKeyError

M = TypeVar("M", bound=BaseModel)


def validate(schema: type[M], given: Any, prefix: str = "") -> M:
    try:
        return schema.model_validate(given)
    except ValidationError as error:
        raise TonError("\n".join(_explain(detail, prefix) for detail in error.errors())) from error


def _explain(detail: ErrorDetails, prefix: str) -> str:
    path = [prefix, *(str(part) for part in detail["loc"] if part != "[key]")]
    cause = detail.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKeyError):
        path.append(cause.key)
    if cause:
        message = str(cause)
    elif detail["type"] == "missing":
        message = "this key is required. Add it."
    elif detail["type"] in ("model_type", "dict_type"):
        message = f"expected keys and values, such as `{{key: value}}`, not {detail['input']!r}."
    elif detail["type"] == "string_type" and not isinstance(detail["input"], dict | list | None):
        message = f"expected text, not {detail['input']!r}. Put it in quotes."
    else:
        message = f"{detail['msg'].replace('Input should', 'it should')}, not {detail['input']!r}."
    key = ".".join(filter(None, path))
    return f"{key}: {message}" if key else message
