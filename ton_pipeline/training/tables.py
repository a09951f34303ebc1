"""The tables that training writes."""

from pathlib import Path

from ton_pipeline.project import Project
from ton_pipeline.runtime.store.tables import FLAG, INT, REAL, TEXT, Table

_METRICS = "loss reward kl skip_rate mean_tokens accuracy format_rate truncated_rate flat_group_rate"
TIMINGS = Table("timings", {"step": INT, "seconds": REAL}, incidental=True)
STEPS: Table = Table(
    "steps",
    {"step": INT, **dict.fromkeys(_METRICS.split(), REAL)},
    name="training_steps",
    description="One row for each optimizer step of SFT and GRPO.",
    labels=["experiment", "arm", "seed", "stage"],
    select=lambda artifact: f"FROM {STEPS.scan(artifact)} JOIN {TIMINGS.scan(artifact)} USING (step) ORDER BY step",
    added={"seconds": REAL},
)
_VALIDATED = ("utility", "accuracy", "skip_rate", "mean_tokens", "format_rate")
VALIDATIONS = Table(
    "validations",
    {"step": INT, "n": INT, **dict.fromkeys(_VALIDATED, REAL), "kept": FLAG},
    name="validation_steps",
    description="One row for each evaluation on the validation split during SFT and GRPO.",
    labels=STEPS.labels,
)
ROLLOUTS = Table(
    "rollouts",
    {
        "step": INT,
        **dict.fromkeys(("example_id", "mode", "completion"), TEXT),
        "reward": REAL,
        **dict.fromkeys(("skipped", "correct", "format_ok", "truncated"), FLAG),
        "completion_tokens": INT,
    },
    name="rollouts",
    description="Every completion that GRPO sampled.",
)


def tracker_folder(project: Project, asset: str, key: str) -> Path:
    return project.state / "trackers" / asset / key[:12]
