"""Keeps the temporary folder's path short enough for the sockets that multiprocessing, vLLM and Ray put there."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

LONGEST = 36
"""In bytes. A socket's path can have 107, and Ray adds about 70."""


def shorten_temporary_folder() -> None:
    """Gives a deep `TMPDIR`, such as a cluster job's, a short name for this process and its children.

    The name is a link, so the files stay where the user wants them. A path that must outlive the process has to be
    resolved.
    """
    folder = tempfile.gettempdir()
    if len(os.fsencode(folder)) <= LONGEST:
        return
    holder = tempfile.mkdtemp(prefix="ton-", dir="/tmp")
    atexit.register(shutil.rmtree, holder)
    (link := Path(holder, "tmp")).symlink_to(folder)
    os.environ["TMPDIR"] = tempfile.tempdir = str(link)
