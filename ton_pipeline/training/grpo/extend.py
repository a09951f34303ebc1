"""More steps for a finished run. At a constant learning rate, a shorter run is the start of a longer one."""

from pathlib import Path

from ton_pipeline.runtime.job import Job
from ton_pipeline.runtime.params import edited
from ton_pipeline.runtime.store.artifacts import Store
from ton_pipeline.stages.grpo import GrpoParams


def end_state(job: Job[GrpoParams]) -> Path | None:
    """Where this run leaves its weights and its optimizer. Those of full tuning would fill the disk."""
    constant = job.params.grpo.trl.lr_scheduler_type in (None, "constant", "constant_with_warmup")
    return job.project.end_state(job.key) if constant and job.params.tuning.method == "lora" else None


def shorter_run(job: Job[GrpoParams]) -> Path | None:
    """The end state of the longest stored run that differs from this one only by having fewer steps."""
    params, parents = job.params, {name: each.content for name, each in job.inputs.items()}
    shorter = {}
    for run in Store(job.project.store).outputs_of(job.stage.name):
        steps, file = run.parameters["grpo"]["steps"], job.project.end_state(run.key)
        same = edited(params, {"grpo.steps": steps}).keyed() == params.keyed(run.parameters)
        if same and run.parent_contents == parents and steps < params.grpo.steps and file.exists():
            shorter[steps] = file
    return shorter[max(shorter)] if shorter else None
