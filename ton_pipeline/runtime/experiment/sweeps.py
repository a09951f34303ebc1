"""Sweeps: a list of values, given for a key that takes one value, becomes one arm for each."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, get_args, get_origin

from pydantic import BaseModel

from ton_pipeline.errors import TonError
from ton_pipeline.hashing import digest

Key = tuple[str, ...]
MOST_ARMS, LONGEST_LABEL = 256, 80


def sweep(schema: type[BaseModel], arm: str, content: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and the keys of an arm for each combination of values. Without a list, that is the arm itself."""
    lists = dict(_lists(schema, content))
    if (count := math.prod(map(len, lists.values()))) > MOST_ARMS:
        names = ", ".join(".".join(key) for key in lists)
        raise TonError(f"{names}: these lists make {count:,} arms, over the limit of {MOST_ARMS}. Shorten them.")
    last = [key[-1] for key in lists]
    short = [key[-1:] if last.count(key[-1]) == 1 else key for key in lists]
    for values in itertools.product(*lists.values()):
        name = f"{arm}-{label(dict(zip(short, values, strict=True)))}" if lists else arm
        yield name, with_values(content, dict(zip(lists, values, strict=True)))


def first_of(schema: type[BaseModel], content: dict[str, Any]) -> dict[str, Any]:
    return with_values(content, {key: values[0] for key, values in _lists(schema, content)})


def with_values(content: dict[str, Any], values: Mapping[Key, Any]) -> dict[str, Any]:
    content = dict(content)
    for (name, *rest), value in values.items():
        inner = own if isinstance(own := content.get(name), dict) else {}
        content[name] = with_values(inner, {tuple(rest): value}) if rest else value
    return content


def label(values: Mapping[Key, Any]) -> str:
    """`dropout-0_2`, for use in a name."""
    words = (str(word) for key, value in values.items() for word in (*key, value))
    text = re.sub(r"[^A-Za-z0-9_]+", "-", "-".join(words).replace(".", "_")).strip("-")
    return text if len(text) <= LONGEST_LABEL else f"{text[: LONGEST_LABEL - 9]}-{digest(text)[:8]}"


def _lists(schema: type[BaseModel], content: dict[str, Any], above: Key = ()) -> Iterator[tuple[Key, list[Any]]]:
    for name, value in content.items():
        if name not in schema.model_fields or name == "dataset":
            continue
        types = list(_types(schema.model_fields[name].annotation))
        section = next((each for each in types if isinstance(each, type) and issubclass(each, BaseModel)), None)
        if section and isinstance(value, dict):
            yield from _lists(section, value, (*above, name))
        elif not section and isinstance(value, list) and value and list not in types:
            yield (*above, name), value


def _types(annotation: Any) -> Iterator[Any]:
    yield get_origin(annotation) or annotation
    for argument in get_args(annotation):
        yield from _types(argument)
