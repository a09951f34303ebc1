"""An exported model that answers questions."""

import functools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from ton_pipeline.errors import TonError
from ton_pipeline.example import Turn
from ton_pipeline.serving.answering import Answerer
from ton_pipeline.serving.loading import Export
from ton_pipeline.serving.options import Options
from ton_pipeline.serving.predicting import BATCH_SIZE, Journal, Reply, Result, added_columns, predict
from ton_pipeline.serving.prompting import Asked, PromptMaker
from ton_pipeline.serving.questions import Question, QuestionReader

if TYPE_CHECKING:
    import pandas

Picture = str | PathLike[str] | Image.Image


class Model:
    """Loads a folder that `ton export` wrote. For an adapter, `base` may name the folder of its base model."""

    def __init__(
        self, folder: str | PathLike[str], *, trust_remote_code: bool = False, base: str | PathLike[str] | None = None
    ) -> None:
        export = Export(Path(folder), Path(base) if base else None, trust=trust_remote_code)
        self._settings, self._prompter = export.settings, export.prompter
        self._replies = Answerer(export.settings, export.prompter, export.local_engine()).replies

    def ask(
        self,
        image: Picture | list[Picture] | None,
        question: str,
        mode: str = "auto",
        threshold: float | None = None,
        kind: str | None = None,
        *,
        history: Sequence[Mapping[str, str]] = (),
        temperature: float | None = None,
        seed: int = 0,
    ) -> Reply:
        """`dial` skips where `p_skip` is above the threshold, by default the one chosen on validation.

        A model that was trained on several kinds of answer tells the kind from the question, unless `kind` is given.
        `image` is None for a question in text alone. `history` has the messages before the question, each with a
        `role` and a `content`.
        """
        if not isinstance(question, str):
            raise TonError("`ask` takes one question, as text. `predict` answers a table of them.")
        images = [each if isinstance(each, Image.Image) else Path(each) for each in _listed(image)]
        options = Options.of(mode=mode, threshold=threshold, kind=kind, temperature=temperature, seed=seed)
        (result,) = self._answerer(options)([Question(images, question, tuple(map(_turn, history)))])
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
        *,
        temperature: float | None = None,
        seed: int = 0,
    ) -> "pandas.DataFrame":
        """A copy of the frame with the fields of each row's `Reply`, and with `error` where a row could not be asked.

        The columns are found by name, as in a training table. `question` is asked of every row.
        """
        if not hasattr(frame, "to_dict") or not frame.columns.is_unique:
            raise TonError("`predict` takes a pandas DataFrame with a row for each question, and no column twice.")
        options = Options.of(mode=mode, threshold=threshold, kind=kind, temperature=temperature, seed=seed)
        reader = QuestionReader(self._settings, Path(image_root), "The DataFrame", question=question)
        questions = reader.read(frame.astype(object).where(frame.notna(), None).to_dict("records"))
        results = predict(self._answerer(options), questions, batch_size, Journal())
        return frame.assign(**added_columns(results, [str(name) for name in frame.columns]))

    def _answerer(self, options: Options) -> Callable[[Sequence[Question]], list[Result]]:
        return functools.partial(self._answer, options=options.for_export(self._settings))

    def _answer(self, questions: Sequence[Question], options: Options) -> list[Result]:
        results: dict[int, Result] = {}
        asked: dict[int, Asked] = {}
        with tempfile.TemporaryDirectory() as scratch:
            maker = PromptMaker(self._settings, self._prompter, Path(scratch))
            for index, question in enumerate(questions):
                try:
                    asked[index] = maker.prompt(question, options)
                except TonError as error:
                    results[index] = str(error).removesuffix(".")
            if asked:
                results.update(zip(asked, self._replies(list(asked.values()), options), strict=True))
        return [results[index] for index in range(len(questions))]


def _listed(image: Picture | list[Picture] | None) -> list[Picture]:
    return [] if image is None else image if isinstance(image, list) else [image]


def _turn(message: Mapping[str, str]) -> Turn:
    match message:
        case {"role": "system" | "user" | "assistant" as role, "content": str(text)}:
            return Turn(role, text)
    raise TonError(
        "Each message of `history` has a `role`, which is system, user or assistant, and a text as `content`."
    )
