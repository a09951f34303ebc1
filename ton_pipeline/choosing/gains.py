"""Measures what a thought is worth: the model answers each example twice, forced to think and forced to skip."""

from ton_pipeline.answers.prompts import Template
from ton_pipeline.answers.rewards import Reward
from ton_pipeline.choosing.sample import MODES
from ton_pipeline.data.examples import subject_of
from ton_pipeline.engines.completions import Generating
from ton_pipeline.errors import TonError
from ton_pipeline.example import Example
from ton_pipeline.models.context import fitting_prompts
from ton_pipeline.runtime.store.tables import Record


def measure_gains(generating: Generating, examples: list[Example], wording: Template, reward: Reward) -> list[Record]:
    """For each example that fits the model's context, the completion, reward and tokens of both modes."""
    prompts = fitting_prompts(generating.prompter, examples, wording, generating.max_tokens, "evaluate")
    examples = [example for example in examples if example.example_id in prompts]
    if len(set(map(subject_of, examples))) < 2:
        raise TonError(
            "Fitting the choice takes at least two held-out images, or questions in text alone, with golds. "
            "Add rows to the split `validation`, or raise `choice.examples`."
        )
    asked = [dict.fromkeys(MODES, prompts[example.example_id]) for example in examples]
    records = []
    for example, reply in zip(examples, generating.complete(asked), strict=True):
        record: Record = {"example_id": example.example_id}
        for mode in MODES:
            scored = reward(example, reply[mode]["completion"], prompts[example.example_id].frame)
            record |= {
                f"{mode}_completion": reply[mode]["completion"],
                f"{mode}_reward": scored["reward"],
                f"{mode}_correct": scored["correct"],
                f"{mode}_tokens": reply[mode]["completion_tokens"],
            }
        records.append(record)
    return records
