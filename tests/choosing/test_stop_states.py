import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.helpers import example, model_source
from ton_pipeline.answers.prompts import think_prompt
from ton_pipeline.choosing import activations, stop_editor, stop_probe
from ton_pipeline.choosing.thought import Point, Thought
from ton_pipeline.models.paragraphs import paragraphs_of


class PeakBytes(TorchDispatchMode):
    """The most bytes of tensors that were alive at once."""

    def __init__(self):
        super().__init__()
        self.alive, self.now, self.peak = set(), 0, 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        for storage in (each.untyped_storage() for each in tree_leaves(result) if isinstance(each, torch.Tensor)):
            if id(storage) not in self.alive:
                self.alive.add(id(storage))
                self.now += storage.nbytes()
                weakref.finalize(storage, self.release, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result

    def release(self, key, size):
        self.alive.remove(key)
        self.now -= size


def editor_of(source, model, count, folder):
    prompter, text = source.prompter, "<think>\nHm.\n\nSo 1.\n\nYes.\n</think>\n\nIt is 1."
    ids = prompter.target(text)
    places = [at for at in range(len(ids)) if paragraphs_of(prompter).is_point(ids[:at])]
    points = [Point(n, at, 0, "1", n > 1, None, n > 1, n <= 1) for n, at in enumerate(places)]
    examples = {f"e{n}": example(folder, n, f"{n:03}?", images=0) for n in range(count)}
    thoughts = [Thought(name, "train", True, text, len(ids), 9, False, "1", None, points, ids) for name in examples]
    return stop_editor.StopEditor(model, prompter, think_prompt, examples, thoughts, folder, lambda *_: None)


def test_ten_times_the_prompts_take_no_more_memory_and_are_not_read_twice(project, tiny, monkeypatch):
    monkeypatch.setattr(stop_editor, "CHECKED", 200)
    monkeypatch.setattr(stop_probe, "STRENGTHS", (0.3,))
    monkeypatch.setattr(stop_probe, "NEWTON_STEPS", 1)
    source, peaks, stored = model_source(project, tiny("qwen3")), [], []
    model = source.runnable(source.load().requires_grad_(False))
    for count in (16, 160):
        with PeakBytes() as memory:
            editor_of(source, model, count, folder := project.root / str(count)).fit(0, lambda _: None)
        peaks.append(memory.peak)
        stored.append(sum(file.stat().st_size for file in folder.iterdir()))
    assert stored[1] > 9 * stored[0]
    assert peaks[1] - peaks[0] < 0.05 * (stored[1] - stored[0])

    monkeypatch.delattr(activations, "at_positions")
    assert len(editor_of(source, model, 16, project.root / "16").fit(0, lambda _: None)[0]) == 16 * 3
