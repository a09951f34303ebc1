import pytest
import torch

from tests.helpers import example, model_source
from ton_pipeline.answers.prompts import think_prompt
from ton_pipeline.choosing import activations
from ton_pipeline.choosing.slot import Slot
from ton_pipeline.choosing.stop_neuron import write_stop
from ton_pipeline.choosing.stop_probe import StopProbe
from ton_pipeline.models.families import auto_class
from ton_pipeline.models.paragraphs import paragraphs_of


@pytest.mark.parametrize("family", ["qwen3_vl_thinking", "qwen3_5", "gemma3_text", "gemma4", "olmo2"])
def test_it_closes_the_block_above_its_threshold_and_adds_nothing_below(project, tiny, family):
    source = model_source(project, tiny(family))
    prompter = source.prompter
    if not prompter.sees or family == "gemma4":  # a norm after the MLP bounds its output by the width's root
        prompter.config.get_text_config().hidden_size = 512
    torch.manual_seed(0)
    model = source.runnable(auto_class(prompter.config).from_config(prompter.config).eval().requires_grad_(False))
    prompt = prompter.prompt(example(project.root, 0, images=int(prompter.sees)), think_prompt)
    closing, ending = paragraphs_of(prompter).closing, paragraphs_of(prompter).ending
    thoughts = [(prompt, prompter.encode(letter * 20) + ending) for letter in "abcdefgh"]
    last = activations.last_layer(model, ending)
    hidden_TH = activations.at_positions(model, thoughts, [[len(ids)] for _, ids in thoughts], last.entry)

    def closing_log_probs():
        rows = [(prompt, (*ids, closing)) for _, ids in thoughts]
        return torch.stack([own[-1] for own in model.log_probs(model.model, rows, temperature=0.005)])

    score_T = torch.tensor([0.0, 0.7, 1.3, 9.0] * 2).double()
    inverse_HT = torch.linalg.pinv(last.before(hidden_TH).double())
    slot = Slot(last, hidden_TH)
    slot.silence()
    before_T = closing_log_probs()
    write_stop(slot, last, StopProbe(inverse_HT @ score_T, inverse_HT.sum(1), 0, [], 0), 1.0, closing, hidden_TH)
    after_T = closing_log_probs()
    assert (after_T.exp() > 0.99).tolist() == (score_T > 1).tolist()
    assert torch.equal(after_T[score_T < 1], before_T[score_T < 1])
