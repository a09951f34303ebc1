"""Starts the process that the steps of `ton run` are forked from. It imports Dagster while this process does too."""

import multiprocessing
import os
import sys
from multiprocessing import forkserver

from ton_pipeline.project import Project

PRELOADED = ["ton_assets.preloaded"]


def start_forkserver(project: Project) -> None:
    """Its standard error is a log, because Dagster announces each step there, whatever the run's logger says."""
    log = project.state / "logs" / "steps.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    multiprocessing.set_forkserver_preload(PRELOADED)
    os.environ["PYTHONSAFEPATH"] = "1"  # a user's file in the current folder must not hide a library
    sys.stderr.flush()
    terminal = os.dup(2)
    try:
        with log.open("wb") as file:
            os.dup2(file.fileno(), 2)
        forkserver.ensure_running()
    finally:
        os.dup2(terminal, 2)
        os.close(terminal)
