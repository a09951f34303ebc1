"""Whether a report shows what the experiment now asks for. A page that does not is made to say so."""

import html
import re
from pathlib import Path

from ton_pipeline.hashing import digest
from ton_pipeline.project import Project
from ton_pipeline.results.report.private_paths import mentions_a_path
from ton_pipeline.runtime.inventory import GONE, Inventory
from ton_pipeline.runtime.status import Status
from ton_pipeline.runtime.store.files import read_json, replacing, write_json

_NOTICE = re.compile(r'<body>(?:\n<p id="out-of-date".*?</p>)?', re.DOTALL)
_STYLE = "max-width: none; padding: 1rem; color: #1c2430; background: #fff3cd; border: 2px solid #a66300"


def report_status(inventory: Inventory, experiment: str) -> Status:
    asset = f"{experiment}/report"
    if not inventory.plan.project.report(experiment).exists():
        return Status(asset, "missing", "it has not been written")
    if reason := _why_out_of_date(inventory, experiment):
        return Status(asset, "stale", reason)
    if None in _contents(inventory, experiment).values():
        return Status(asset, "stale", "some of its inputs have not been run")
    return Status(asset, "fresh")


def record_report(inventory: Inventory, experiment: str) -> None:
    write_json(_stamp_file(inventory.plan.project, experiment), _stamp(inventory, experiment))


def mark_reports(inventory: Inventory) -> None:
    """Adds, changes or removes the notice at the top of each page that was written here."""
    project = inventory.plan.project
    for file in project.report("*").parent.glob("*.html"):
        if _stamp_file(project, file.stem).exists():
            page = file.read_text(encoding="utf-8", errors="replace")
            if (marked := _marked(page, inventory, file.stem)) != page:
                with replacing(file) as draft:
                    draft.write_text(marked, encoding="utf-8")


def _marked(page: str, inventory: Inventory, experiment: str) -> str:
    notice = ""
    if reason := _why_out_of_date(inventory, experiment):
        text = html.escape(_explained(reason, inventory, experiment), quote=False)
        text = "<strong>This page is out of date:</strong> " + re.sub("`(.+?)`", r"<code>\1</code>", text)
        notice = f'\n<p id="out-of-date" role="alert" style="{_STYLE}">{text}</p>'
    return _NOTICE.sub(lambda _: f"<body>{notice}", page, count=1)


def _explained(reason: str, inventory: Inventory, experiment: str) -> str:
    """The reason, and what to do about it."""
    file = inventory.plan.file_of(experiment)
    if mentions_a_path(reason):
        reason = "a file that it was made from has changed or moved (`ton status` names it)"
    reason = reason.strip()
    reason += "" if reason.endswith((".", "?")) else "."
    if file is None:
        return reason
    if file in inventory.plan.broken:
        return f"{reason} Mend the experiment's file first: until then nothing can bring this page up to date."
    if experiment in inventory.unplannable:
        return f"{reason} Put the data back, or mend its path in the experiment's file."
    return f"{reason} To bring it up to date, materialize the stale assets in the UI, or use `ton run {file}`."


def _why_out_of_date(inventory: Inventory, experiment: str) -> str | None:
    if experiment in inventory.unplannable or experiment not in inventory.plan.reports:
        return inventory.unplannable.get(experiment, GONE)
    if read_json(_stamp_file(inventory.plan.project, experiment)) == _stamp(inventory, experiment):
        return None
    return inventory.out_of_date.get(experiment, "its results or the `report` keys have changed")


def _contents(inventory: Inventory, experiment: str) -> dict[str, str | None]:
    latest = {entry.owner.asset: entry.artifact.content for entry in inventory.entries if entry.owner and entry.latest}
    return {node.asset: latest.get(node.asset) for node in inventory.plan.nodes_of(experiment)}


def _stamp(inventory: Inventory, experiment: str) -> str:
    return digest(_contents(inventory, experiment), inventory.plan.reports[experiment].model_dump())


def _stamp_file(project: Project, experiment: str) -> Path:
    return project.state / "history" / experiment / "report.json"
