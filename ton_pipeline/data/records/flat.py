"""A flat record: one question of a record, with what came before it and any reply."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ton_pipeline.data.records.conversations import Cells, Message
from ton_pipeline.data.settings import Role
from ton_pipeline.example import Turn

Mapped = Mapping[Role, Sequence[str]]
"""The columns that the user names for each role."""


@dataclass
class Flat:
    cells: Cells
    history: tuple[Turn, ...] = ()
    reply: Message | None = None
    from_conversation: bool = False
    is_last: bool = True
    """No later question of its conversation follows."""
    read: set[str] = field(default_factory=set)
    """Columns that are still among the cells, though what they hold has been used."""
    question_columns: list[str] = field(default_factory=list)
    """The columns that the question was made from, where it was not simply one cell."""
    notes: set[str] = field(default_factory=set)
