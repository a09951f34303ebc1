"""Writes a folder that plain transformers and vLLM load as it is."""

import json
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from transformers import GenerationConfig

from ton_pipeline.dataset.examples import Example, read_examples
from ton_pipeline.experiment.schema import Evaluate, Image
from ton_pipeline.job import Job
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.pipeline.outputs import Outputs
from ton_pipeline.pipeline.plan import Node
from ton_pipeline.project import Project
from ton_pipeline.prompts import wording_of
from ton_pipeline.report.findings import findings
from ton_pipeline.report.page import TEMPLATES
from ton_pipeline.shipping.kinds import cues_of
from ton_pipeline.shipping.settings import FILE, ExportSettings, fill
from ton_pipeline.store.artifacts import Artifact
from ton_pipeline.warehouse.query import rows_of


def export(project: Project, predictions: Node, folder: Path) -> None:
    """The last checkpoint that `predictions` evaluated. Its outputs are in the store, and in the warehouse."""
    outputs = Outputs(project)
    lineage = {node.stage: found for node in _ancestry(predictions) if (found := outputs.find(node))}
    inputs = {name: lineage[parent.stage].folder for name, parent in predictions.parents.items()}
    source = ModelSource(Job(project, outputs.params(predictions), inputs, folder, lambda event: None))
    checkpoint = source.job.section(Evaluate).checkpoints[-1]
    run = {
        "experiment": predictions.experiment,
        "arm": predictions.arm,
        "seed": predictions.seed,
        "checkpoint": checkpoint,
    }

    thresholds = rows_of(project, "thresholds", run)
    settings = _settings(source, lineage["dataset"], thresholds[0]["threshold"] if thresholds else None)
    prompter = source.prompter
    card = TEMPLATES.get_template("card.md").render(
        found=findings(project, predictions.experiment, predictions.arm),
        run=run,
        params=source.job.params,
        lineage=lineage,
        results=rows_of(project, "skip_stats", run),
        thresholds=thresholds,
        image_options=json.dumps(prompter.image_options),
        suits_vllm=not prompter.family or prompter.family.suits_vllm(prompter.config, settings.image.max_pixels),
    )
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder.parent) as scratch:
        draft, model = Path(scratch) / "model", source.load(checkpoint)
        model.generation_config = GenerationConfig(
            do_sample=False,
            max_new_tokens=settings.max_tokens,
            eos_token_id=sorted(prompter.end_ids),
            pad_token_id=prompter.tokenizer.pad_token_id,
            suppress_tokens=[prompter.image_id],
        )
        model.save_pretrained(draft)
        prompter.processor.save_pretrained(draft)
        (draft / FILE).write_text(settings.model_dump_json(), encoding="utf-8")
        (draft / "README.md").write_text(card, encoding="utf-8")
        draft.replace(folder)


def _ancestry(node: Node) -> list[Node]:
    return [*(each for parent in node.parents.values() for each in _ancestry(parent)), node]


def _settings(source: ModelSource, dataset: Artifact, threshold: float | None) -> ExportSettings:
    job, forcing = source.job, source.prompter.forcing
    examples = read_examples(job.project, dataset.folder)
    training = [example for example in examples if example.split == "train"] or examples
    kinds = [kind for kind, _ in Counter(example.kind for example in training).most_common()]
    prompts = {kind: _prompt(source, [example for example in examples if example.kind == kind]) for kind in kinds}
    return ExportSettings(
        prompt=prompts[kinds[0]],
        kind=kinds[0],
        prompts=prompts if len(kinds) > 1 else {},
        cues=cues_of(training) if len(kinds) > 1 else {},
        coordinates=source.prompter.coordinates,
        image=job.section(Image),
        stored_pixels=dataset.manifest["parameters"]["dataset"]["max_pixels"],
        max_tokens=job.section(Evaluate).max_tokens,
        threshold=threshold,
        opening_ids=list(forcing.opening),
        blank_ids=list(forcing.blank),
        skip_ids=list(forcing.skip),
        decision=(forcing.decision.start, forcing.decision.stop),
    )


def _prompt(source: ModelSource, examples: list[Example]) -> str:
    """The template as text. A user's that reads more than the question leaves the whole message to the caller."""
    wording, frame = wording_of(source.job), (70001.0, 70002.0)
    texts = {wording(replace(example, question="{question}"), frame) for example in examples}
    text = min(texts, default="").replace("70001", "{width}").replace("70002", "{height}")
    return text if text and all(fill(text, e, frame) == wording(e, frame) for e in examples) else "{question}"
