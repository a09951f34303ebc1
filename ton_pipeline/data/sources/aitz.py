"""Android in the Zoo (Zhang et al., 2024), in its raw layout. Each step of an episode is an example."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ton_pipeline.answers.actions import Action, write_action
from ton_pipeline.data.rows import Context, Row
from ton_pipeline.data.settings import Aitz
from ton_pipeline.data.sources.published import published

ADDRESS = "and unpack the archive that https://github.com/IMNearth/CoAT links to"
TYPE, GESTURE = 3, 4
BUTTONS = {5: "back", 6: "home", 7: "enter", 10: "complete", 11: "impossible"}
LONGEST_TAP = 0.04


def read(options: Aitz, context: Context) -> Iterator[Row]:
    root = context.project.path(options.path)
    context.require((root if (root / "test").exists() else root / "train", ADDRESS))
    for part in ("train", "test"):
        for file in sorted(root.glob(f"{part}/*/*/*.json")):
            domain = file.parent.parent.name
            chosen = options.domains is None or domain in options.domains
            if chosen or part == "test":
                with published(file) as steps:
                    yield from _episode(file, steps, part if chosen else domain, options.history)


def action_of(step: dict[str, Any]) -> Action | None:
    """The data's points are [y, x]. A scroll is named after the way that the finger moves."""
    kind = step["result_action_type"]
    if kind == TYPE:
        return Action("type", text=step["result_action_text"])
    if kind != GESTURE:
        return Action(BUTTONS[kind]) if kind in BUTTONS else None
    touch, lift = (
        json.loads(point) if isinstance(point, str) else point
        for point in (step["result_touch_yx"], step["result_lift_yx"])
    )
    down, right = lift[0] - touch[0], lift[1] - touch[1]
    if math.hypot(down, right) <= LONGEST_TAP:
        return Action("click", point=(touch[1], touch[0]))
    if abs(down) >= 0.9 * abs(right):
        return Action("scroll", direction="down" if down > 0 else "up")
    return Action("scroll", direction="right" if right > 0 else "left")


def _episode(file: Path, steps: list[dict[str, Any]], split: str, history: int) -> Iterator[Row]:
    done: list[str] = []
    for step in sorted(steps, key=lambda step: step["step_id"]):
        action, shown = action_of(step), done[max(0, len(done) - history) :]
        earlier = ["Your last actions:", *shown] if shown else []
        yield Row(
            [file.with_name(Path(step["image_path"]).name)],
            "\n".join(
                [f"You operate an Android phone. The task: {step['instruction']}", *earlier, "What is the next action?"]
            ),
            write_action(action) if action else "",
            step["coat_action_think"],
            split,
            {
                "domain": file.parent.parent.name,
                "episode": file.stem,  # the bare id can overflow a 64-bit integer
                "episode_step": step["step_id"],
                "episode_length": step["episode_length"],
                "action_type": action and action.type,
            },
            group=file.stem,
            where=f"{file.name} step {step['step_id']}",
            problem=None if action else f"the action type {step['result_action_type']} is not one of AITZ's",
        )
        # In words, because a point would be in 0 to 1 whatever coordinates the model writes.
        done.append(f"{len(done) + 1}. {step['coat_action_desc']}")
