"""The corpus as token ids."""

from dataclasses import dataclass

from ton_pipeline.answers.completion import SKIP
from ton_pipeline.answers.scoring import answer_in_frame
from ton_pipeline.errors import TonError
from ton_pipeline.packed.sequences import Ids, Prompt
from ton_pipeline.runtime.store.tables import Record
from ton_pipeline.training.run import TrainingRun


@dataclass(frozen=True)
class Target:
    """What SFT teaches for one example."""

    example_id: str
    prompt: Prompt
    ids: Ids
    skip_ids: Ids
    """The same answer after a blank think block."""
    dropped: bool


@dataclass(frozen=True)
class Corpus:
    targets: list[Target]
    rejects: list[Record]
    """The examples that are too long."""


def tokenize(run: TrainingRun, records: list[Record], style: str, max_tokens: int) -> Corpus:
    """`style` is how a model that already thinks gives its answers."""
    prompter, examples = run.source.prompter, {example.example_id: example for example in run.examples}
    limit, targets, rejects = min(max_tokens, prompter.context), [], []
    for record in records:
        example = examples[record["example_id"]]
        prompt = prompter.prompt(example, run.wording)
        answer = answer_in_frame(example.kind, example.answer, prompt.frame)
        prompter.refuse_control_tokens(f"{record['thought']} {answer}", example)
        ids = prompter.target(prompter.completion(record["thought"], answer, style))
        if (length := len(prompt.ids) + len(ids)) > limit:
            rejects.append({"source_row": example.example_id, "reason": f"{length} tokens, over the limit of {limit}"})
        else:
            skip_ids = prompter.target(prompter.completion(SKIP, answer, style))
            targets.append(Target(example.example_id, prompt, ids, skip_ids, record["dropped"]))
    if rejects:
        message = (
            f"{len(rejects)} of {len(records)} examples are over {limit} tokens and stay out of SFT, "
            "which tilts it towards skips. Raise `sft.max_tokens` or lower `image.max_pixels`."
        )
        if len(rejects) > len(targets):
            raise TonError(message)
        run.warn(message)
    return Corpus(targets, rejects)
