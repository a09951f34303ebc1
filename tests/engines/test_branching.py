import pytest

from tests.helpers import example, model_source
from ton_pipeline.answers.prompts import think_prompt
from ton_pipeline.engines.branching import continuations, generate_with_branches
from ton_pipeline.engines.factory import local_engine
from ton_pipeline.engines.generate import GenerateEngine
from ton_pipeline.packed.sequences import Branching, Request


@pytest.mark.parametrize("family", ["qwen3_vl_thinking", "smollm3"])
def test_one_pass_gives_what_a_second_round_of_requests_gives(project, tiny, family):
    source = model_source(project, tiny(family))
    prompter, engines = source.prompter, [local_engine(source), GenerateEngine(source.load().eval(), source.prompter)]
    rows = [example(project.root, n, "How many?" * (n + 1), images=int(prompter.sees)) for n in range(2)]
    prompts = [prompter.prompt(row, think_prompt) for row in rows]
    branching = Branching(lambda ids: len(ids) % 5 == 0, prompter.encode("so"), 8, frozenset(range(0, 250, 3)))
    requests = [Request(prompts[0], 1, branching=branching), Request(prompts[1], 2, branching=branching)]
    requests.append(Request(prompts[1], 3))
    fast, plain = (generate_with_branches(engine, requests, 12, 0.8) for engine in engines)
    assert [(each.ids, each.branches) for each in fast] == [(each.ids, each.branches) for each in plain]
    assert [[at for at, _ in each.branches] for each in fast] == [[0, 5, 10], [0, 5, 10], []]
    assert len({len(ids) for each in fast for _, ids in each.branches}) > 1

    begun = [
        Request(prompt, forced=each.ids[:length]) for prompt, each, length in zip(prompts, fast, (3, 9), strict=False)
    ]
    assert continuations(engines[0], begun, 5, 0) == continuations(engines[1], begun, 5, 0)
