"""The stage `dataset`: reads the experiment's sources into examples."""

from pathlib import Path
from typing import Any, Self

from ton_pipeline.data.examples import image_path, is_whole_png
from ton_pipeline.data.rows import Context
from ton_pipeline.data.schema import COPIES, EXAMPLES, GROUPS, ORIGINS, REJECTS, SEEN, TURNS
from ton_pipeline.data.settings import DatasetKeys, DatasetSection
from ton_pipeline.data.survey import absent_files, file_hashes, with_pinned_kinds
from ton_pipeline.errors import TonError
from ton_pipeline.project import Project
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.params import Commits, Params
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.stage import Planned, Preview, Quality, Stage
from ton_pipeline.runtime.store.artifacts import Artifact


class DatasetParams(Params):
    dataset: DatasetSection
    data_files: list[str]
    """The hash of each source's files."""
    commits: dict[str, str | None] | None = None

    def pinned(self, commits: Commits) -> Self:
        repos = filter(None, (source.hub_repo() for source in self.dataset.sources()))
        found = {f"{name}@{revision}": commits("dataset", name, revision) for name, revision in repos}
        return self.model_copy(update={"commits": found})


class DatasetStage(Stage[DatasetParams]):
    """The source's rows in one schema, with each image normalised once, the splits made and bad rows set aside."""

    version = 2
    level = "experiment"
    keys = DatasetKeys
    tables = (EXAMPLES, TURNS, ORIGINS, GROUPS, COPIES, SEEN, REJECTS)
    preview = Preview(EXAMPLES, ["split", "thought"])
    quality_check = "train_test_overlap", "No held-out example is also a training example."

    def plan(self, scope: Scope) -> Planned[DatasetParams]:
        project, options = scope.project, scope.keys(DatasetKeys).dataset
        calls = [name for source in options.sources() for name in (source.source, source.kind)]
        hashes = file_hashes(options, project)
        params = DatasetParams(dataset=with_pinned_kinds(options, hashes, project), data_files=hashes)
        return Planned(params, calls=calls, absent=absent_files(options, project))

    def run(self, job: Job[DatasetParams]) -> Metrics:
        from ton_pipeline.data.ingest import ingest

        options = job.params.dataset
        commits = {name: commit for name, commit in (job.params.commits or {}).items() if commit}
        common, optional = options.common, options.common.golds == "optional"
        context = Context(job.project, common.seed, bool(common.limit), commits, job.warn, optional_golds=optional)
        metrics = ingest(options, context, job.out, job.progress)
        if file_hashes(options, job.project) != job.params.data_files:
            raise TonError("The data files changed while they were being read. Run again.")
        return metrics

    def quality(self, params: DatasetParams, artifact: Artifact) -> Quality:
        overlap = artifact.metrics["overlap"]
        seen = {f"{split} examples seen in training": count for split, count in overlap.items()}
        return Quality(not any(overlap.values()), seen)

    def shared_files(self, project: Project, artifact: Artifact) -> list[Path]:
        lists: list[Any] = EXAMPLES.open(artifact).read(["images"], use_threads=False)["images"].to_pylist()
        return [image_path(project, image) for image in {image for images in lists for image in images}]

    def is_whole(self, project: Project, artifact: Artifact) -> bool:
        return all(map(is_whole_png, self.shared_files(project, artifact)))


def kinds_of(scope: Scope) -> list[str]:
    """The kinds of answer that a stage which scores will call."""
    return [source.kind for source in scope.keys(DatasetKeys).dataset.sources()]


STAGE = DatasetStage()
