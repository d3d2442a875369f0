"""The turns of a conversation, whose content is either a string or a list of parts such as text and images."""

from collections.abc import Callable, Sequence
from typing import Any

Turn = dict[str, Any]


def is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def parts_of(turn: Turn) -> list[Any]:
    content = turn.get("content")
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content if isinstance(content, list) else []


def text_of(turn: Turn) -> str:
    return "".join(part["text"] for part in parts_of(turn) if is_text_part(part))


def with_parts(turn: Turn) -> Turn:
    """Return the turn with its content as a list of parts."""
    return turn | {"content": parts_of(turn)}


def with_string(turn: Turn) -> Turn:
    """Return the turn with its content as one string."""
    if not all(map(is_text_part, parts_of(turn))):
        raise ValueError(
            f"The backbone's chat template takes only text in the {turn.get('role')}'s turns. Leave out the images."
        )
    return turn | {"content": text_of(turn)}


def map_text(turn: Turn, change: Callable[[str], str]) -> Turn:
    """Return the turn with `change` applied to each text in its content."""
    content = turn.get("content")
    if isinstance(content, str):
        return turn | {"content": change(content)}
    if isinstance(content, list):
        parts = [part | {"text": change(part["text"])} if is_text_part(part) else part for part in content]
        return turn | {"content": parts}
    return turn


def rehome(turns: Sequence[Turn], dropped: Sequence[int]) -> list[Turn]:
    """Move the text of the turns at the `dropped` indices to where a template that drops it may write it.

    Instructions join the user's next turn, or else the last one. Words beside a tool call get a turn of their own.
    """
    result: list[Turn] = []
    instructions: list[str] = []
    for index, turn in enumerate(turns):
        if index in dropped and turn.get("role") in ("system", "developer"):
            instructions.append(text_of(turn))
        elif index in dropped and turn.get("tool_calls"):
            result.append({"role": turn["role"], "content": turn["content"]})
            result.append(turn | {"content": ""})
        elif instructions and turn.get("role") == "user":
            result.append(_surround(turn, before="\n\n".join([*instructions, ""])))
            instructions = []
        else:
            result.append(turn)
    if not instructions:
        return result
    if result and result[-1].get("role") == "user":
        return [*result[:-1], _surround(result[-1], after="\n\n".join(["", *instructions]))]
    return [*result, {"role": "user", "content": "\n\n".join(instructions)}]


def _surround(turn: Turn, before: str = "", after: str = "") -> Turn:
    if isinstance(turn.get("content"), str):
        return turn | {"content": before + turn["content"] + after}
    opening = [{"type": "text", "text": before}] if before else []
    ending = [{"type": "text", "text": after}] if after else []
    return turn | {"content": [*opening, *parts_of(turn), *ending]}
