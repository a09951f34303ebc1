"""`pins.json`: values that are looked up once and then kept, such as a Hub name's commit or what `auto` stands for."""

import re
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock

from ton_pipeline.errors import TonError
from ton_pipeline.hashing import digest
from ton_pipeline.project import Project
from ton_pipeline.runtime.store.files import read_json, write_json

RepoType = Literal["model", "dataset"]


def pinned(project: Project, kind: RepoType, name: str, revision: str | None) -> str | None:
    """The recorded commit, with no use of the network."""
    if revision and re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision
    return read_pins(project).get(_hub_entry(kind, name, revision))


def pin(project: Project, kind: RepoType, name: str, revision: str | None) -> str:
    """The recorded commit, which is looked up and recorded if there is none."""
    if commit := pinned(project, kind, name, revision):
        return commit
    entry = _hub_entry(kind, name, revision)
    return add_pins(project, {entry: _look_up(kind, name, revision)})[entry]


def read_pins(project: Project) -> dict[str, str]:
    file = project.store / "pins.json"
    pins: dict[str, str] | None = read_json(file) if file.exists() else {}
    if pins is None:
        raise TonError(f"{file} is damaged. Restore it, or delete it so that each name in it is looked up again.")
    return pins


def add_pins(project: Project, pins: dict[str, str]) -> dict[str, str]:
    """An entry that is there already stays as it is. Returns all of them."""
    if pins.keys() - read_pins(project).keys():
        with FileLock(project.store / "pins.lock"):
            write_json(project.store / "pins.json", pins | read_pins(project))
    return read_pins(project)


def auto_entry(experiment: str, key: str, arm: str | None = None) -> str:
    """The entry for a key that says `auto`, in a whole experiment or in one arm."""
    return f"auto:{experiment}/{arm}:{key}" if arm else f"auto:{experiment}:{key}"


def kind_entry(dataset: dict[str, Any], data_files: list[str]) -> str:
    """The entry for the kind of answer of a dataset's sources that name none. It holds until the dataset changes."""
    return f"kind:{digest(dataset, data_files)}"


def _hub_entry(kind: RepoType, name: str, revision: str | None) -> str:
    return f"{kind}:{name}@{revision or 'main'}"


def _look_up(kind: RepoType, name: str, revision: str | None) -> str:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    try:
        # The snapshot's folder is named after its commit, and offline the Hub client answers from its cache.
        folder = snapshot_download(name, repo_type=kind, revision=revision, allow_patterns=["config.json", "README.md"])
    except Exception as error:  # the client raises its own, its HTTP library's and built-in errors
        cause = str(error).strip().splitlines()[0]
        raise TonError(
            f"The {kind} `{name}` is not a folder in the project, and the Hugging Face Hub did not give it: {cause}\n"
            f"Check the name and the revision. A private {kind} needs `hf auth login`."
        ) from error
    return Path(folder).name
