"""TabMWP (Lu et al., 2023): pictures of tables, each with a question and its worked solution."""

from collections.abc import Iterator

from ton_pipeline.data.rows import Context, Row
from ton_pipeline.data.settings import TabMwp
from ton_pipeline.data.sources.published import published

ADDRESS = "the folder data/tabmwp of https://github.com/lupantech/PromptPG"
FILES = {
    "1k": {"validation": "problems_dev1k.json", "test": "problems_test1k.json"},
    "all": {"train": "problems_train.json", "validation": "problems_dev.json", "test": "problems_test.json"},
}


def read(options: TabMwp, context: Context) -> Iterator[Row]:
    root, files = context.project.path(options.path), FILES[options.problems]
    context.require(*((root / name, ADDRESS) for name in (*files.values(), "tables")))
    for split, name in files.items():
        with published(root / name) as problems:
            for number in problems:
                problem = problems[number]
                yield Row(
                    [root / "tables" / f"{number}.png"],
                    _question(problem["question"], problem["unit"], problem["choices"]),
                    str(problem["answer"]),
                    thought=_without_blank_lines(problem["solution"] or ""),
                    split=split,
                    columns={key: problem[key] for key in ("ques_type", "ans_type", "grade")},
                    kind="text" if problem["choices"] else None,
                    where=f"{name} problem {number}",
                )


def _question(question: str, unit: str | None, choices: list[str] | None) -> str:
    if choices:
        return f"{question}\nOptions: {'; '.join(choices)}"
    return f"{question} (Unit: {unit})" if unit else question


def _without_blank_lines(solution: str) -> str:
    """Blank lines would add to the cost of a thought, and nothing to its working."""
    return "\n".join(line.strip() for line in solution.splitlines() if line.strip())
