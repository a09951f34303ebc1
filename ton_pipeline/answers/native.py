"""The completion of a model that already thinks: its own think block, and then a reply in its own style."""

STYLES = {"plain": "{}", "boxed": "\\boxed{{{}}}", "tags": "<answer>{}</answer>"}


def native_thought(text: str) -> str | None:
    """The think block of a well-formed completion: one block at the start, and a reply after it."""
    block, closed, reply = text.rpartition("</think>")
    before, opened, thought = block.partition("<think>")
    one_block = opened and closed and not before.strip() and "think>" not in thought and "<think>" not in reply
    return thought if one_block and reply.strip() else None


def style_of(text: str) -> str:
    reply = text.rpartition("</think>")[2]
    if "<answer>" in reply:
        return "tags"
    return "boxed" if "\\boxed{" in reply else "plain"
