"""The model card of an export: its task, its scores beside the base model's, how to use it, and its limits."""

from statistics import fmean

from ton_pipeline.engines.factory import LORA_RANKS
from ton_pipeline.example import Example
from ton_pipeline.models.prompter import Prompter
from ton_pipeline.models.vllm_support import vllm_obstacle
from ton_pipeline.results.report.advice import advice
from ton_pipeline.results.report.findings import findings
from ton_pipeline.results.report.page import TEMPLATES
from ton_pipeline.results.report.private_paths import name_only
from ton_pipeline.results.report.provenance import PRICES, Provenance, kept_steps
from ton_pipeline.results.warehouse.query import rows_of
from ton_pipeline.runtime.inventory import Inventory
from ton_pipeline.runtime.store.tables import Record
from ton_pipeline.serving.evaluated import Evaluated, evaluations
from ton_pipeline.serving.settings import ExportSettings
from ton_pipeline.stages.scores import SCORES

LONGEST_EXAMPLE = 600
"""Characters of a question, and of a reply."""
_MODES = {"auto": "", "think": ", forced to think", "skip": ", forced to skip", "direct": ", asked directly"}


def model_card(
    inventory: Inventory, run: Evaluated, settings: ExportSettings, prompter: Prompter, examples: list[Example]
) -> str:
    found = None if run.stale_reason else findings(inventory, run.experiment, run.arm)
    training = [example for example in examples if example.split == "train"]
    held_out = [example for example in examples if example.split != "train"] if training and settings.cues else []
    return TEMPLATES.get_template("card.md").render(
        found=found,
        headline=found and not found.no_verdict and advice(found).headline,
        run=run,
        params=run.params,
        made=Provenance(run.stages, run.scores.parameters),
        trained_on=len(training),
        results=_results(inventory, run),
        shown=[] if settings.own_template or settings.message_ends else _shown(run, examples),
        kept=kept_steps(run.stages),
        keys=_training_keys(run),
        settings=settings,
        kind_accuracy=fmean(settings.kind_of(e.question) == e.kind for e in held_out) if held_out else None,
        held_out=len(held_out),
        prompter=prompter,
        lora_rank=settings.base and next(rank for rank in LORA_RANKS if rank >= settings.base.rank),
        vllm_obstacle=vllm_obstacle(prompter, run.params.precision, settings.image.max_pixels),
    )


def _results(inventory: Inventory, run: Evaluated) -> list[Record]:
    """The exported checkpoint in each mode, then the baseline and the base model as they answer by themselves."""
    own, baseline = _scores(inventory, run), _baseline(inventory, run)
    rows = [row | {"model": "this model"} for row in own if row["checkpoint"] == run.checkpoint]
    others = [row | {"model": "the base model"} for row in own if row["checkpoint"] == "base" != run.checkpoint]
    if baseline and not (others and baseline.checkpoint == "base"):
        name = "the base model" if baseline.checkpoint == "base" else f"the baseline, {baseline.arm}"
        theirs = [row for row in _scores(inventory, baseline) if row["checkpoint"] == baseline.checkpoint]
        others = [*(row | {"model": name} for row in theirs), *others]
    rows += [row for row in others if row["mode"] in ("auto", "direct")]
    return [row | {"model": row["model"] + _MODES[row["mode"]]} for row in sorted(rows, key=lambda row: row["split"])]


def _baseline(inventory: Inventory, run: Evaluated) -> Evaluated | None:
    """Its evaluation on the same examples, if that is stored."""
    arm, data = inventory.plan.reports[run.experiment].baseline, run.stages["dataset"].content
    stored = evaluations(inventory, run.experiment, str(arm)) if arm and arm != run.arm else []
    return next((each for each in stored if each.stages["dataset"].content == data), None)


def _scores(inventory: Inventory, run: Evaluated) -> list[Record]:
    scope = {"experiment": run.experiment, "arm": run.arm, "seed": run.seed, "output_key": run.scores.artifact.key}
    rows = rows_of(inventory.plan.project, "history.skip_stats", scope)
    return list({(row["checkpoint"], row["split"], row["mode"]): row for row in rows}.values())


def _shown(run: Evaluated, examples: list[Example]) -> list[tuple[Example, str]]:
    """The shortest held-out question that the model got right with a skip, and the shortest with a thought."""
    by_id = {example.example_id: example for example in examples if not example.history}
    shown: dict[bool, tuple[Example, str]] = {}
    rows = [row for row in SCORES.read(run.scores.artifact) if row["example_id"] in by_id and row["correct"]]
    for row in sorted(rows, key=lambda row: len(by_id[row["example_id"]].question) + len(row["completion"])):
        example = by_id[row["example_id"]]
        is_short = max(len(example.question), len(row["completion"])) <= LONGEST_EXAMPLE
        if is_short and (row["checkpoint"], row["mode"]) == (run.checkpoint, "auto"):
            shown.setdefault(row["skipped"], (example, row["completion"]))
    return list(shown.values())


def _training_keys(run: Evaluated) -> dict[str, Record]:
    """Each training stage's section. A price is left out of GRPO's, since it is the objective of the choice."""
    stages = ["corpus", "sft", "skip_sft"]
    keys = {name: run.scores.parameters[name] for name in stages if name in run.stages}
    if "grpo" in run.stages:
        keys["grpo"] = {key: value for key, value in run.stages["grpo"].parameters["grpo"].items() if key not in PRICES}
    return {name: _without_nulls(section) for name, section in name_only(keys).items()}


def _without_nulls(section: Record) -> Record:
    values = {key: _without_nulls(value) if isinstance(value, dict) else value for key, value in section.items()}
    return {key: value for key, value in values.items() if value not in (None, {}, [])}
