"""Writes a folder that plain transformers and vLLM load as it is: a whole model, or an adapter for its base model."""

import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

from transformers import GenerationConfig

from ton_pipeline.answers.points import UNIT
from ton_pipeline.answers.prompts import Template
from ton_pipeline.answers.scoring import SPATIAL
from ton_pipeline.data.records.conversion import LABELS
from ton_pipeline.errors import TonError
from ton_pipeline.example import Example
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.results.report.private_paths import name_only
from ton_pipeline.results.warehouse.query import rows_of
from ton_pipeline.runtime.inventory import Inventory
from ton_pipeline.runtime.plan import Node
from ton_pipeline.serving.adapters import describe_base, save_adapter
from ton_pipeline.serving.card import model_card
from ton_pipeline.serving.evaluated import Evaluated, evaluations
from ton_pipeline.serving.kinds import cues_of
from ton_pipeline.serving.settings import FILE, ExportSettings, fill
from ton_pipeline.serving.templates import save_processor
from ton_pipeline.serving.writing import new_folder
from ton_pipeline.stages.dataset import DatasetParams
from ton_pipeline.stages.inputs import examples_of, model_of, wording_of

GENERATION_CONFIG = "generation_config.json"


def export(inventory: Inventory, node: Node, folder: Path, *, adapter: bool = False) -> Evaluated:
    """Writes the checkpoint that was last evaluated for the node's arm and seed. The warehouse must be published."""
    project, runs = inventory.plan.project, evaluations(inventory, node.experiment, str(node.arm))
    if (run := next((each for each in runs if each.seed == node.seed), None)) is None:
        command = f"ton run {inventory.plan.file_of(node.experiment)} --arm {node.arm}"
        raise TonError(f"{node.asset} is missing, so there is no model to export. `{command}` makes it.")
    job = run.job(project, folder)
    source = model_of(job)
    # A user's own kind is named by the path of its file.
    examples = [replace(each, kind=name_only(each.kind)) for each in examples_of(job)]
    settings = _settings(run, source, source.prompter.wording(wording_of(job)), examples)
    settings.base = describe_base(source, run.checkpoint) if adapter else None
    settings.threshold = _threshold(inventory, run)
    card = model_card(inventory, run, settings, source.prompter, examples)
    with new_folder(folder) as draft:
        if settings.base:
            save_adapter(source, run.checkpoint, settings.base, draft)
        else:
            source.load(run.checkpoint).save_pretrained(draft)
        if not (settings.base and settings.own_template and not source.prompter.sees):  # else the base model's do
            _save_generation_config(source, settings, draft)
            save_processor(source.prompter, settings, draft)
        (draft / FILE).write_text(settings.model_dump_json(), encoding="utf-8")
        (draft / "README.md").write_text(card, encoding="utf-8")
        for weights in draft.glob("*.safetensors"):  # safetensors writes them for their owner alone
            shutil.copymode(draft / FILE, weights)
    return run


def _threshold(inventory: Inventory, run: Evaluated) -> float | None:
    """Only one that is known to keep the accuracy or the budget. A stale run has no baseline to show that."""
    scope = {"experiment": run.experiment, "arm": run.arm, "seed": run.seed, "checkpoint": run.checkpoint}
    rows = [] if run.stale_reason else rows_of(inventory.plan.project, "thresholds", scope)
    return rows[0]["threshold"] if rows and rows[0]["met"] else None


def _save_generation_config(source: ModelSource, settings: ExportSettings, folder: Path) -> None:
    """That of the evaluation: a thinking model's own, and otherwise greedy decoding."""
    prompter = source.prompter
    if settings.own_style and (source.folder / GENERATION_CONFIG).exists():
        shutil.copyfile(source.folder / GENERATION_CONFIG, folder / GENERATION_CONFIG)
        return
    cutoff = prompter.cutoff
    sampling = {"temperature": prompter.temperature, "top_k": cutoff.top_k, "top_p": cutoff.top_p}
    GenerationConfig(
        do_sample=prompter.temperature > 0,
        **sampling | {"min_p": cutoff.min_p or None} if prompter.temperature else {},
        max_new_tokens=settings.max_tokens,
        eos_token_id=sorted(prompter.end_ids),
        pad_token_id=prompter.tokenizer.pad_token_id,
        suppress_tokens=prompter.never_sampled or None,
    ).save_pretrained(folder)


def _settings(run: Evaluated, source: ModelSource, wording: Template, examples: list[Example]) -> ExportSettings:
    prompter, forcing, stages = source.prompter, source.prompter.forcing, run.stages
    training = [example for example in examples if example.split == "train"] or examples
    kinds = [kind for kind, _ in Counter(example.kind for example in training).most_common()]
    texts = {kind: _prompt(wording, [example for example in examples if example.kind == kind]) for kind in kinds}
    repeatable = all(texts.values())
    prompts = {kind: text if text and repeatable else "{question}" for kind, text in texts.items()}
    questions = {example.question for example in training}
    labels = {"".join(question.rpartition(LABELS)[1:]) if LABELS in question else "" for question in questions}
    frames = {prompter.prompt(example, wording).frame for example in training if example.kind in SPATIAL}
    dataset = DatasetParams.model_validate(stages["dataset"].parameters).dataset
    # Where the template opens the block, only a model that was evaluated after that opening can keep it.
    opens_alike = not prompter.block.prefill or run.checkpoint == "base" or run.params.only_edited
    own_style = prompter.native and opens_alike and not {"sft", "grpo"} & set(stages)
    settings = ExportSettings(
        prompt=prompts[kinds[0]],
        kind=kinds[0],
        prompts=prompts if len(kinds) > 1 else {},
        message_ends=None if repeatable else _message_ends(wording, examples),
        cues=cues_of(training) if len(kinds) > 1 else {},
        question=min(questions) if len(questions) == 1 and repeatable else "",
        labels=min(labels) if len(labels) == 1 and repeatable else "",
        needs_image=all(example.images for example in training) and not own_style,
        verbatim=dataset.common.golds == "optional",
        unused=[name for each in dataset.sources() for name in getattr(each, "unused", None) or ()],
        system=prompter.system,
        native=prompter.native,
        own_style=own_style,
        coordinates=prompter.coordinates,
        frame=min(frames) if len(frames) == 1 else None,
        image=run.params.image,
        stored_pixels=dataset.common.max_pixels,
        pixel_range=stages["dataset"].metrics.get("pixel_range"),
        max_tokens=run.params.evaluate.max_tokens,
        threshold=None,
        opening_ids=list(forcing.thinking),
        blank_ids=list(forcing.blank),
        skip_ids=list(forcing.skip),
        decision=(forcing.decision.start, forcing.decision.stop),
    )
    # A model that is asked as its base model is needs no word of the prompts that it was fitted on, which may be a log.
    return settings.model_copy(update={"cues": {}, "question": "", "labels": ""}) if settings.own_template else settings


def _prompt(wording: Template, examples: list[Example]) -> str | None:
    """The template as text, or None for a user's that reads more than the question."""
    frame = (70001.0, 70002.0)
    texts = {wording(replace(example, question="{question}"), frame) for example in examples}
    text = min(texts, default="").replace("70001", "{width}").replace("70002", "{height}")
    return text if text and all(fill(text, e, frame) == wording(e, frame) for e in examples) else None


def _message_ends(wording: Template, examples: list[Example]) -> tuple[str, str]:
    """The first and the last word that a prompt function always adds to a question."""
    messages = [wording(replace(example, question="{question}"), UNIT).split() or [""] for example in examples]
    firsts, lasts = {words[0] for words in messages}, {words[-1] for words in messages}
    first = min(firsts).partition("{question}")[0] if len(firsts) == 1 else ""
    return first, min(lasts).rpartition("{question}")[2] if len(lasts) == 1 else ""
