"""Scripted completions in place of the stage `predictions`, and the report as text. The scores onwards are real."""

import html
import itertools
import re

import yaml

from tests.helpers import write_experiment
from ton_pipeline.answers.completion import SKIP, write_completion
from ton_pipeline.data.examples import held_out, read_examples
from ton_pipeline.stages.predictions import COMPLETIONS, PredictionsStage

ARMS = {"ton": {}, "told": {"prompt": {"system": "Think."}, "evaluate": {"modes": ["auto"]}}}


def replies(wrong=lambda n, mode: False, skips=lambda n: n % 2, thought="It is a long thought."):
    def reply(n, mode):
        skipped = mode == "skip" or (mode == "auto" and skips(n))
        return write_completion(SKIP if skipped else thought, "0" if wrong(n, "skip" if skipped else "think") else "1")

    return reply


def script(monkeypatch, reply, baseline=None, untrained=None):
    """Each is a function from a question's number and the mode to a completion, or to columns of its record.

    The arm `ton` replies as `reply` says. Any other always thinks, as `baseline` says.
    """

    def predict(self, job):
        settings, is_judged = job.params.evaluate, "/ton/" in job.asset
        examples = held_out(read_examples(job.project, job.inputs["dataset"]), settings.splits)
        records = []
        for checkpoint, example, mode in itertools.product(settings.checkpoints, examples, settings.modes):
            n = int(re.search(r"\d+", example.question)[0])
            own = untrained if untrained and checkpoint == "base" else reply
            given = own(n, mode) if is_judged else (baseline or reply)(n, "think")
            given = given if isinstance(given, dict) else {"completion": given}
            records.append(
                {"checkpoint": checkpoint, "split": example.split, "mode": mode, "example_id": example.example_id}
                | {"truncated": False, "p_skip": n / 200, "frame": [1, 1], "prompt_tokens": 50}
                | {"completion_tokens": len(given["completion"]), "thought_tokens": 0, **given}
            )
        COMPLETIONS.write(job.out, records)
        return {}

    monkeypatch.setattr(PredictionsStage, "run", predict)


def set_report_keys(project, **keys):
    content = yaml.safe_load(project.experiments()["exp"].read_text())
    write_experiment(project, content | {"report": content.get("report", {}) | keys})


def text_of(project):
    body = project.report("exp").read_text().partition("<body>")[2]
    return " ".join(
        html.unescape(re.sub(r"</?(?:code|strong)>|(<[^>]+>)", lambda tag: " " * bool(tag[1]), body)).split()
    )
