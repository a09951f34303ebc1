"""What the store holds that no experiment uses."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ton_pipeline.errors import TonError
from ton_pipeline.pipeline.outputs import Outputs
from ton_pipeline.pipeline.plan import Plan
from ton_pipeline.pipeline.stages import STAGES
from ton_pipeline.store.tables import read_table


@contextmanager
def garbage(plan: Plan) -> Iterator[dict[str, list[Path]]]:
    """Yields the unused paths by kind. It refuses while a stage runs, whose files no output names yet."""
    if plan.broken:
        raise TonError(
            "\n".join(["What a broken experiment uses cannot be known. Mend it first.", *plan.broken.values()])
        )
    with ExitStack() as stack:
        for lock in sorted(plan.project.store.glob("*/*.lock")):
            try:
                stack.enter_context(FileLock(lock, blocking=False))
            except Timeout:
                raise TonError(f"A {lock.parent.name} stage is running. Try again when it has ended.") from None
        yield {kind: paths for kind, paths in _unused(plan).items() if paths}


def _unused(plan: Plan) -> dict[str, list[Path]]:
    project, outputs = plan.project, Outputs(plan.project)
    keys = {outputs.key(node) for node in plan.all_nodes()}
    for node in plan.all_nodes():  # where only a parent's output is missing, its rebuilding brings this one back
        if (last := outputs.last_run(node)) and last["code_version"] == node.code_version:
            keys.add(last["key"])
    folders = {stage: sorted(project.store.glob(f"{stage}/*/")) for stage in STAGES}
    datasets = [
        folder for folder in folders["dataset"] if folder.name in keys and outputs.store.find("dataset", folder.name)
    ]
    images = {image for folder in datasets for example in read_table(folder, "examples") for image in example["images"]}
    return {
        **{stage: [folder for folder in found if folder.name not in keys] for stage, found in folders.items()},
        "images": [file for file in project.images.glob("*/*") if file.stem not in images],
        "checkpoints": [file for file in project.checkpoint("").parent.glob("*") if file.stem not in keys],
        "leftovers": list(project.cache.glob("sampling/*")),
    }
