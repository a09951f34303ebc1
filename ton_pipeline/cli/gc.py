"""`ton gc`."""

import shutil
from pathlib import Path

import typer

from ton_pipeline.cli.printing import print_table
from ton_pipeline.pipeline.garbage import garbage
from ton_pipeline.pipeline.plan import plan_project
from ton_pipeline.project import Project
from ton_pipeline.warehouse.query import Result


def collect(project: Project, *, confirmed: bool) -> None:
    with garbage(plan_project(project)) as shown:
        rows = [(kind, len(paths), sum(map(_bytes, paths)) / 1e6) for kind, paths in shown.items()]
    if not rows:
        print("Everything in the store is in use.")
        return
    print_table(Result(["unused", "count", "MB"], rows))
    if not confirmed and not typer.confirm("Remove these?"):
        return
    with garbage(plan_project(project)) as unused:  # a run or an edit may have come while the question stood
        for kind, paths in unused.items():
            for path in set(paths).intersection(shown.get(kind, ())):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
    print("Removed.")


def _bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in (path.rglob("*") if path.is_dir() else [path]) if file.is_file())
