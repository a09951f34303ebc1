"""An exported model that answers questions."""

import functools
import tempfile
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from ton_pipeline.answers import scoring
from ton_pipeline.data.examples import image_path
from ton_pipeline.data.images.storage import BadImageError, store_image
from ton_pipeline.engines.generate import GenerateEngine
from ton_pipeline.errors import TonError, suggest
from ton_pipeline.example import Example
from ton_pipeline.models.families import auto_class
from ton_pipeline.models.loading import check_weights, device
from ton_pipeline.packed.decoding import PackedDecoder
from ton_pipeline.packed.sequences import Engine, Generation, Prompt, Request
from ton_pipeline.project import Project
from ton_pipeline.serving.predicting import BATCH_SIZE, Journal, Reply, Result, added_columns, predict
from ton_pipeline.serving.questions import Question, QuestionReader
from ton_pipeline.serving.settings import ExportSettings, fill

if TYPE_CHECKING:
    import pandas

MODES = ("auto", "think", "skip", "dial")
Picture = str | PathLike[str] | Image.Image


class Model:
    """Loads a folder that `ton export` wrote."""

    def __init__(self, folder: str | PathLike[str], *, trust_remote_code: bool = False) -> None:
        self._settings = settings = ExportSettings.read(Path(folder))
        self._prompter = prompter = settings.prompter(Path(folder), remote_code=trust_remote_code)
        check_weights(Path(folder), f"The export {folder}")
        model = auto_class(prompter.config).from_pretrained(folder, dtype="auto", trust_remote_code=trust_remote_code)
        model.to(device()).eval().requires_grad_(False)
        self._engine: Engine = GenerateEngine(model, prompter)
        if prompter.family:
            self._engine = PackedDecoder(prompter.packed(model))

    def ask(
        self,
        image: Picture | list[Picture] | None,
        question: str,
        mode: str = "auto",
        threshold: float | None = None,
        kind: str | None = None,
    ) -> Reply:
        """`dial` skips where `p_skip` is above the threshold, by default the one chosen on validation.

        A model that was trained on several kinds of answer tells the kind from the question, unless `kind` is given.
        `image` is None for a question in text alone.
        """
        if not isinstance(question, str):
            raise TonError("`ask` takes one question, as text. `predict` answers a table of them.")
        images = [each if isinstance(each, Image.Image) else Path(each) for each in _listed(image)]
        (result,) = self._answerer(mode, threshold, kind)([Question(images, question)])
        if isinstance(result, str):
            raise TonError(f"The question cannot be asked: {result}.")
        return result

    def predict(
        self,
        frame: "pandas.DataFrame",
        mode: str = "auto",
        threshold: float | None = None,
        kind: str | None = None,
        question: str | None = None,
        image_root: str | PathLike[str] = ".",
        batch_size: int = BATCH_SIZE,
    ) -> "pandas.DataFrame":
        """A copy of the frame with the fields of each row's `Reply`, and with `error` where a row could not be asked.

        The columns are found by name, as in a training table. `question` is asked of every row.
        """
        if not hasattr(frame, "to_dict") or not frame.columns.is_unique:
            raise TonError("`predict` takes a pandas DataFrame with a row for each question, and no column twice.")
        reader = QuestionReader(self._settings, Path(image_root), "The DataFrame", question=question)
        questions = reader.read(frame.astype(object).where(frame.notna(), None).to_dict("records"))
        results = predict(self._answerer(mode, threshold, kind), questions, batch_size, Journal())
        return frame.assign(**added_columns(results, [str(name) for name in frame.columns]))

    def _answerer(
        self, mode: str, threshold: float | None, kind: str | None
    ) -> Callable[[Sequence[Question]], list[Result]]:
        self._settings.check_kind(kind)
        if mode not in MODES:
            raise TonError(f"There is no mode `{mode}`. {suggest(mode, MODES)}")
        if threshold is not None and (mode != "dial" or not 0 <= threshold <= 1):
            raise TonError("A threshold lies between 0 and 1, and goes with the mode `dial`.")
        threshold = self._settings.threshold if threshold is None else threshold
        if mode == "dial" and threshold is None:
            raise TonError("This export has no threshold, which takes a validation split and all modes. Give one.")
        return functools.partial(self._answer, mode=mode, threshold=threshold or 0, kind=kind)

    def _answer(self, questions: Sequence[Question], mode: str, threshold: float, kind: str | None) -> list[Result]:
        results: dict[int, Result] = {}
        asked: dict[int, tuple[Prompt, str]] = {}
        with tempfile.TemporaryDirectory() as scratch:
            store = _ImageStore(Project(Path(scratch)), self._settings.stored_pixels)
            for index, question in enumerate(questions):
                try:
                    asked[index] = self._prompt(store, question, kind)
                except (BadImageError, TonError) as error:
                    results[index] = str(error).removesuffix(".")
            generated = self._generate([prompt for prompt, _ in asked.values()], mode, threshold) if asked else []
        for (index, (prompt, own_kind)), (generation, p_skip) in zip(asked.items(), generated, strict=True):
            read = scoring.read(self._prompter.decode(generation.ids), own_kind, native=self._settings.native)
            answer, thought = read.text.strip() if read.bare else read.answer, read.thought and read.thought.strip()
            results[index] = Reply(answer, thought, read.skipped, p_skip, read.text, len(generation.ids), prompt.frame)
        return [results[index] for index in range(len(questions))]

    def _generate(self, prompts: list[Prompt], mode: str, threshold: float) -> list[tuple[Generation, float]]:
        """Each prompt's completion and `p_skip`, which the start of a forced skip gives."""
        forcing, limit = self._prompter.forcing, self._settings.max_tokens
        modes = ["skip"] if mode in ("skip", "dial") else ["skip", mode]
        made = self._engine.generate([Request(p, 0, *forcing.steer(m)) for m in modes for p in prompts], limit, 0)
        p_skips = [forcing.p_skip(skip.forced_log_probs) for skip in made[: len(prompts)]]
        kept = dict(zip(prompts, made[-len(prompts) :], strict=True))
        if mode == "dial" and (hard := [p for p, p_skip in zip(prompts, p_skips, strict=True) if p_skip <= threshold]):
            thoughts = self._engine.generate([Request(p, 0, *forcing.steer("think")) for p in hard], limit, 0)
            kept.update(zip(hard, thoughts, strict=True))
        return list(zip(kept.values(), p_skips, strict=True))

    def _prompt(self, store: "_ImageStore", question: Question, kind: str | None) -> tuple[Prompt, str]:
        settings, prompter = self._settings, self._prompter
        if not (text := settings.completed(question.text)) or (settings.needs_image and not question.images):
            raise TonError("it needs a question" + " and at least one image" * settings.needs_image)
        if question.images and not prompter.sees:
            raise TonError("the model reads only text, and takes no image")
        kind = kind or settings.kind_of(text)
        example = Example("asked", "", tuple(map(store.file_of, question.images)), text, "", kind)
        prompt = prompter.prompt(example, functools.partial(fill, settings.prompt_of[kind]))
        if len(prompt.ids) + settings.max_tokens > prompter.context:
            raise TonError(f"the prompt has {len(prompt.ids)} tokens, too many for the model's context")
        return prompt, kind


class _ImageStore:
    """Normalises images as the dataset stage did, and each file once."""

    def __init__(self, scratch: Project, max_pixels: int) -> None:
        self._scratch, self._max_pixels = scratch, max_pixels
        self._of_path = functools.cache(self._stored)

    def file_of(self, source: Path | bytes | Image.Image) -> Path:
        return self._of_path(source) if isinstance(source, Path) else self._stored(source)

    def _stored(self, source: Path | bytes | Image.Image) -> Path:
        return image_path(self._scratch, store_image(self._scratch, source, self._max_pixels).stored)


def _listed(image: Picture | list[Picture] | None) -> list[Picture]:
    return [] if image is None else image if isinstance(image, list) else [image]
