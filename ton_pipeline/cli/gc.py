"""`ton gc`: lists the stored outputs that no experiment uses, and removes them."""

from pathlib import Path

import typer

from ton_pipeline.cli.printing import print_table, printable
from ton_pipeline.errors import TonError, suggest
from ton_pipeline.project import Project
from ton_pipeline.results.publishing import publish
from ton_pipeline.results.warehouse.query import Result
from ton_pipeline.runtime.garbage import Garbage
from ton_pipeline.runtime.ledger import read_owners
from ton_pipeline.runtime.planner import plan_project
from ton_pipeline.runtime.runs import no_runs
from ton_pipeline.stages import STAGES


def collect(project: Project, forgotten: list[str], *, confirmed: bool) -> None:
    with no_runs(project):
        known = {owner.experiment for owners in read_owners(project).values() for owner in owners}
        for name in sorted(set(forgotten) - known):
            raise TonError(f"--forget: the store holds nothing of an experiment `{name}`. {suggest(name, known)}")
        shown = Garbage(plan_project(project, STAGES), forgotten)
        rows = [(kind, len(paths), sum(map(_bytes, paths)) / 1e6) for kind, paths in shown.unused.items()]
    if rows:
        print_table(Result(["unused", "count", "MB"], rows))
    for name, reason in shown.protecting.items():
        print(printable(f"All that {name} made is kept: {reason.rstrip('.')}. `ton gc --forget {name}` gives it up."))
    if not rows and not forgotten:
        print("Everything in the store is in use.")
    elif confirmed or not rows or typer.confirm("Remove these, and their rows in `history`?"):
        with no_runs(project):  # a run or an edit may have come while the question stood
            Garbage(plan_project(project, STAGES), forgotten).remove({p for ps in shown.unused.values() for p in ps})
        print("Removed.")
        publish(project)


def _bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in (path.rglob("*") if path.is_dir() else [path]) if file.is_file())
