"""How the dataset stage grows with a table's rows: `python -m ton_pipeline.bench.ingest`."""

import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

EXPERIMENT = "model: not/needed\ndataset: {source: table, path: table.csv, kind: number}\n"


def main() -> None:
    for rows in (10_000, 100_000):
        with tempfile.TemporaryDirectory() as scratch:
            _write_project(Path(scratch), rows)
            start = time.monotonic()
            command = [str(Path(sys.executable).with_name("ton")), "run", "table", "--until", "dataset"]
            subprocess.run(command, cwd=scratch, capture_output=True, check=True)
            seconds, kilobytes = time.monotonic() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
            print(f"{rows:7,} rows: {seconds:5.1f} s, {kilobytes / 1e6:.2f} GB", flush=True)


def _write_project(root: Path, rows: int) -> None:
    """Each row has an image of its own."""
    rng, lines = random.Random(0), ["image,question,answer"]
    for folder in ("images", "experiments"):
        (root / folder).mkdir()
    for row in range(rows):
        Image.frombytes("RGB", (32, 32), rng.randbytes(3 * 32**2)).save(root / f"images/{row}.png", compress_level=0)
        lines.append(f"images/{row}.png,How many parts does tray {row} hold?,{row % 97}")
    (root / "table.csv").write_text("\n".join(lines))
    (root / "experiments/table.yaml").write_text(EXPERIMENT)


if __name__ == "__main__":
    main()
