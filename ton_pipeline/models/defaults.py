"""The keys whose defaults depend on the model's own files: `prompt.date`, `prompt.thinks` and `image.enforced`.

They stay unset wherever they would change nothing, so that they make nothing stale there.
"""

import datetime
import functools
from pathlib import Path

from ton_pipeline.models.pinned_facts import pin_fact, pinned_fact, template_sources
from ton_pipeline.models.thinking import INFERRED
from ton_pipeline.project import Project
from ton_pipeline.runtime.experiment.settings import ImageLimit, Settings
from ton_pipeline.runtime.params import edited
from ton_pipeline.runtime.store.files import read_json

CLOCK = "strftime_now"
"""The function by which a chat template reads today's date."""
ALWAYS_OBEY_MAX_PIXELS = ("idefics3", "smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_5")


def pin_defaults(project: Project, arm: Settings) -> None:
    """Looks at the model's files once. It refuses an image limit that the model cannot obey."""
    pin_fact(project, "date", arm, _first_date)
    for limit, fact in _written_limits(arm).items():
        pin_fact(project, fact, arm, functools.partial(_needs_enforcing, arm, limit))


def with_defaults(project: Project, arm: Settings) -> Settings:
    fact = functools.partial(pinned_fact, project, model=arm.model, revision=arm.revision)
    if arm.prompt.date is None and (date := fact("date")):
        arm = edited(arm, {"prompt.date": datetime.date.fromisoformat(date)})
    if arm.prompt.thinks is None and fact("thinks") == INFERRED:
        arm = edited(arm, {"prompt.thinks": True})
    if enforced := [limit for limit, name in _written_limits(arm).items() if fact(name) == "yes"]:
        arm = edited(arm, {"image.enforced": sorted({*enforced, *(arm.image.enforced or ())})})
    return arm


def _first_date(folder: Path) -> str:
    """Today, for a template that writes the date. Experiments on one model share it, and so can share their work."""
    return datetime.date.today().isoformat() if CLOCK.encode() in template_sources(folder) else ""


def _written_limits(arm: Settings) -> dict[ImageLimit, str]:
    """The limits that the experiment's file sets, each with the name of its fact."""
    limits: tuple[ImageLimit, ...] = ("min_pixels", "max_pixels")
    sizes = f"{arm.image.min_pixels}-{arm.image.max_pixels}"
    return {limit: f"enforces {limit} of {sizes}" for limit in limits if limit in arm.image.model_fields_set}


def _needs_enforcing(arm: Settings, limit: ImageLimit, folder: Path) -> str:
    config = read_json(folder / "config.json", {})
    if "vision_config" not in config or (limit == "max_pixels" and config["model_type"] in ALWAYS_OBEY_MAX_PIXELS):
        return "no"
    from ton_pipeline.models.prompter import Prompter  # it takes seconds to load torch and transformers

    usual, enforced = (
        Prompter(folder, edited(arm.image, {"enforced": limits}), remote_code=arm.trust_remote_code, thinks=False)
        for limits in (None, [limit])
    )
    return "no" if usual.image_options == enforced.image_options else "yes"
