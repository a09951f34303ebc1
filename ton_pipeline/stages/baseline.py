"""The baseline: the model that the user would otherwise serve."""

from ton_pipeline.project import Project
from ton_pipeline.runtime.experiment.loading import Experiment


def with_baseline(project: Project, experiment: Experiment) -> Experiment:
    return experiment
