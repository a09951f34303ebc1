"""GSM8K (Cobbe et al., 2021): word problems in text alone, each with a worked solution."""

import re
from collections.abc import Iterator

from ton_pipeline.data.rows import Context, Row
from ton_pipeline.data.settings import Gsm8k
from ton_pipeline.data.sources.published import published

ADDRESS = "the folder grade_school_math/data of https://github.com/openai/grade-school-math"
_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")


def read(options: Gsm8k, context: Context) -> Iterator[Row]:
    files = {split: context.project.path(options.path) / f"{split}.jsonl" for split in ("train", "test")}
    context.require(*((file, ADDRESS) for file in files.values()))
    for split, file in files.items():
        with published(file, lines=True) as problems:
            for number, problem in enumerate(problems, 1):
                working, _, answer = _CALCULATOR_NOTE.sub("", problem["answer"]).rpartition("####")
                yield Row(
                    [],
                    problem["question"],
                    answer.replace(",", ""),
                    thought=working,
                    split=split,
                    columns={"steps": len(working.strip().splitlines())},
                    where=f"{file.name} line {number}",
                )
