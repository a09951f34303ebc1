"""The gains stage: the model after GRPO answers training examples twice, forced to think and forced to skip."""

from statistics import fmean

from ton_pipeline.answers.rewards import Reward
from ton_pipeline.data.examples import subject_of, training_examples
from ton_pipeline.engines.completions import complete
from ton_pipeline.errors import TonError
from ton_pipeline.hashing import draw
from ton_pipeline.models.context import training_prompts
from ton_pipeline.runtime.job import Job, Metrics
from ton_pipeline.runtime.store.tables import Record
from ton_pipeline.stages.gains import GAINS, MODES, GainsParams
from ton_pipeline.stages.inputs import model_of, scorer_of, wording_of
from ton_pipeline.training.grpo.settings import Grpo


def run(job: Job[GainsParams]) -> Metrics:
    grpo, source = job.params.grpo, model_of(job)
    # Questions on one image stay together, so that they share its prefill.
    examples = sorted(
        training_examples(job),
        key=lambda each: draw("gains", job.params.seed, each.images[0].stem if each.images else each.question),
    )
    examples = examples[: job.params.choice.examples]
    prompts = training_prompts(source.prompter, examples, wording_of(job), grpo.max_tokens)
    sample = [example for example in examples if example.example_id in prompts]
    if len(set(map(subject_of, sample))) < 2:
        raise TonError(
            "Fitting the choice takes at least two training images, or questions in text alone. "
            "Add some, or raise `choice.examples`."
        )
    asked = [dict.fromkeys(MODES, prompts[example.example_id]) for example in sample]
    replies = complete(job, source, "grpo", asked, grpo.max_tokens, job.params.batch_size)
    reward = Reward(Grpo(rewards=grpo.rewards), scorer_of(source, job.params.scoring))
    records = []
    for example, reply in zip(sample, replies, strict=True):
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
    GAINS.write(job.out, records)
    return {
        "examples": len(records),
        **{f"{mode}_accuracy": fmean(record[f"{mode}_correct"] for record in records) for mode in MODES},
        "engine": source.engine,
    }
