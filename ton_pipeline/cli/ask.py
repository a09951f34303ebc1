"""`ton ask`: answers one question with an export."""

import json
from dataclasses import asdict
from pathlib import Path

from ton_pipeline.cli.predict import Loading, threshold_note
from ton_pipeline.cli.printing import printable
from ton_pipeline.serving.options import Options
from ton_pipeline.serving.settings import ExportSettings


def ask_model(loading: Loading, images: list[Path], question: str, options: Options, *, as_json: bool) -> None:
    settings = ExportSettings.read(loading.folder)
    note = threshold_note(options, settings)
    given = options.model_dump(include={"mode", "threshold", "kind", "temperature", "seed"})
    reply = loading.model().ask([*images], question, **given)
    if as_json:
        print(json.dumps(asdict(reply)))
        return
    lines = reply.content.splitlines() if reply.content else [reply.completion]
    print("\n".join(map(printable, lines)))
    how = "It skipped" if reply.skipped else "It thought" if reply.thought else "It did not keep to the format"
    facts = [f"{reply.tokens} tokens", f"p_skip {reply.p_skip:.2f}", *[f"kind {reply.kind}"] * bool(settings.cues)]
    thought = f": {printable(reply.thought)}" if reply.thought else "."
    print(f"{'It was cut off' if reply.truncated else how} ({', '.join(facts)}){thought}")
    if note:
        print(note)
