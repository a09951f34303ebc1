"""A summary of how a dataset was read, for the user to check before any training."""

from ton_pipeline.answers.accepted import accepted
from ton_pipeline.answers.points import UNIT
from ton_pipeline.answers.prompts import FOR_NATIVE_BLOCKS, template
from ton_pipeline.answers.scoring import LISTING, SPATIAL, answer_in_frame
from ton_pipeline.cli.printing import printable
from ton_pipeline.data.examples import read_examples
from ton_pipeline.data.rows import NOTES
from ton_pipeline.data.schema import EXAMPLES, TURNS
from ton_pipeline.example import Example, Turn
from ton_pipeline.models.thinking import pinned_thinking
from ton_pipeline.plugins import is_plugin
from ton_pipeline.project import Project
from ton_pipeline.runtime.params import PromptedParams
from ton_pipeline.runtime.store.artifacts import Artifact

EXAMPLES_SHOWN = 3
MOST_CHARACTERS = 2_000


def understood(project: Project, dataset: Artifact, asking: PromptedParams) -> list[str]:
    """The summary's lines: the columns' roles, the counts, and some examples as a stage with `asking` sends them."""
    metrics, lines = dataset.metrics, []
    for origin, roles in metrics["columns"].items():
        lines.append(f"Columns of {origin}: " + "; ".join(f"{role} ← {', '.join(n)}" for role, n in roles.items()))
    for name in ("splits", "kinds"):
        lines.append(f"{name.capitalize()}: " + ", ".join(f"{key} {n:,}" for key, n in metrics[name].items()))
    lines += [f"{count:,} of the examples {NOTES[note]}." for note, count in metrics["notes"].items()]
    lines += [f"Rejected {count:,}: {cause}." for cause, count in metrics["causes"].items()]
    if order := metrics.get("date_order"):
        lines.append(f"Dates are read with the {order}.")
    if pixel_range := metrics.get("pixel_range"):
        lines.append("Images of more than 8 bits run from black at {:g} to white at {:g}.".format(*pixel_range))
    for example in read_examples(project, dataset, _varied_rows(dataset)):
        lines += _shown(project, example, asking)
    return [printable(line) for line in lines]


def _varied_rows(dataset: Artifact) -> list[int]:
    """Rows that differ in their kind, in having a gold and in having a history, as far as any do."""
    has_turns = TURNS.file_name in dataset.manifest["files"]
    with_history = set(TURNS.open(dataset).read(["example_id"])["example_id"].to_pylist()) if has_turns else set()
    records = EXAMPLES.open(dataset).read(["example_id", "kind", "answer"]).to_pylist()
    first_of_sort: dict[tuple[str, bool, bool], int] = {}
    for row, record in enumerate(records):
        first_of_sort.setdefault((record["kind"], bool(record["answer"]), record["example_id"] in with_history), row)
    return list(dict.fromkeys([*first_of_sort.values(), *range(len(records))]))[:EXAMPLES_SHOWN]


def _shown(project: Project, example: Example, asking: PromptedParams) -> list[str]:
    """Each message that the model's chat template gets, and then the gold."""
    question, how = _worded(project, example, asking)
    turns = [*example.history, Turn("user", question, len(example.images) - sum(t.images for t in example.history))]
    if asking.prompt.system and all(turn.role != "system" for turn in turns):
        turns.insert(0, Turn("system", asking.prompt.system))
    sort = f"of the kind {example.kind}" if example.answer else "without a gold"
    lines, images = [f"An example {sort}, {how}:"], iter(example.images)
    for turn in turns:
        lines += [f"  {turn.role}:", *(f"    [{next(images)}]" for _ in range(turn.images))]
        lines += [f"    {line}" for line in _short(turn.text).splitlines()]
    if not example.answer:
        return lines
    others = len(accepted(example.answer)) - 1 if example.kind in LISTING else 0
    gold = _short(answer_in_frame(example.kind, example.answer, UNIT))
    return [*lines, f"  gold: {gold}" + (f" (and {others} more accepted)" if others else "")]


def _worded(project: Project, example: Example, asking: PromptedParams) -> tuple[str, str]:
    """The last message, and how far it is what the model will see."""
    name, thinks = asking.prompt.template, asking.prompt.thinks
    if is_plugin(name):  # a user's function runs only in a stage's worker, which ends whatever it starts
        return example.question, f"as `{name}` will get it"
    wording = template(project, name)
    thinks = pinned_thinking(project, asking.model, asking.revision) if thinks is None else thinks
    how = "as the model will see it"
    if thinks is None and wording in FOR_NATIVE_BLOCKS:  # its chat template has not been fetched yet
        how = "as a model that does not yet think will see it"
    if example.kind in SPATIAL:
        how += ", but with coordinates from 0 to 1"
    return (FOR_NATIVE_BLOCKS.get(wording, wording) if thinks else wording)(example, UNIT), how


def _short(text: str) -> str:
    half, left_out = MOST_CHARACTERS // 2, len(text) - MOST_CHARACTERS
    return text if left_out <= 0 else f"{text[:half]} [{left_out:,} more characters] {text[-half:]}"
