"""The parameters of the dataset stage, which must keep the key of every output that is still right."""

from typing import Any

from ton_pipeline.dataset.reading import watched_files
from ton_pipeline.dataset.survey import survey
from ton_pipeline.experiment.dataset_keys import DatasetOptions, Source, Table
from ton_pipeline.hashing import digest
from ton_pipeline.project import Project
from ton_pipeline.store.artifacts import Store
from ton_pipeline.store.fingerprints import fingerprint
from ton_pipeline.store.pins import pinned


def dataset_params(project: Project, options: DatasetOptions, added: dict[str, Any]) -> dict[str, Any]:
    """`added` is what planning adds to every stage's parameters.

    In release 0.1 a source that named no kind had `text`. It still has, where every row would be inferred as text, and
    where the store holds what that release made of it.
    """
    sources = options.sources()
    surveys = {id(source): survey(source, project) for source in sources if isinstance(source, Table)}
    notes = sorted({note for each in surveys.values() for note in each.notes})
    files = [fingerprint(project, watched_files(source, project)) for source in sources]
    unnamed = [] if notes else [s for s in sources if s.kind == "auto" and "kind" not in s.model_fields_set]

    def params(as_text: list[Source]) -> dict[str, Any]:
        written = options.as_written()
        for source, keys in zip(sources, [written, *written["splits"].values()], strict=True):
            keys |= {"kind": "text"} if any(source is each for each in as_text) else {}
        return {"dataset": written, "data_files": files, **({"reading": notes} if notes else {})}

    if unnamed:
        repos = filter(None, (source.hub_repo() for source in sources))
        commits = {f"{name}@{revision}": pinned(project, "dataset", name, revision) for name, revision in repos}
        key = digest("dataset", params(unnamed) | added | {"commits": commits}, {})
        if (stored := Store(project.store).find("dataset", key)) and "kinds" not in stored.figures:
            return params(unnamed)
    return params([source for source in unnamed if id(source) in surveys and surveys[id(source)].only_text])
