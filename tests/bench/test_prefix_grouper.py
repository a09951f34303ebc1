"""The peer in `ton bench` must do the same work as the fast path."""

import torch

from tests.helpers import example, model_source
from ton_pipeline.answers.prompts import think_prompt
from ton_pipeline.bench.prefix_grouper import grouped_log_probs


def test_it_gives_the_fast_paths_log_probabilities(project, tiny):
    source = model_source(project, tiny("smolvlm"))
    prompt = source.prompter.prompt(example(project.root, 0), think_prompt)
    completions, model = [source.prompter.target(text) for text in ("One and two.", "3", "One, then")], source.load()
    ours = source.packed(model).log_probs(model, [(prompt, ids) for ids in completions])
    torch.testing.assert_close(grouped_log_probs(source.load(), source.prompter, prompt, completions), ours)
