"""Writes to a place that the user named: a failure takes one line to say, and leaves no litter."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from ton_pipeline.errors import TonError
from ton_pipeline.runtime.store.files import is_locked

_PREFIX, _DRAFT, _LOCK = ".export-", "model", "lock"


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(error, OSError) and "(os error " not in str(error):  # as safetensors and tokenizers put it
            raise
        cause = getattr(error, "strerror", None) or error
        raise TonError(
            f"{path} cannot be written: {cause}. See that its folder has room and is writable, and try again."
        ) from error


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields a hidden path to fill, and renames it to `folder` if the block ends well."""
    with writing_to(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_drafts(folder.parent)
        with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=folder.parent) as scratch, FileLock(Path(scratch, _LOCK)):
            yield Path(scratch, _DRAFT)
            Path(scratch, _DRAFT).replace(folder)


def _remove_abandoned_drafts(parent: Path) -> None:
    """A killed export cannot remove its own. One that is still running holds its lock."""
    for scratch in parent.glob(_PREFIX + "?" * 8):
        with contextlib.suppress(OSError):  # another user's, or one that has just finished
            holds_a_draft_alone = {file.name for file in scratch.iterdir()} - {_LOCK} == {_DRAFT}
            if holds_a_draft_alone and not is_locked(scratch / _LOCK):
                shutil.rmtree(scratch)
