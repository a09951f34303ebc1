"""The entry point of a stage's own process. It reads one job from standard input."""

import importlib
import json
import os
import signal
import sys
import threading
from dataclasses import asdict
from pathlib import Path

from ton_pipeline.errors import TonError
from ton_pipeline.job import Job
from ton_pipeline.project import Project

OUT_OF_MEMORY = (
    "The GPU ran out of memory. Lower `image.max_pixels`, the stage's `max_tokens`, `sft.examples_per_pass`, "
    "`grpo.prompts_per_pass` or `evaluate.batch_size`, or use `tuning.method: lora`."
)


def _end_with_supervisor() -> None:
    """Standard input closes when the supervisor dies, even by SIGKILL."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    order = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    with Path(sys.argv[1]).open("a", encoding="utf-8") as events:

        def send(message: object) -> None:
            print(json.dumps(message), file=events, flush=True)

        job = Job(
            Project(Path(order["project"])),
            order["params"],
            {name: Path(folder) for name, folder in order["inputs"].items()},
            Path(order["out"]),
            lambda event: send(asdict(event)),
            order["placement"],
        )
        try:
            send({"figures": importlib.import_module(order["module"]).run(job)})
        except TonError as error:
            send({"error": str(error)})
        except RuntimeError as error:
            if type(error).__name__ != "OutOfMemoryError":
                raise
            send({"error": OUT_OF_MEMORY})


if __name__ == "__main__":
    main()
