"""How a model's think block opens and closes: as TON's tags in plain text, or as its own chat template writes it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ThinkBlock:
    opening: str
    closing: str
    empty: str
    """The whole block of a skip."""
    native: bool = False
    """The model already thinks in it."""
    prefill: str = ""
    """The part of `opening` that its template puts into the prompt. It is cut off, so that the model can choose."""

    @property
    def tags(self) -> tuple[str, str]:
        return self.opening.strip(), self.closing.strip()

    def around(self, thought: str) -> str:
        return self.opening + thought + self.closing if thought.strip() else self.empty

    def with_think_tags(self, text: str) -> str:
        """Completions are stored and read with `<think>` and `</think>`, whatever the model calls them."""
        return text.replace(self.tags[0], "<think>").replace(self.tags[1], "</think>")

    def with_own_tags(self, text: str) -> str:
        return text.replace("<think>", self.tags[0]).replace("</think>", self.tags[1])


TAGS = ThinkBlock("<think>", "</think>", "<think>\n\n</think>")
