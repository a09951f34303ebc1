"""One scripted step as one rank of several. The first saves the loss and the gradients."""

import sys
from pathlib import Path

import torch
from accelerate import PartialState

from tests.training.test_equals_stock_trl import GROUPS, TUNINGS, grpo_step, sft_step
from ton_pipeline.project import Project
from ton_pipeline.training import ranks

# The second rank gets only groups with no reward spread.
UNEVEN = [GROUPS[0], GROUPS[2], GROUPS[1], GROUPS[1]]


def steps(project, model, sharded=False):
    tunings = ["full", "vision"] if sharded else TUNINGS
    options = {"ours": True, "groups": UNEVEN, "prompts_per_pass": 1, "sharded": sharded}
    results = {
        f"{t} {beta}": grpo_step(project, model, TUNINGS[t], beta, **options) for t in tunings for beta in (0, 0.04)
    }
    return results | {f"{t} sft": sft_step(project, model, TUNINGS[t], 1, ours=True, sharded=sharded) for t in tunings}


if __name__ == "__main__":
    folder, model = map(Path, sys.argv[1:])
    PartialState(cpu=not torch.cuda.is_available())
    (own := folder / str(ranks.own())).mkdir()
    found = {"ddp": steps(Project(own), model), "fsdp": steps(Project(own), model, sharded=True)}
    if ranks.own() == 0:
        torch.save(found, folder / "found.pt")
