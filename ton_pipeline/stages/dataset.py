"""The declaration of the dataset stage."""

from pathlib import Path
from typing import Any, Self

from ton_pipeline.data.examples import image_path, is_whole_png
from ton_pipeline.data.reading import absent_files, watched_files
from ton_pipeline.data.schema import COPIES, EXAMPLES, GROUPS, ORIGINS, REJECTS
from ton_pipeline.data.settings import DatasetKeys, DatasetSection, Source, Table
from ton_pipeline.data.survey import survey
from ton_pipeline.hashing import digest
from ton_pipeline.project import Project
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.params import Commits, Params
from ton_pipeline.runtime.planner import Scope
from ton_pipeline.runtime.stage import Planned, Preview, Quality, Stage
from ton_pipeline.runtime.store.artifacts import Artifact, Store
from ton_pipeline.runtime.store.fingerprints import fingerprint
from ton_pipeline.runtime.store.pins import pinned


class DatasetParams(Params):
    dataset: DatasetSection
    data_files: list[str]
    """The hash of each source's files."""
    reading: list[str] = []
    """The rules that read a table otherwise than release 0.1 did."""
    commits: dict[str, str | None] | None = None

    def pinned(self, commits: Commits) -> Self:
        repos = filter(None, (source.hub_repo() for source in self.dataset.sources()))
        found = {f"{name}@{revision}": commits("dataset", name, revision) for name, revision in repos}
        return self.model_copy(update={"commits": found})


class DatasetStage(Stage[DatasetParams]):
    """The source's rows in one schema, with each image normalised once, the splits made and bad rows set aside."""

    level = "experiment"
    keys = DatasetKeys
    tables = (EXAMPLES, ORIGINS, GROUPS, COPIES, REJECTS)
    preview = Preview(EXAMPLES, ["split", "thought"])
    quality_check = "train_test_overlap", "No held-out image is also a training image."

    def plan(self, scope: Scope) -> Planned[DatasetParams]:
        """In release 0.1 a source that named no kind had `text`.

        It still has, where every row would be inferred as text, and where the store holds what that release made of it.
        """
        project, options = scope.project, scope.keys(DatasetKeys).dataset
        sources = options.sources()
        surveys = {id(source): survey(source, project) for source in sources if isinstance(source, Table)}
        notes = sorted({note for each in surveys.values() for note in each.notes})
        files = [watched_files(source, project) for source in sources]
        hashes = [fingerprint(project, paths) for paths in files]
        calls = [name for source in sources for name in (source.source, source.kind)]
        absent = next(filter(None, map(absent_files, files)), None)

        def planned(as_text: list[Source]) -> Planned[DatasetParams]:
            params = DatasetParams(dataset=options.with_kind("text", as_text), data_files=hashes, reading=notes)
            return Planned(params, calls=calls, absent=absent)

        unnamed = [] if notes else [s for s in sources if s.kind == "auto" and "kind" not in s.model_fields_set]
        if unnamed:
            params = scope.completed(self, planned(unnamed)).pinned(lambda *name: pinned(project, *name))
            stored = Store(project.store).find(self.name, digest(self.name, params.keyed(), {}))
            if stored and "kinds" not in stored.metrics:
                return planned(unnamed)
        return planned([source for source in unnamed if id(source) in surveys and surveys[id(source)].only_text])

    def quality(self, params: DatasetParams, artifact: Artifact) -> Quality:
        overlap = artifact.metrics["overlap"]
        return Quality(not any(overlap.values()), {f"also in {split}": count for split, count in overlap.items()})

    def shared_files(self, project: Project, artifact: Artifact) -> list[Path]:
        lists: list[Any] = EXAMPLES.open(artifact).read(["images"], use_threads=False)["images"].to_pylist()
        return [image_path(project, image) for image in {image for images in lists for image in images}]

    def is_whole(self, project: Project, artifact: Artifact) -> bool:
        return all(map(is_whole_png, self.shared_files(project, artifact)))

    def run(self, job: Job[DatasetParams]) -> Metrics:
        from ton_pipeline.data.ingest import run

        return run(job)


def kinds_of(scope: Scope) -> list[str]:
    """The kinds of answer that a stage which scores will call."""
    return [source.kind for source in scope.keys(DatasetKeys).dataset.sources()]


STAGE = DatasetStage()
