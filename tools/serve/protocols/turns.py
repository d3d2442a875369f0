"""What the protocols share to make the turns of a conversation from their messages."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from pydantic_core import from_json

from ..calls.base import ToolCall
from ..request import Image, PastCall, Turn

Part = str | Image

_IMAGES_FOLLOW = "The image is in the next message."


def content_of(parts: Sequence[Part]) -> str | list[Part]:
    """A list of parts becomes one text, unless there are images in it."""
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else list(parts)


def read_data_url(url: str) -> Image:
    header, _, data = url.partition(",")
    header = header.lower()
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise ValueError("Images are not fetched. Send each as a URL of the form data:image/png;base64,...")
    return Image(data)


def past_call(call_id: str | None, name: str, arguments: str | dict[str, Any]) -> PastCall:
    """A client sends back whatever a model once wrote. Arguments that were cut short, or are no object, stay text."""
    if isinstance(arguments, dict):
        return PastCall(call_id, ToolCall(name, arguments))
    try:
        parsed = from_json(arguments.strip() or "{}", allow_inf_nan=False)
    except ValueError:
        parsed = None
    if isinstance(parsed, dict):
        return PastCall(call_id, ToolCall(name, parsed))
    return PastCall(call_id, ToolCall(name, {}), raw_arguments=arguments)


def join_assistant_turns(turns: Iterable[Turn]) -> list[Turn]:
    """Some protocols list an answer's reasoning, text and calls one by one. Templates expect them in one turn."""
    joined: list[Turn] = []
    for role, group in groupby(turns, lambda turn: turn.role):
        run = list(group)
        joined += [_joined(run)] if role == "assistant" else run
    return joined


def _joined(pieces: list[Turn]) -> Turn:
    return Turn(
        "assistant",
        content_of([part for piece in pieces for part in _parts_of(piece)]),
        reasoning="\n".join(piece.reasoning for piece in pieces if piece.reasoning) or None,
        calls=[call for piece in pieces for call in piece.calls],
    )


def lift_result_images(turns: Iterable[Turn]) -> list[Turn]:
    """Templates take images only from the user, so those in tools' results follow the results as a user's turn."""
    lifted: list[Turn] = []
    for role, group in groupby(turns, lambda turn: turn.role):
        run = list(group)
        if role != "tool":
            lifted += run
            continue
        images: list[Part] = []
        for result in run:
            parts = _parts_of(result)
            images += [part for part in parts if isinstance(part, Image)]
            texts = [part if isinstance(part, str) else _IMAGES_FOLLOW for part in parts]
            lifted.append(replace(result, content="\n".join(texts)))
        if images:
            lifted.append(Turn("user", images))
    return lifted


def _parts_of(turn: Turn) -> list[Part]:
    if isinstance(turn.content, list):
        return turn.content
    return [turn.content] if turn.content else []


def ends_in_open_answer(turns: Sequence[Turn]) -> bool:
    """Whether the last turn is an assistant's that could be continued. One that has made calls is complete."""
    return bool(turns) and turns[-1].role == "assistant" and not turns[-1].calls
