"""YAML, read strictly enough that a slip is never a silent change of settings."""

from pathlib import Path
from typing import Any

import yaml

from ton_pipeline.errors import TonError

MAX_BYTES = 256 * 1024
MAX_VALUES = 20_000
HINTS = {
    "'\\t'": "Indent with spaces, not tabs.",
    "escape": "Put a Windows path in single quotes.",
    "got '?'": "Between braces, put a question in quotes.",
}


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"`{key.value}` is given twice. Keep one", problem_mark=key.start_mark
                    )
                seen.add(key.value)
                if key.tag != "tag:yaml.org,2002:merge":
                    key.tag = "tag:yaml.org,2002:str"  # an arm may be called `20` or `off`
        return node


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)  # a revision may look like a date


def read_yaml(file: Path) -> dict[str, Any]:
    if file.stat().st_size > MAX_BYTES:
        raise TonError(f"the file is over {MAX_BYTES // 1024} KB. Data belongs in a table, named by `dataset.path`.")
    if not isinstance(content := parse_yaml(file.read_bytes()), dict):
        raise TonError("expected keys such as `model:` and `dataset:`. `ton init` lists recipes to start from.")
    return content


def parse_yaml(written: bytes | str) -> Any:
    try:
        loader = _Loader(written)
        node = loader.get_single_node()
        _refuse_explosion(node)
        return loader.construct_document(node) if node else None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hints = [hint for sign, hint in HINTS.items() if sign in str(error.problem)]
        raise TonError(" ".join([f"line {line}: {error.problem}.", *hints])) from error
    except yaml.YAMLError as error:
        raise TonError("the file is not UTF-8 text. Save it as UTF-8.") from error
    except RecursionError as error:
        raise TonError("the file is nested too deeply.") from error


def _refuse_explosion(root: yaml.Node | None) -> None:
    """Aliases can make a small file stand for an endless one."""
    pending = [root]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        node = pending.pop()
        if isinstance(node, yaml.MappingNode):
            pending.extend(value for _, value in node.value)
        elif isinstance(node, yaml.SequenceNode):
            pending.extend(node.value)
    raise TonError(f"the file expands to over {MAX_VALUES:,} values. Use fewer aliases.")
