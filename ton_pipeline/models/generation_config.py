"""What a model's `generation_config.json` says about sampling from it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ton_pipeline.packed.sequences import Cutoff
from ton_pipeline.runtime.store.files import read_json


@dataclass(frozen=True)
class GenerationSettings:
    temperature: float
    cutoff: Cutoff
    end_ids: tuple[int, ...]

    @classmethod
    def read(cls, folder: Path) -> Self:
        """A model that asks for no sampling is decoded greedily. A cutoff that it does not name does not apply."""
        content = read_json(folder / "generation_config.json", {})
        own = {key: value for key, value in content.items() if value is not None}
        ends = own.get("eos_token_id", [])
        end_ids = (ends,) if isinstance(ends, int) else tuple(ends)
        if not own.get("do_sample", "temperature" in own):
            return cls(0.0, Cutoff(), end_ids)
        cutoff = Cutoff(max(own.get("top_k", 0), 0), float(own.get("top_p", 1)), float(own.get("min_p", 0)))
        return cls(float(own.get("temperature", 1)), cutoff, end_ids)
