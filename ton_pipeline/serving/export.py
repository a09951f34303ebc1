"""Writes a folder that plain transformers and vLLM load as it is."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from transformers import GenerationConfig

from ton_pipeline.answers.prompts import Template
from ton_pipeline.answers.scoring import SPATIAL
from ton_pipeline.data.examples import read_examples
from ton_pipeline.data.records.conversion import LABELS
from ton_pipeline.example import Example
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.results.report.findings import findings
from ton_pipeline.results.report.page import TEMPLATES
from ton_pipeline.results.report.private_paths import name_only
from ton_pipeline.results.report.provenance import kept_steps
from ton_pipeline.results.warehouse.query import rows_of
from ton_pipeline.runtime.inventory import Inventory
from ton_pipeline.runtime.job import Job
from ton_pipeline.runtime.plan import Node
from ton_pipeline.serving.kinds import cues_of
from ton_pipeline.serving.settings import FILE, ExportSettings, fill
from ton_pipeline.serving.templates import save_processor
from ton_pipeline.serving.writing import new_folder
from ton_pipeline.stages.dataset import DatasetParams
from ton_pipeline.stages.inputs import model_of, wording_of
from ton_pipeline.stages.predictions import PredictionsParams


def export(inventory: Inventory, predictions: Node, folder: Path) -> float:
    """Writes the last checkpoint that `predictions` evaluated. Its outputs are in the store, and in the warehouse.

    Returns the share of the examples whose kind of answer the export does not tell from the question.
    """
    project, outputs = inventory.plan.project, inventory.outputs
    lineage = {node.stage.name: found for node in predictions.lineage() if (found := outputs.find(node))}
    inputs = {name: lineage[parent.stage.name] for name, parent in predictions.parents.items()}
    params, dataset = outputs.params(predictions), predictions.parents["dataset"].params
    assert isinstance(params, PredictionsParams) and isinstance(dataset, DatasetParams)
    job = Job(project, predictions.stage, params, inputs, folder)
    source, checkpoint = model_of(job), params.evaluate.checkpoints[-1]
    run = {
        "experiment": predictions.experiment,
        "arm": predictions.arm,
        "seed": predictions.seed,
        "checkpoint": checkpoint,
    }

    thresholds = rows_of(project, "thresholds", run)
    threshold = thresholds[0]["threshold"] if thresholds else None
    # A user's own kind is named by the path of its file.
    examples = [replace(each, kind=name_only(each.kind)) for each in read_examples(project, inputs["dataset"])]
    settings = _settings(job, source, examples, dataset.dataset.common.max_pixels, threshold)
    misjudged = fmean(settings.kind_of(example.question) != example.kind for example in examples)
    prompter = source.prompter
    card = TEMPLATES.get_template("card.md").render(
        found=findings(inventory, predictions.experiment, predictions.arm),
        run=run,
        params=params,
        lineage=lineage,
        kept=kept_steps(lineage),
        results=rows_of(project, "skip_stats", run),
        thresholds=thresholds,
        settings=settings,
        misjudged=misjudged,
        sees=prompter.sees,
        block=prompter.block,
        image_options=json.dumps(prompter.image_options),
        suits_vllm=not prompter.family or prompter.family.suits_vllm(prompter.config, settings.image.max_pixels),
    )
    model = source.load(checkpoint)
    model.generation_config = GenerationConfig(
        do_sample=False,
        max_new_tokens=settings.max_tokens,
        eos_token_id=sorted(prompter.end_ids),
        pad_token_id=prompter.tokenizer.pad_token_id,
        suppress_tokens=prompter.never_sampled or None,
    )
    with new_folder(folder) as draft:
        model.save_pretrained(draft)
        save_processor(prompter, settings, draft)
        (draft / FILE).write_text(settings.model_dump_json(), encoding="utf-8")
        (draft / "README.md").write_text(card, encoding="utf-8")
        for weights in draft.glob("*.safetensors"):  # safetensors writes them for their owner alone
            shutil.copymode(draft / FILE, weights)
    return misjudged


def _settings(
    job: Job[PredictionsParams],
    source: ModelSource,
    examples: list[Example],
    stored_pixels: int,
    threshold: float | None,
) -> ExportSettings:
    forcing, wording = source.prompter.forcing, source.prompter.wording(wording_of(job))
    training = [example for example in examples if example.split == "train"] or examples
    kinds = [kind for kind, _ in Counter(example.kind for example in training).most_common()]
    prompts = {kind: _prompt(wording, [example for example in examples if example.kind == kind]) for kind in kinds}
    questions = {example.question for example in training}
    labels = {"".join(question.rpartition(LABELS)[1:]) if LABELS in question else "" for question in questions}
    frames = {source.prompter.prompt(example, wording_of(job)).frame for example in training if example.kind in SPATIAL}
    return ExportSettings(
        prompt=prompts[kinds[0]],
        kind=kinds[0],
        prompts=prompts if len(kinds) > 1 else {},
        cues=cues_of(training) if len(kinds) > 1 else {},
        question=min(questions) if len(questions) == 1 else "",
        labels=min(labels) if len(labels) == 1 else "",
        needs_image=all(example.images for example in training),
        system=source.prompter.system,
        native=source.prompter.native,
        coordinates=source.prompter.coordinates,
        frame=min(frames) if len(frames) == 1 else None,
        image=job.params.image,
        stored_pixels=stored_pixels,
        max_tokens=job.params.evaluate.max_tokens,
        threshold=threshold,
        opening_ids=list(forcing.thinking),
        blank_ids=list(forcing.blank),
        skip_ids=list(forcing.skip),
        decision=(forcing.decision.start, forcing.decision.stop),
    )


def _prompt(wording: Template, examples: list[Example]) -> str:
    """The template as text. A user's that reads more than the question leaves the whole message to the caller."""
    frame = (70001.0, 70002.0)
    texts = {wording(replace(example, question="{question}"), frame) for example in examples}
    text = min(texts, default="").replace("70001", "{width}").replace("70002", "{height}")
    return text if text and all(fill(text, e, frame) == wording(e, frame) for e in examples) else "{question}"
