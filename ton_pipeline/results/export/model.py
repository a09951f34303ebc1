"""An exported model that answers questions."""

import tempfile
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from PIL import Image
from transformers import AutoModelForImageTextToText

from ton_pipeline.answers.completion import read_completion
from ton_pipeline.answers.points import Frame
from ton_pipeline.engines.loading import device
from ton_pipeline.engines.plain import PlainEngine
from ton_pipeline.engines.prompter import Prompter
from ton_pipeline.errors import TonError, suggest
from ton_pipeline.example import Example
from ton_pipeline.modeling.decoding import EmbeddedEngine
from ton_pipeline.modeling.sequences import Engine, Prompt, Request
from ton_pipeline.project import Project
from ton_pipeline.results.export.kinds import likeliest
from ton_pipeline.results.export.settings import ExportSettings, fill
from ton_pipeline.stages.dataset.examples import image_path
from ton_pipeline.stages.dataset.images import BadImageError, store_image

MODES = ("auto", "think", "skip", "dial")
Picture = str | PathLike[str] | Image.Image


@dataclass(frozen=True)
class Reply:
    answer: str | None
    """None where the completion has no answer block, or several."""
    thought: str | None
    """Empty for a skip, and None where the completion is not well-formed."""
    skipped: bool
    p_skip: float
    completion: str
    tokens: int
    frame: Frame
    """The width and height in whose units a point is written."""


class Model:
    """Loads a folder that `ton export` wrote."""

    def __init__(self, folder: str | PathLike[str], *, trust_remote_code: bool = False) -> None:
        self._settings = settings = ExportSettings.read(Path(folder))
        self._prompter = prompter = Prompter(
            Path(folder), settings.image, settings.coordinates, remote_code=trust_remote_code
        )
        model = AutoModelForImageTextToText.from_pretrained(folder, dtype="auto", trust_remote_code=trust_remote_code)
        model.to(device()).eval().requires_grad_(False)
        self._engine: Engine = PlainEngine(model, prompter)
        if prompter.family:
            self._engine = EmbeddedEngine(prompter.packed(model))

    def ask(
        self,
        image: Picture | list[Picture],
        question: str,
        mode: str = "auto",
        threshold: float | None = None,
        kind: str | None = None,
    ) -> Reply:
        """`dial` skips where `p_skip` is above the threshold, by default the one chosen on validation.

        A model that was trained on several kinds of answer tells the kind from the question, unless `kind` is given.
        """
        prompts = self._settings.prompts or {self._settings.kind: self._settings.prompt}
        kind = kind or (likeliest(question, self._settings.cues) if len(prompts) > 1 else self._settings.kind)
        if kind not in prompts:
            raise TonError(f"The model was not trained on the kind `{kind}`. {suggest(kind, prompts)}")
        if mode not in MODES:
            raise TonError(f"There is no mode `{mode}`. {suggest(mode, MODES)}")
        if threshold is not None and (mode != "dial" or not 0 <= threshold <= 1):
            raise TonError("A threshold lies between 0 and 1, and goes with the mode `dial`.")
        threshold = self._settings.threshold if threshold is None else threshold
        if mode == "dial" and threshold is None:
            raise TonError("This export has no threshold, which takes a validation split and all modes. Give one.")
        forcing, limit = self._prompter.forcing, self._settings.max_tokens
        with tempfile.TemporaryDirectory() as scratch:
            images = image if isinstance(image, list) else [image]
            prompt = self._prompt(Project(Path(scratch)), images, question, kind)
            requests = [Request(prompt, 0, *forcing.steer(m)) for m in ("skip", "skip" if mode == "dial" else mode)]
            skip, generation = self._engine.generate(requests, limit, 0)
            p_skip = forcing.p_skip(skip.forced_log_probs)
            if mode == "dial" and threshold is not None and p_skip <= threshold:
                (generation,) = self._engine.generate([Request(prompt, 0, *forcing.steer("think"))], limit, 0)
        read = read_completion(self._prompter.decode(generation.ids), actions=kind == "action")
        answer, thought = read.text.strip() if read.bare else read.answer, read.thought and read.thought.strip()
        return Reply(answer, thought, read.skipped, p_skip, read.text, len(generation.ids), prompt.frame)

    def _prompt(self, scratch: Project, images: list[Picture], question: str, kind: str) -> Prompt:
        """The images are normalised as the dataset stage did."""
        settings, prompter = self._settings, self._prompter
        if not images or not question.strip():
            raise TonError("Give a question and at least one image.")
        try:
            sources = [image if isinstance(image, Image.Image) else Path(image) for image in images]
            hashes = [store_image(scratch, source, settings.stored_pixels).stored for source in sources]
        except BadImageError as error:
            raise TonError(f"The question cannot be asked: {error}.") from error
        files = tuple(image_path(scratch, each) for each in hashes)
        example = Example("asked", "", files, question.strip(), "", kind)
        prompt = prompter.prompt(
            example, lambda each, frame: fill(settings.prompts.get(kind, settings.prompt), each, frame)
        )
        if len(prompt.ids) + settings.max_tokens > prompter.context:
            raise TonError(f"The prompt has {len(prompt.ids)} tokens, too many for the model's context. Shorten it.")
        return prompt
