"""A few steps of each stage, from which the whole run is projected."""

import math
from dataclasses import replace

from ton_pipeline.example import Example
from ton_pipeline.runtime.params import edited
from ton_pipeline.runtime.plan import Node
from ton_pipeline.stages.dataset import DatasetParams

TRAINING_ROWS, HELD_OUT_ROWS = 32, 8
DISAGREEMENT = 0.1
"""The share of examples on which two models are taken to differ."""


def shortened(nodes: list[Node], examples: list[Example]) -> dict[Node, Node]:
    """The trial's node for each of an experiment's. `examples` are the whole dataset's."""
    footprints = (node.stage.footprint(node.params) for node in nodes)
    training = max([TRAINING_ROWS, *(each.prompts for each in footprints if each and each.steps and each.completions)])
    limits = {example.split: training if example.split == "train" else HELD_OUT_ROWS for example in examples}
    small: dict[Node, Node] = {}
    for node in nodes:
        params = edited(node.params, node.stage.trial_edits(node.params))
        if isinstance(params, DatasetParams):
            common = edited(params.dataset.common, {"limit": limits, "max_rejected": 1})
            params = edited(params, {"dataset": replace(params.dataset, common=common)})
        small[node] = replace(node, params=params, parents={name: small[each] for name, each in node.parents.items()})
    return small


def resolvable_margin(images: int) -> float:
    """Half the 95% interval of a paired difference in accuracy, with each image as one observation."""
    return 1.96 * math.sqrt(DISAGREEMENT / images)
