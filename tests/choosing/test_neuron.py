import pytest
import torch

from tests.helpers import example, model_source
from ton_pipeline.choosing import activations
from ton_pipeline.choosing.skip_neuron import OPEN, SHUT, SkipNeuron, _gate
from ton_pipeline.engines.generate import GenerateEngine
from ton_pipeline.models.families import auto_class
from ton_pipeline.packed.sequences import Request


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3_text", "gemma4", "olmo2"])
def test_plain_decoding_follows_what_is_written_whatever_the_last_layer(project, tiny, family):
    source = model_source(project, tiny(family))
    prompter = source.prompter
    prompter.config.get_text_config().hidden_size = 128  # a norm after the MLP bounds its output by the width's root
    torch.manual_seed(0)
    model = source.runnable(auto_class(prompter.config).from_config(prompter.config))
    opening, skip = prompter.forcing.opening, prompter.forcing.skip
    questions = [letter * 30 for letter in "abcd"]
    prompts = [prompter.prompt(example(project.root, 0, each, images=0), lambda e, _: e.question) for each in questions]
    starts = skip[: len(opening) + 1], prompter.target(prompter.completion("So", "1"))[: len(opening) + 1]
    optimizer = torch.optim.Adam(model.model.parameters(), 0.002)
    for _ in range(20):  # as after SFT, both starts are likely
        (-torch.cat(model.log_probs(model.model, [(p, ids) for p in prompts for ids in starts])).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.model.requires_grad_(False)
    last, hidden_NH = (
        activations.last_layer(model, opening),
        activations.at_decision(model, prompts, opening, print).hidden_NH,
    )
    rows = [(prompt, skip) for prompt in prompts]
    neuron = SkipNeuron(
        last, skip[len(opening)], hidden_NH, activations.elsewhere(model, rows, opening, with_prompts=False)
    )
    for signs in ([1, -1, -1, 1], [-1, 1, 1, -1]):
        neuron.write(2 * torch.tensor(signs).double())
        chosen = GenerateEngine(model.model, prompter).generate(
            [Request(p, 0, opening) for p in prompts], len(opening) + 1, 0
        )
        assert [each.ids[-1] == skip[len(opening)] for each in chosen] == [sign > 0 for sign in signs]


@pytest.mark.parametrize("seed", range(10))
def test_the_gate_converges_on_positions_in_tight_clusters(seed):
    """Each token makes a cluster, and there Newton's method with whole steps does not settle."""
    draws = torch.Generator().manual_seed(seed)
    centres = torch.randn(100, 1, 32, generator=draws).double() + 1
    deciding, *others = centres + 0.05 * torch.randn(100, 20, 32, generator=draws)
    gate = _gate(deciding, negatives := torch.cat(others))
    assert (deciding @ gate).mean() == pytest.approx(OPEN, abs=0.5)
    assert (negatives @ gate).max() < SHUT + 1
