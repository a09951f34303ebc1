"""The estimate against the peak of tensors that the allocator reports, over whole optimizer steps."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.helpers import model_source
from ton_pipeline.capacity import memory
from ton_pipeline.gpu_check.speed import extra_bytes
from ton_pipeline.gpu_check.workload import FAMILY, Rollouts, Size, random_model
from ton_pipeline.models import four_bit
from ton_pipeline.models.families import auto_class
from ton_pipeline.models.loading import device
from ton_pipeline.packed.sequences import Prompt
from ton_pipeline.training.optimizer import KahanAdamW


def size(vocabulary, hidden, intermediate, layers, grid):
    text = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": intermediate}
    text |= {"num_hidden_layers": layers, "num_attention_heads": hidden // 32}
    return Size("", text, {"depth": 2, "hidden_size": 64, "intermediate_size": 160, "num_heads": 2}, [4, 6, 6], grid)


# The model, the prompts, the tokens of a completion, and whether activations are checkpointed.
SHAPES = {
    "mostly weights": (size(2000, 256, 1024, 6, (2, 4)), 1, 6, True),
    "mostly logits": (size(16000, 128, 512, 2, (4, 4)), 1, 48, True),
    "mostly activations": (size(500, 128, 640, 4, (8, 12)), 2, 40, False),
    "checkpointed activations": (size(500, 128, 640, 4, (8, 12)), 2, 40, True),
}


def peak_and_estimate(shape, prompts, tokens, checkpointing, rank, dtype, bits=None):
    model = random_model(shape, device(), dtype)
    if not checkpointing:
        model.gradient_checkpointing_disable()
    if bits:
        four_bit.quantize(model.get_decoder(), device())
    if rank:
        get_peft_model(model, LoraConfig(r=rank, target_modules=FAMILY.lora_targets))
    rollouts = Rollouts(shape, model.config, prompts, tokens)
    packed, trained = rollouts.packed(model), [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = KahanAdamW(trained) if trained[0].dtype == torch.bfloat16 else torch.optim.AdamW(trained, fused=True)

    def steps():
        for passes in (1, 2):
            for _ in range(passes):
                with torch.autocast(device().type, dtype, enabled=dtype != torch.float32):
                    loss = rollouts.loss(packed.log_probs(model, rollouts.rows))
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    scales = [layer.state.absmax for layer in model.modules() if hasattr(layer, "state")]
    peak = sum(weight.nbytes for weight in (*model.parameters(), *scales)) + extra_bytes(steps, device())
    training = memory.Training(
        dtype.itemsize, rank, checkpointing=checkpointing, fused=packed.backend.fuses_norms, four_bit=bits == 4
    )
    return peak, sum(memory.training_step(memory.Shape.of(model.config, FAMILY), training, rollouts.batch).values())


@pytest.mark.parametrize("rank", [0, 16], ids=["full", "lora"])
@pytest.mark.parametrize("name", SHAPES)
def test_the_estimate_is_within_15_percent(name, rank):
    peak, estimate = peak_and_estimate(*SHAPES[name], rank, torch.float32)
    assert estimate == pytest.approx(peak, rel=0.15)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3", "gemma3_text", "gemma4"])
def test_the_estimate_follows_each_familys_layers(project, tiny, family, checkpointing):
    prompter = model_source(project, tiny(family)).prompter
    config, wider = prompter.config, {"hidden_size": 128, "intermediate_size": 512, "sliding_window": 512}
    config.get_text_config().update(wider | {"linear_key_head_dim": 32, "linear_value_head_dim": 32})
    model = auto_class(config).from_config(config).to(device()).train()
    get_peft_model(model, LoraConfig(r=4, target_modules=prompter.family.lora_targets))
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    packed, prompt = prompter.packed(model), Prompt("", "", (), tuple(range(64)), (), (1, 1))
    rows = [(prompt, (n,) * 128) for n in range(4)]
    peak = extra_bytes(lambda: torch.cat(packed.log_probs(model, rows)).sum().backward(), device())
    training = memory.Training(4, 4, checkpointing=checkpointing, fused=packed.backend.fuses_norms)
    parts = memory.training_step(
        memory.Shape.of(config, prompter.family), training, memory.MicroBatch(1, 64, 0, (128,) * 4)
    )
    assert parts["activations"] == pytest.approx(peak, rel=0.15)
