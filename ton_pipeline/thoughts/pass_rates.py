"""How often the base model is right when it is asked for the answer alone."""

from statistics import fmean

from ton_pipeline.answers.prompts import direct_prompt
from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.engines.completions import prompt_key
from ton_pipeline.engines.factory import RequestLimits
from ton_pipeline.engines.shards import ShardedRunner
from ton_pipeline.example import Example
from ton_pipeline.hashing import digest, seed_of
from ton_pipeline.models.context import answer_tokens
from ton_pipeline.models.forcing import Unthinking
from ton_pipeline.models.loading import ModelSource
from ton_pipeline.packed.sequences import Engine, Prompt, Request
from ton_pipeline.runtime.params import edited


def pass_rates(
    runner: ShardedRunner, examples: list[Example], scorer: Scorer, samples: int, shard: int
) -> dict[str, float]:
    """The share of right samples for each example, by its id."""
    source, prompter = runner.source, runner.source.prompter
    examples = sorted(examples, key=lambda example: example.images)
    length = answer_tokens(prompter, examples)

    def sample(engine: Engine, source: ModelSource, tasks: list[tuple[str, Prompt]]) -> list[list[str]]:
        requests = [Request(prompt, seed_of(name, n)) for name, prompt in tasks for n in range(samples)]
        replies = Unthinking(engine, source.prompter).generate(requests, length, 1)
        texts = ["" if reply.truncated else source.prompter.decode(reply.ids) for reply in replies]
        return [texts[start : start + samples] for start in range(0, len(texts), samples)]

    prompts = {example.example_id: prompter.prompt(example, direct_prompt) for example in examples}
    keys = {name: digest(name, prompt_key(prompt)) for name, prompt in prompts.items()}
    tasks = {keys[name]: (name, p) for name, p in prompts.items() if len(p.ids) + length <= prompter.context}
    unscored = edited(source.params, {"code": {}})  # a changed scorer grades the same samples again
    cache = source.project.cache / "pass_rates" / digest(unscored.keyed(), length)
    start = runner.engine_at("base", RequestLimits.of(prompts.values(), length + len(prompter.no_thought)))
    replies = runner.run("examples", cache, tasks, start, sample, shard)

    def rate(example: Example) -> float:
        frame, texts = prompts[example.example_id].frame, replies.get(keys[example.example_id], [""])
        matches = (scorer.score(example.kind, text, example.answer, frame, example.question)[1] for text in texts)
        return fmean(match.correct for match in matches)

    return {example.example_id: rate(example) for example in examples}
