"""Whether a model already thinks, as the planner knows it."""

import re
from pathlib import Path

from ton_pipeline.models.pinned_facts import pin_fact, pinned_fact, template_sources
from ton_pipeline.project import Project
from ton_pipeline.runtime.experiment.settings import Image, Settings

THINKING_WORDS = "think|thought|reason"
"""Switches, tags and a reply's field for its thought are all named with one of these."""
INFERRED = "inferred"
"""The answer for a template that shows it less plainly than Qwen's. Stages then record it as `prompt.thinks`."""


def already_thinks(project: Project, arm: Settings) -> bool:
    """By `prompt.thinks`, or else by the chat template. Until that has been read, the answer is no."""
    return bool(pinned_thinking(project, arm.model, arm.revision)) if arm.prompt.thinks is None else arm.prompt.thinks


def pinned_thinking(project: Project, model: str, revision: str | None) -> bool | None:
    """What the chat template shows. None until `pin_thinking` has looked at this version of the model."""
    answer = pinned_fact(project, "thinks", model, revision)
    return None if answer is None else answer != "no"


def pin_thinking(project: Project, arm: Settings) -> None:
    """Reads the model's chat template, and refuses one whose thoughts cannot be handled."""

    def look(folder: Path) -> str:
        if not re.search(THINKING_WORDS.encode(), template_sources(folder), re.IGNORECASE):
            return "no"
        from ton_pipeline.models.prompter import Prompter  # it takes seconds to load torch and transformers

        chat = Prompter(folder, Image(), remote_code=arm.trust_remote_code).chat
        is_stated = "enable_thinking" in chat.switch.off if chat.switch.off else bool(chat.block.prefill)
        if not chat.block.native:
            return "no"
        return "yes" if is_stated and chat.block.opening.endswith("\n") else INFERRED

    if arm.prompt.thinks is None:
        pin_fact(project, "thinks", arm, look)
