"""Writes the table of the recipe `smollm3-math`: `python -m ton_pipeline.bench.math_prompts FOLDER`, in a project.

The folder holds `gsm8k/` and `svamp/` as their sources read them, and in `bbh/` task files of BIG-Bench Hard.
"""

import json
import sys
from collections.abc import Iterable
from pathlib import Path

from ton_pipeline.data.rows import Context, Row
from ton_pipeline.data.settings import Gsm8k, Svamp
from ton_pipeline.data.sources import gsm8k, svamp
from ton_pipeline.hashing import draw
from ton_pipeline.project import Project

TABLE = "data/math_prompts.jsonl"
FITTED, TESTED, HARD = 200, 120, 40
"""The rows that each of the two sets of word problems gives to `train` and to `test`, and those of BIG-Bench Hard."""
WRITING = [
    "Write a short email that asks a landlord to mend a dripping tap.",
    "Write a pep talk for a runner on the morning of a first marathon.",
    "Explain to a child why the sky is blue.",
    "Write a poem of eight lines about a railway station at night.",
    "Draft a polite reply that turns down a job offer.",
    "Suggest a plan for a rainy weekend with two small children.",
    "Write a product description for a steel water bottle.",
    "Compare renting a home with buying one.",
    "Write the opening paragraph of a ghost story.",
    "Give advice on how to prepare for a job interview.",
]


def write_table(project: Project, folder: Path) -> None:
    context = Context(project)
    sources = {
        "gsm8k": list(gsm8k.read(Gsm8k(path=str(folder / "gsm8k")), context)),
        "svamp": list(svamp.read(Svamp(path=str(folder / "svamp")), context)),
    }
    records = []
    for name, rows in sources.items():
        records += [_record(row, "mawps" if name == "svamp" else name) for row in _sample(rows, "train", FITTED)]
        records += [_record(row, name) for row in _sample(rows, "test", TESTED)]
    tasks = (json.loads(file.read_bytes())["examples"] for file in sorted(folder.glob("bbh/*.json")))
    hard = [Row([], each["input"], each["target"], split="bbh") for task in tasks for each in task]
    records += [_record(row, "bbh") for row in _sample(hard, "bbh", HARD)]
    records += [_record(Row([], prompt, "", split="writing"), "writing") for prompt in WRITING]
    project.path(TABLE).parent.mkdir(exist_ok=True)
    project.path(TABLE).write_text("".join(f"{json.dumps(record)}\n" for record in records), encoding="utf-8")


def _sample(rows: Iterable[Row], split: str, count: int) -> list[Row]:
    distinct = {row.question: row for row in rows if row.split == split}
    return sorted(distinct.values(), key=lambda row: draw("math prompts", row.question))[:count]


def _record(row: Row, name: str) -> dict[str, str | None]:
    gold = None if row.split == "train" else row.answer.strip() or None
    return {"question": row.question, "answer": gold, "split": row.split, "data_set": name}


if __name__ == "__main__":
    write_table(Project(Path.cwd()), Path(sys.argv[1]).resolve())
