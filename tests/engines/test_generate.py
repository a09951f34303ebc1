"""The engine on transformers' `generate`."""

from tests.helpers import example, model_source
from ton_pipeline.answers.prompts import think_prompt
from ton_pipeline.engines.factory import local_engine
from ton_pipeline.engines.generate import GenerateEngine
from ton_pipeline.packed.sequences import Cutoff, Request


def test_each_request_draws_from_its_own_seed_within_its_own_cutoff(project, tiny):
    source = model_source(project, tiny("llama"))
    prompt = source.prompter.prompt(example(project.root, 0, images=0), think_prompt)
    cutoffs = [Cutoff(), Cutoff(), Cutoff(top_k=1), Cutoff(top_p=0.5), Cutoff(min_p=0.3)]
    requests = [Request(prompt, seed, (50, 51), cutoff=cutoff) for seed, cutoff in enumerate(cutoffs)]
    engine = GenerateEngine(source.load(), source.prompter)

    def ids(engine, requests, temperature=0.8):
        return [each.ids for each in engine.generate(requests, 12, temperature)]

    drawn = ids(engine, requests)
    assert len(set(drawn)) == 5
    assert drawn == ids(engine, requests[::-1])[::-1] == ids(local_engine(source), requests)
    assert drawn[2] == ids(engine, requests[:1], 0)[0]
