"""`ton probe`."""

from ton_pipeline.cli.run import run_experiment
from ton_pipeline.project import Project


def run_probe(project: Project, experiment: str, arms: list[str], size: int) -> None:
    run_experiment(project, experiment, None, arms, trial=True)
