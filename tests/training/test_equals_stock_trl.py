"""On the same rollouts, the fast path gives stock TRL's loss and gradients."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

from tests.helpers import SKIP, example, model_source
from tests.tiny_models import FAMILIES, TEXT_FAMILIES
from ton_pipeline.answers.prompts import think_prompt
from ton_pipeline.answers.scoring import Scorer
from ton_pipeline.bench.scripted import _ScriptedEngine, scripted_trainer
from ton_pipeline.packed import attention, backends, head
from ton_pipeline.packed.backends.cuda.backend import EmulatedCudaBackend
from ton_pipeline.training import loop, ranks
from ton_pipeline.training.grpo.groups import GroupRewards, RolloutLog, Task
from ton_pipeline.training.grpo.run import grpo_config
from ton_pipeline.training.grpo.settings import Grpo
from ton_pipeline.training.settings import Sft, Tuning
from ton_pipeline.training.sft.run import sft_config
from ton_pipeline.training.sft.stock import stock_sft_trainer
from ton_pipeline.training.sft.trainer import PackedSftTrainer
from ton_pipeline.training.weights import shard, trainable_model

TOLERANCE = 1e-4
"""Of the gradient's norm."""
TUNINGS = {"lora": Tuning(rank=4), "full": Tuning(method="full"), "vision": Tuning(method="full", vision=True)}
RIGHT, WRONG = f"{SKIP}<answer>3</answer>", f"{SKIP}<answer>4</answer>"
GROUPS = [
    [RIGHT, RIGHT, WRONG, "<think>Two and one.</think><answer>3</answer>"],
    [RIGHT, RIGHT, RIGHT, "<think>All three.</think><answer>3</answer>"],  # no reward spread
    ["3", "<think>Two and two make four.</think><answer>4</answer>", "<think>Two and", RIGHT],
    [WRONG, RIGHT, "<think>One.</think>", WRONG],
]


class Gradients(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.named = {name: ranks.whole(p.grad).clone() for name, p in model.named_parameters() if p.grad is not None}


def disturb(model):
    """Moves the policy off its reference. A new adapter is zero, which would leave half its gradients zero too."""
    generator = torch.Generator().manual_seed(1)
    for weight in model.parameters():
        if weight.requires_grad:
            noise = 0.002 * torch.randn(weight.shape, generator=generator).to(weight.device)
            weight.data += ranks.placed_like(noise, weight)


def one_step(trainer):
    disturb(trainer.model)
    trainer.add_callback(gradients := Gradients())
    return trainer.train().training_loss, gradients.named


def assert_same(ours, stock):
    assert ours[0] == pytest.approx(stock[0], rel=TOLERANCE, abs=1e-6)
    assert ours[1].keys() == stock[1].keys()
    norm = torch.stack([grad.norm() for grad in stock[1].values()]).norm()
    error = torch.stack([(ours[1][name] - grad).norm() for name, grad in stock[1].items()]).norm()
    assert norm > 1e-3
    assert error < TOLERANCE * norm


def tasks(source, folder, images=1):
    images *= source.prompter.sees
    sizes = [(56, 56), (112, 56), (56, 112), (56, 56)]
    examples = [example(folder, i, "How many" + " red" * i + "?", size=s, images=images) for i, s in enumerate(sizes)]
    return [Task(each, source.prompter.prompt(each, think_prompt)) for each in examples]


def arguments(project, sharded):
    shared = loop.arguments(project.root / "out", 0, "float32", sharded=sharded)
    return shared | {"activation_checkpointing": True, "max_grad_norm": 0}


def grpo_step(
    project, folder, tuning, beta, *, ours, groups=GROUPS, images=1, max_pixels=12544, sharded=False, **options
):
    source = model_source(project, folder, max_pixels)
    options = {"steps": 1, "prompts_per_step": len(groups), "prompts_per_pass": 2, "temperature": 0.8} | options
    settings = Grpo(generations=4, beta=beta, learning_rate=1e-3, max_tokens=500, **options)
    completions = [source.prompter.target(text) for group in groups for text in group]
    rewards, args = (
        GroupRewards(settings, Scorer(project), source.prompter, RolloutLog([])),
        grpo_config(settings, arguments(project, sharded)),
    )
    model, work = trainable_model(source, "base", tuning, 0), tasks(source, project.root, images)[: len(groups)]
    result = one_step(
        scripted_trainer(model, source, tuning, work, completions, args, rewards, ours=ours, sharded=sharded)
    )
    rewards.log.end_step(1)
    assert [row["completion"].strip() for row in rewards.log.records] == [text for group in groups for text in group]
    return result


@pytest.mark.parametrize("beta", [0, 0.04])
@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize("family", FAMILIES)
def test_grpo(project, tiny, family, tuning, beta):
    assert_same(*(grpo_step(project, tiny(family), TUNINGS[tuning], beta, ours=ours) for ours in (True, False)))


@pytest.mark.parametrize(("family", "tuning"), [*((family, "vision") for family in FAMILIES), ("smolvlm", "lora")])
def test_grpo_with_long_branches_a_chunked_head_and_two_images(project, tiny, family, tuning, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK_TOKENS", 20)
    monkeypatch.setattr(head, "LOGITS", 4000)
    options = {"images": 2, "scale_rewards": False, "skip_bonus": 0.2}
    assert_same(
        *(grpo_step(project, tiny(family), TUNINGS[tuning], 0.04, ours=ours, **options) for ours in (True, False))
    )


@pytest.mark.parametrize(
    ("family", "tuning"), [*zip(TEXT_FAMILIES, ["lora", "full"], strict=True), ("qwen2_5_vl", "lora")]
)
def test_grpo_on_text_alone(project, tiny, family, tuning):
    assert_same(*(grpo_step(project, tiny(family), TUNINGS[tuning], 0.04, ours=o, images=0) for o in (True, False)))


@pytest.mark.parametrize("trl", [{"loss_type": "dr_grpo"}, {"use_bias_correction_kl": True}], ids=str)
def test_grpo_with_trls_other_losses(project, tiny, trl):
    assert_same(*(grpo_step(project, tiny("smolvlm"), TUNINGS["lora"], 0.5, ours=o, trl=trl) for o in (True, False)))


@pytest.mark.parametrize("family", FAMILIES)
def test_grpo_with_one_call_of_a_variable_length_kernel(project, tiny, family, monkeypatch):
    monkeypatch.setattr(backends, "backend_for", lambda device: EmulatedCudaBackend)
    monkeypatch.delattr(attention, "_Blocks")
    assert_same(*(grpo_step(project, tiny(family), TUNINGS["vision"], 0.04, ours=o, images=2) for o in (True, False)))


def test_a_second_step_on_a_batch_is_clipped_as_by_trl(project, tiny):
    def second_step(ours, high):
        trl = {"num_iterations": 2, "epsilon": 0.02, "epsilon_high": high, "adam_epsilon": 1e-3}
        return grpo_step(project, tiny("llama"), TUNINGS["lora"], 0.04, ours=ours, steps=2, trl=trl)

    assert_same(ours := second_step(True, 0.01), second_step(False, 0.01))
    with pytest.raises(AssertionError):
        assert_same(ours, second_step(True, 0.3))


def test_a_pass_of_groups_without_spread_adds_nothing(project, tiny):
    steps = (
        grpo_step(project, tiny("qwen2_5_vl"), TUNINGS["lora"], 0, ours=o, prompts_per_pass=1) for o in (True, False)
    )
    assert_same(*steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tuning", "beta"), [("lora", 0), pytest.param("lora", 0.04, marks=pytest.mark.ci), ("full", 0), ("full", 0.04)]
)
def test_grpo_on_the_real_smolvlm(project, tuning, beta):
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*.json", "*.safetensors"]))
    options = {"groups": GROUPS[:2], "max_pixels": 128**2}
    assert_same(*(grpo_step(project, folder, TUNINGS[tuning], beta, ours=ours, **options) for ours in (True, False)))


def sft_step(project, folder, tuning, per_pass, *, ours, sharded=False):
    source = model_source(project, folder)
    pairs = zip(tasks(source, project.root), GROUPS, strict=True)
    rows = [(task.prompt, source.prompter.target(group[3])) for task, group in pairs]
    args = sft_config(Sft(batch_size=4, examples_per_pass=per_pass, learning_rate=1e-3), 1, arguments(project, sharded))
    model = trainable_model(source, "base", tuning, 0)
    if not ours:
        return one_step(stock_sft_trainer(model, source.prompter, rows, [0, 1, 2, 3], args))
    fast = source.packed(model, train_vision=tuning.vision)
    if sharded:
        shard(fast)
    return one_step(PackedSftTrainer(model, fast, source.prompter, rows, [0, 1, 2, 3], args))


@pytest.mark.parametrize("tuning", ["lora", "vision"])
@pytest.mark.parametrize("family", FAMILIES)
def test_sft(project, tiny, family, tuning):
    """For Qwen models stock TRL averages the passes' means, so it gives the step's mean only in one pass."""
    ours = sft_step(project, tiny(family), TUNINGS[tuning], 2, ours=True)
    assert_same(ours, sft_step(project, tiny(family), TUNINGS[tuning], 4, ours=False))


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_sft_on_text_alone(project, tiny, family):
    assert_same(*(sft_step(project, tiny(family), TUNINGS["lora"], 2, ours=ours) for ours in (True, False)))


def test_the_importance_correction_weighs_a_long_thought_as_it_does_a_skip(project, tiny, monkeypatch):
    """The engine finds every token 0.003 more likely than the trainer does. Summed, that would be 0.96 against 0.30."""
    groups, generate = [[RIGHT, f"<think>{'a' * 400}</think><answer>4</answer>"] * 2], _ScriptedEngine.generate
    options = {"ours": True, "groups": groups, "temperature": 1}
    loss, exact = grpo_step(project, tiny("smolvlm"), TUNINGS["lora"], 0, **options)

    def a_little_off(self, *arguments):
        generations = generate(self, *arguments)
        scored = [(r.prompt, g.ids) for r, g in zip(arguments[0], generations, strict=True)]
        log_probs = self.engine.model.log_probs(self.engine.model.model, scored)
        return [replace(g, log_probs=tuple((p + 0.003).tolist())) for g, p in zip(generations, log_probs, strict=True)]

    monkeypatch.setattr(_ScriptedEngine, "generate", a_little_off)
    corrected = grpo_step(project, tiny("smolvlm"), TUNINGS["lora"], 0, **options)
    assert_same(corrected, (loss, {name: grad * math.exp(-0.003) for name, grad in exact.items()}))
