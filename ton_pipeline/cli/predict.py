"""`ton predict`: answers each row of a table with an export."""

import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ton_pipeline.cli.printing import printable
from ton_pipeline.data.settings import Role, Table
from ton_pipeline.errors import TonError
from ton_pipeline.hashing import digest, file_digest
from ton_pipeline.serving.options import Options
from ton_pipeline.serving.predicting import Journal, Reply, Result, added_columns, predict
from ton_pipeline.serving.questions import Question, QuestionReader
from ton_pipeline.serving.settings import ExportSettings
from ton_pipeline.serving.table_files import read_table, writer_of
from ton_pipeline.serving.writing import writing_to

if TYPE_CHECKING:
    from ton_pipeline.serving.model import Model

SOME_ROWS_FAILED = 3
"""The exit status for that. 1 is any other error, and 2 a wrong command line."""


@dataclass(frozen=True)
class Loading:
    """An export that is yet to be loaded, which takes seconds."""

    folder: Path
    base: Path | None = None
    trust: bool = False

    def model(self) -> "Model":
        from ton_pipeline.serving.model import Model

        return Model(self.folder, trust_remote_code=self.trust, base=self.base)


def threshold_note(options: Options, settings: ExportSettings) -> str | None:
    """Which threshold the mode `dial` goes by."""
    if (threshold := options.for_export(settings).threshold) is not None:
        source = "the export's own" if options.threshold is None else "as given"
        return f"The threshold is {threshold}, {source}: the model skips where p_skip is above it."
    if options.mode == "dial":
        return "This export has no threshold of its own, so the model chooses by itself. `--threshold` sets one."
    return None


def predict_table(loading: Loading, table: Table, out: Path, options: Options, batch_size: int) -> bool:
    """Returns whether every row was answered. Until then, the replies are also kept in a journal beside `out`."""
    path, write, journal_file = Path(table.path), writer_of(out), out.with_name(f"{out.name}.progress")
    if out.exists() and out.samefile(path):
        raise TonError(f"--out names the table itself, {path.name}. Name a new file for the answers.")
    image_root = Path(table.image_root or (path if path.is_dir() else path.parent))
    named: dict[Role, str | list[str]] = dict(table.columns)
    settings = ExportSettings.read(loading.folder)
    reader = QuestionReader(settings, image_root, path.name, table.question, named)
    entries = read_table(path, table, reader.columns.header_score)
    questions = reader.read(entry.problem or entry.cells for entry in entries)
    if not questions:
        raise TonError(f"{path.name} has no rows under its header.")
    asker = _asker(loading.folder, options)
    journal = Journal(journal_file, asker)
    rows = [
        digest(asker, question.key(), repr(entry.cells)) if isinstance(question, Question) else ""
        for entry, question in zip(entries, questions, strict=True)
    ]
    _refuse_to_lose_answers(out, journal, rows)
    if note := threshold_note(options, settings):
        print(note)
    answer = loading.model()._answerer(options)
    with writing_to(out):
        out.parent.mkdir(parents=True, exist_ok=True)
    results = predict(answer, questions, batch_size, journal)

    answered = [row for row, result in zip(rows, results, strict=True) if isinstance(result, Reply)]
    _refuse_to_lose_answers(out, journal, answered)  # another run, or an editor, may have written it meanwhile
    own = list(dict.fromkeys(name for entry in entries for name in entry.cells))
    added = added_columns(results, own)
    write({name: [entry.cells.get(name) for entry in entries] for name in own} | added)
    if complete := len(answered) == len(rows):
        journal_file.unlink(missing_ok=True)
    else:
        journal.add_output(file_digest(out), answered)
    _tell(out, results, list(added))
    if not answered:
        raise TonError("No row was answered.")
    return complete


def _asker(folder: Path, options: Options) -> str:
    """A hash of the export and of the options that decide a reply."""
    files = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(folder.iterdir())]
    weights = [each for each in files if each[0].endswith((".safetensors", "ton.json"))]
    sampling = options.model_dump(exclude={"mode", "threshold", "kind"}, exclude_defaults=True)
    return digest(weights, options.mode, options.threshold, options.kind, *sampling.items())


def _refuse_to_lose_answers(out: Path, journal: Journal, rows: list[str]) -> None:
    """`out` may be replaced only if it is as an earlier run left it, and each row that it answers is among `rows`."""
    if not out.exists():
        return
    if (answered := journal.outputs.get(file_digest(out))) is None:
        raise TonError(f"{out} exists already. Name a new file, or delete that one.")
    if lost := (Counter(answered) - Counter(rows)).total():
        raise TonError(
            f"{out} has answers that this run would lose, to {lost:,} of its rows. The table, its images, the export "
            "or the options differ from those of the run that wrote it. Repeat that command, or name a new file."
        )


def _tell(out: Path, results: list[Result], added: list[str]) -> None:
    replies = [result for result in results if isinstance(result, Reply)]
    print(f"Wrote {out}. Its column `{added[0]}` has the answers to {len(replies):,} of {len(results):,} rows.")
    if replies:
        skips, tokens = sum(r.skipped for r in replies) / len(replies), sum(r.tokens for r in replies) / len(replies)
        print(f"The model skipped the thought on {skips:.0%} of them, and wrote {tokens:.1f} tokens on average.")
    if errors := [result for result in results if isinstance(result, str)]:
        print(
            f"Warning: {len(errors):,} of the rows could not be asked, and the column `{added[-1]}` says why. "
            f"The first: {printable(errors[0])}. Once they are mended, the same command asks only those.",
            file=sys.stderr,
        )
