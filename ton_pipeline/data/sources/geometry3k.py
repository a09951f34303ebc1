"""Geometry3K (Lu et al., 2021), raw or from the Hub. By default no choices are shown, and the answer is a value."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from ton_pipeline.data.rows import Context, Row, Stream, split_name
from ton_pipeline.data.settings import Geometry3k, Hub
from ton_pipeline.data.sources.published import published

ADDRESS = "and unpack the train, val and test archives of https://github.com/lupantech/InterGPS (data/geometry3k)"


def read(options: Geometry3k, context: Context) -> Iterable[Row] | Stream:
    if repo := options.hub_repo():
        from ton_pipeline.data.sources import hub

        return hub.read(Hub(source="hub", name=repo[0], revision=repo[1], kind="number"), context)
    root = context.project.path(options.path or "")
    files = sorted(root.glob("*/*/data.json"))
    context.require((files[0] if files else root / "test" / "2401" / "data.json", ADDRESS))
    return _raw(root, files, lettered=bool(options.choices))


def _raw(root: Path, files: list[Path], *, lettered: bool) -> Iterator[Row]:
    for file in files:
        with published(file) as problem:
            choices = dict(zip("ABCD", problem["choices"], strict=False))
            yield Row(
                [file.with_name("img_diagram.png")],
                problem["annotat_text"],
                problem["answer"] if lettered else choices.get(problem["answer"], ""),
                split=split_name(file.parent.parent.name),
                columns={
                    "goal": ", ".join(problem["problem_type_goal"]),
                    "figure": ", ".join(problem["problem_type_graph"]),
                },
                where=file.parent.relative_to(root).as_posix(),
                options=problem["choices"] if lettered else None,
            )
