"""Users' own functions, which an experiment names as `file.py:function`."""

import ast
import contextlib
import functools
import importlib.util
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ton_pipeline.errors import TonError, suggest
from ton_pipeline.hashing import digest, file_digest
from ton_pipeline.project import Project


def is_plugin(name: str) -> bool:
    return re.fullmatch(r".+\.py:\w+", name) is not None


def plugin_file(project: Project, reference: str) -> Path:
    """The file that defines the function, checked without running it."""
    written, name = reference.rsplit(":", 1)
    file = project.path(written)
    if not file.is_file():
        raise TonError(f"`{reference}`: there is no file {file}. Paths are relative to the project.")
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError as error:
        raise TonError(f"{written}, line {error.lineno}: {error.msg}.") from error
    functions = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    if name not in functions:
        raise TonError(f"{written} defines no function `{name}`. {suggest(name, functions)}")
    return file


def plugin_digest(project: Project, reference: str) -> str:
    """The hash of the function's file, and of the project's own modules that it imports."""
    files = [plugin_file(project, reference)]
    for file in files:  # it grows while it is read
        files += [each for each in _imported(file, [file.parent, project.root]) if each not in files]
    return digest(list(map(file_digest, files))) if files[1:] else file_digest(files[0])


def _imported(file: Path, folders: list[Path]) -> list[Path]:
    names = []
    with contextlib.suppress(SyntaxError):  # importing the file will say so
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names += [each.name for each in node.names]
            elif isinstance(node, ast.ImportFrom):
                names += [node.module or "", *(f"{node.module or ''}.{each.name}" for each in node.names)]
    paths = [folder.joinpath(*name.split(".")) for name in names if name for folder in folders]
    modules = (module for path in paths for module in (path.with_suffix(".py"), path / "__init__.py"))
    return list(dict.fromkeys(module for module in modules if module.is_file()))


def load_plugin(project: Project, reference: str) -> Callable[..., Any]:
    file = plugin_file(project, reference)
    function: Callable[..., Any] = getattr(_module(file, file_digest(file)), reference.rsplit(":", 1)[1])
    return function


@functools.cache
def _module(file: Path, content: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"ton_plugin_{content}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Python's bytecode cache goes by size and whole seconds, and would serve a quickly edited file's old code.
    spec.cached = None
    exec(compile(file.read_bytes(), file, "exec"), module.__dict__)
    return module
