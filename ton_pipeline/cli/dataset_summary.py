"""A summary of how a dataset was read, for the user to check before any training."""

from ton_pipeline.answers.accepted import accepted
from ton_pipeline.answers.points import UNIT
from ton_pipeline.answers.prompts import template
from ton_pipeline.answers.scoring import LISTING, answer_in_frame
from ton_pipeline.cli.printing import printable
from ton_pipeline.data.examples import read_examples
from ton_pipeline.data.rows import NOTES
from ton_pipeline.data.schema import EXAMPLES
from ton_pipeline.plugins import is_plugin
from ton_pipeline.project import Project
from ton_pipeline.runtime.store.artifacts import Artifact

MOST_CHARACTERS = 600


def understood(project: Project, dataset: Artifact, wording: str) -> list[str]:
    """The summary's lines: the columns' roles, the counts, and two examples as the model will see them."""
    metrics, lines = dataset.metrics, []
    for origin, roles in metrics["columns"].items():
        lines.append(f"Columns of {origin}: " + "; ".join(f"{role} ← {', '.join(n)}" for role, n in roles.items()))
    for name in ("splits", "kinds"):
        lines.append(f"{name.capitalize()}: " + ", ".join(f"{key} {n:,}" for key, n in metrics[name].items()))
    lines += [f"{count:,} of the examples {NOTES[note]}." for note, count in metrics["notes"].items()]
    lines += [f"Rejected {count:,}: {cause}." for cause, count in metrics["causes"].items()]

    table = EXAMPLES.open(dataset).read()
    kinds = table["kind"].to_pylist()
    second = next((n for n, kind in enumerate(kinds) if kind != kinds[0]), len(kinds) - 1)
    for example in read_examples(project, dataset, sorted({0, second})):
        answer = answer_in_frame(example.kind, example.answer, UNIT)
        others = len(accepted(example.answer)) - 1 if example.kind in LISTING else 0
        # A user's function runs only in a stage's worker, which ends whatever it starts.
        asked = example.question if is_plugin(wording) else template(project, wording)(example, UNIT)
        how = f"as `{wording}` will get it" if is_plugin(wording) else "as a model that does not yet think will see it"
        lines.append(f"An example of the kind {example.kind}, {how}:")
        lines += [f"  [{image}]" for image in example.images]
        lines += [f"  {line}" for line in _short(asked).splitlines()]
        lines.append(f"  → {_short(answer)}" + (f" (and {others} more accepted)" if others else ""))
    return [printable(line) for line in lines]


def _short(text: str) -> str:
    half = MOST_CHARACTERS // 2
    return text if len(text) <= MOST_CHARACTERS else f"{text[:half]} … {text[-half:]}"
