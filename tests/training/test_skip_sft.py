"""The second phase of SFT teaches the skip, and leaves the thoughts as they were."""

import pytest
import torch
from torch.distributions import Bernoulli

from tests.helpers import (
    PreemptedError,
    artifact,
    job_of,
    run,
    sql,
    stop_after,
    tiny_experiment,
    write_experiment,
)
from ton_pipeline.project import Project
from ton_pipeline.stages.inputs import model_of, training_run_of
from ton_pipeline.stages.sft import corpus_of
from ton_pipeline.training.losses import binary_kl, skip_loss

STAGES = ["dataset", "thoughts", "corpus", "sft", "skip_sft"]


def test_a_thoughts_first_word_is_held_to_its_old_share_whatever_the_chance_of_a_skip():
    logits = torch.tensor([1.0, 2.0, 0.0], requires_grad=True)  # of a skip, the thought's word and another word
    optimizer = torch.optim.SGD([logits], 0.5)
    for _ in range(300):
        optimizer.zero_grad()
        skip, thought, _ = logits.log_softmax(0)[:, None]
        skip_loss(skip, thought, torch.tensor([0.3]).log(), 0, 0.5, 4).backward()
        optimizer.step()
    assert logits[0].item() == pytest.approx(1, abs=1e-3)
    assert logits[1:].softmax(0)[0].item() == pytest.approx(0.3, abs=1e-3)


def test_every_token_of_the_thought_that_has_drifted_is_pulled_back_its_opening_tag_too():
    thought = torch.full((6,), -1.0, requires_grad=True)
    skip_loss(torch.full((4,), -5.0), thought, torch.full((6,), -0.01), 3, 0.5, 1).backward()
    assert (thought.grad < 0).all()


def test_the_kl_term_is_that_of_two_outcomes_and_its_gradient_is_bounded():
    logits, reference = torch.tensor([-30.0, 0.0, 2.0], requires_grad=True), torch.tensor([0.99, 0.5, 0.3])
    kl = binary_kl(torch.nn.functional.logsigmoid(logits), reference.log())
    expected = torch.distributions.kl_divergence(Bernoulli(reference), Bernoulli(logits=logits))
    assert kl.tolist() == pytest.approx(expected.tolist(), rel=1e-4, abs=1e-6)
    kl.sum().backward()
    assert logits.grad.tolist() == pytest.approx((logits.sigmoid() - reference).tolist(), abs=1e-5)


def log_probs(project, checkpoint):
    """Of each training thought and skip, after its first token. `sft` is before, and `model` after."""
    job = job_of(project, "skip_sft")
    targets = corpus_of(job, training_run_of(job)).targets
    source = model_of(job_of(project, "skip_sft" if checkpoint == "sft" else "gains"))
    model, deciding = source.runnable(source.load(checkpoint), checkpoint), len(source.prompter.forcing.opening)
    with torch.no_grad():
        thoughts = model.log_probs(model.model, [(each.prompt, each.ids) for each in targets])
        skips = model.log_probs(model.model, [(each.prompt, each.skip_ids) for each in targets])
    return torch.cat([each[deciding + 1 :] for each in thoughts]), torch.cat([each[deciding + 1 :] for each in skips])


def test_the_skip_is_learned_and_the_kl_term_holds_the_thoughts(project, tiny):
    experiment = tiny_experiment(project, tiny("smolvlm"), choice={}, grpo=None)
    experiment["sft"] |= {"steps": 20, "learning_rate": 0.01}
    drift = {}
    for beta in (0, 4):
        write_experiment(project, experiment | {"skip_sft": {"steps": 20, "learning_rate": 0.005, "beta": beta}})
        run(project, stages=STAGES)
        (thoughts, skips), (later_thoughts, later_skips) = log_probs(project, "sft"), log_probs(project, "model")
        assert later_skips.mean() > skips.mean() + 0.1
        drift[beta] = binary_kl(later_thoughts, thoughts).mean()
    assert drift[4] < drift[0] / 2
    first, last = sql(
        project, "select arg_min(kl, step), arg_max(kl, step) from training_steps where stage = 'skip_sft'"
    )[0]
    assert first == pytest.approx(0, abs=1e-6)
    assert last > 1e-6


@pytest.mark.parametrize("family", ["smolvlm", "olmo2"])
def test_an_interrupted_run_ends_with_the_weights_of_an_unbroken_one(tmp_path, tiny, family):
    contents = []
    for interrupted in (False, True):
        project = Project(tmp_path / str(interrupted))
        experiment = tiny_experiment(project, tiny(family), choice={}, grpo=None, skip_sft={"steps": 4})
        if family == "olmo2":  # it has no fast path, and reads only text
            table = project.root / "data/t.csv"
            lines = [line.split(",", 1) for line in table.read_text().splitlines()]
            table.write_text("\n".join(rest.replace("How", f"{image} How") for image, rest in lines))
        write_experiment(project, experiment | {"execution": {"checkpoint_seconds": 0}})
        if interrupted:
            with pytest.raises(PreemptedError):
                run(project, stages=STAGES, events=stop_after(2))
        run(project, stages=STAGES, events=(events := []))
        assert any("after step 2" in event.text for event in events) == interrupted
        contents.append((artifact(project, "skip_sft").folder / "model/adapter_model.safetensors").read_bytes())
    assert contents[0] == contents[1]
