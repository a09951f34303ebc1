"""`ton score`: scores completions from any model."""

import json
from pathlib import Path

from ton_pipeline.answers.accepted import write_gold
from ton_pipeline.answers.paper_style import PaperScorer
from ton_pipeline.answers.points import UNIT
from ton_pipeline.answers.scoring import KINDS, Scorer
from ton_pipeline.data.dates import date_order, with_iso_spelling
from ton_pipeline.data.files.cells import cell_text, is_number
from ton_pipeline.data.files.tables import Entry, read_entries
from ton_pipeline.data.settings import Table
from ton_pipeline.errors import TonError, suggest
from ton_pipeline.plugins import is_plugin
from ton_pipeline.project import Project

FIELDS = ("completion", "answer")


def score_file(project: Project, file: Path, kind: str, *, paper: bool) -> None:
    """The whole file is checked before a line is printed, so the output never lines up with only part of it."""
    if kind not in KINDS and not is_plugin(kind):
        raise TonError(f"--kind: `{kind}` is not known. {suggest(kind, KINDS)}")
    options = Table(source="table", path=str(file))
    entries = read_entries(file, options, lambda cells: sum(str(cell).strip().lower() in FIELDS for cell in cells))
    pairs, paper_scorer = [_pair(entry) for entry in entries], PaperScorer()
    scorer = Scorer(project, native=_are_native([text for text, _, _ in pairs]))
    order = date_order(gold for _, gold, _ in pairs)
    for text, written_gold, question in pairs:
        gold = with_iso_spelling(written_gold, order)
        completion, match = scorer.score(kind, text, gold, UNIT, question)
        correct = paper_scorer.correct(kind, completion, gold, UNIT, match) if paper else match.correct
        print(json.dumps({"format_ok": completion.format_ok, "skipped": completion.skipped, "correct": correct}))


def _are_native(completions: list[str]) -> bool:
    """Whether they come from a model that already thinks: it writes think blocks, and no answer blocks."""
    has_answer_blocks = any("<answer>" in text or "<action>" in text for text in completions)
    return not has_answer_blocks and any("</think>" in text for text in completions)


def _pair(entry: Entry) -> tuple[str, str, str]:
    cells = {name.strip().lower(): value for name, value in entry.cells.items()}
    if problem := entry.problem or next((f"`{name}` is missing" for name in FIELDS if cells.get(name) is None), None):
        raise TonError(f"{entry.where}: {problem}. Each line needs a `completion` and an `answer`.")
    gold = cells["answer"]
    several = isinstance(gold, list) and not all(map(is_number, gold))  # a list of numbers is a point
    gold = write_gold([cell_text(each) for each in gold]) if several else cell_text(gold)
    return cell_text(cells["completion"]), gold, cell_text(cells.get("question"))
