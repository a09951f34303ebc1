"""`ton predict`: answers each row of a table with an export."""

import sys
from dataclasses import dataclass
from pathlib import Path

from ton_pipeline.cli.printing import printable
from ton_pipeline.data.settings import Role, Table
from ton_pipeline.errors import TonError
from ton_pipeline.hashing import digest
from ton_pipeline.serving.predicting import Journal, Reply, Result, added_columns, predict
from ton_pipeline.serving.questions import QuestionReader
from ton_pipeline.serving.settings import ExportSettings
from ton_pipeline.serving.table_files import read_table, writer_of


@dataclass(frozen=True)
class Asking:
    mode: str = "auto"
    threshold: float | None = None
    kind: str | None = None
    batch_size: int = 64
    trust: bool = False


def predict_table(folder: Path, table: Table, out: Path, asking: Asking) -> None:
    """The replies go to a journal beside `out` as they come. It stays for as long as some row has no reply."""
    path, write, journal_file = Path(table.path), writer_of(out), out.with_name(f"{out.name}.progress")
    if out.exists() and (out.samefile(path) or not journal_file.exists()):
        raise TonError(f"{out} exists already. Name a new file, or delete that one.")
    image_root = Path(table.image_root or (path if path.is_dir() else path.parent))
    named: dict[Role, str | list[str]] = dict(table.columns)
    reader = QuestionReader(ExportSettings.read(folder), image_root, path.name, table.question, named)
    entries = read_table(path, table, reader.columns.header_score)
    questions = reader.read(entry.problem or entry.cells for entry in entries)
    if not questions:
        raise TonError(f"{path.name} has no rows under its header.")
    from ton_pipeline.serving.model import Model

    answer = Model(folder, trust_remote_code=asking.trust)._answerer(asking.mode, asking.threshold, asking.kind)
    files = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(folder.iterdir())]
    weights = [each for each in files if each[0].endswith((".safetensors", "ton.json"))]
    out.parent.mkdir(parents=True, exist_ok=True)
    journal_file.touch()
    journal = Journal(journal_file, digest(weights, asking.mode, asking.threshold, asking.kind))
    results = predict(answer, questions, asking.batch_size, journal)

    own = list(dict.fromkeys(name for entry in entries for name in entry.cells))
    added = added_columns(results, own)
    write({name: [entry.cells.get(name) for entry in entries] for name in own} | added)
    _tell(out, results, list(added))
    if all(isinstance(result, Reply) for result in results):
        journal_file.unlink()
    elif not any(isinstance(result, Reply) for result in results):
        raise TonError("No row was answered.")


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
