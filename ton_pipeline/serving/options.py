"""How to answer: the mode, and the sampling settings. `Model`, the commands and the server's requests share these."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ton_pipeline.errors import TonError, suggest
from ton_pipeline.serving.settings import ExportSettings

MODES = ("auto", "think", "skip", "dial")


class Options(BaseModel):
    """A setting that is None is as it was in the evaluation."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    mode: str = "auto"
    threshold: float | None = Field(None, ge=0, le=1)
    kind: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    top_p: float | None = Field(None, gt=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int = 0

    @classmethod
    def of(cls, **given: Any) -> Self:
        try:
            return cls(**given)
        except ValidationError as error:
            raise TonError(first_problem(error)) from error

    def for_export(self, settings: ExportSettings) -> Self:
        """With the export's threshold and limit. Where there is no threshold, `dial` is the model's own choice."""
        settings.check_kind(self.kind)
        if self.mode not in MODES:
            raise TonError(f"There is no mode `{self.mode}`. {suggest(self.mode, MODES)}")
        if self.threshold is not None and self.mode not in ("auto", "dial"):
            raise TonError(f"A threshold goes with the mode `dial`, and not with `{self.mode}`.")
        threshold = settings.threshold if self.mode == "dial" and self.threshold is None else self.threshold
        choosing = "auto" if threshold is None else "dial"
        return self.model_copy(
            update={
                "mode": choosing if self.mode in ("auto", "dial") else self.mode,
                "threshold": threshold,
                "max_tokens": self.max_tokens or settings.max_tokens,
            }
        )


def first_problem(error: ValidationError) -> str:
    first = error.errors()[0]
    problem = "this setting is not supported" if first["type"] == "extra_forbidden" else first["msg"]
    return f"{'.'.join(map(str, first['loc'])) or 'the body'}: {problem}."
