"""The ids of a conversation. Only the chat template writes control tokens, and no message's text is lost."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from .chat_template import BrokenTemplateError, ChatTemplate, control_tokens_of, template_of
from .control_tokens import MARK, ControlTokens, trusted
from .text import check_length
from .turns import Turn, map_text, rehome, text_of

THINK = "<think>"
END_THINK = "</think>"
_CALL_MARKERS = ("<tool_call>", "</tool_call>", "<|tool_call_start|>", "<|tool_call_end|>")


def prompt_ids(
    tokenizer: Any, messages: Sequence[Turn], no_think: bool = False, *, variables: Mapping[str, Any] | None = None
) -> list[int]:
    """Return the ids after which the assistant answers. A backbone with no chat template continues the plain text.

    The template also gets `variables`, such as `tools`. `no_think` sets `enable_thinking=False`, and closes a <think>
    section that the template leaves open all the same.
    """
    check_length(sum(len(text_of(turn)) for turn in messages))
    if not tokenizer.chat_template:
        text = "\n\n".join(map(text_of, messages))
        return control_tokens_of(tokenizer).encode(text, add_special_tokens=True)

    variables = dict(variables or {})
    if no_think:
        variables["enable_thinking"] = False
    template = template_of(tokenizer, variables.get("tools"))
    control = template.control_tokens
    text = _render_every_turn(template, [_mark_turn(turn, control) for turn in messages], variables)
    if no_think and text.rstrip().endswith(control.mark(THINK)):
        text += trusted(END_THINK) + "\n"
    return control.encode(text)


def text_ids(tokenizer: Any, text: str) -> list[int]:
    """Return the ids of a user's text, with no BOS and no control token."""
    return control_tokens_of(tokenizer).encode(text)


def answer_ids(tokenizer: Any, text: str) -> list[int]:
    """Return the ids of an assistant's text, which may hold the markers of its reasoning and calls."""
    control = control_tokens_of(tokenizer)
    return control.encode(_mark_answer(text, control))


def message_ends(tokenizer: Any, ids: Sequence[int]) -> list[int]:
    """Return the lengths, in rising order, at which a message of the prompt `ids` has just ended.

    A message ends with the control token that closes it, so no user's text can feign an end. A template that closes
    its messages with plain text has none.
    """
    if not tokenizer.chat_template:
        return []
    endings = template_of(tokenizer).turn_endings
    ends = []
    for end, token_id in enumerate(ids, start=1):
        if token_id in endings:
            spacing = endings[token_id]
            is_spaced = list(ids[end : end + len(spacing)]) == spacing
            ends.append(end + len(spacing) if is_spaced else end)
    return ends


def _mark_turn(turn: Turn, control: ControlTokens) -> Turn:
    if turn.get("role") == "assistant":
        return map_text(turn, partial(_mark_answer, control=control))
    return map_text(turn, control.without_stray_marks)


def _mark_answer(text: str, control: ControlTokens) -> str:
    """Mark the markers that a model writes into its answers, which templates look for in earlier turns.

    Neither kind can open or end a turn. A call's marker that is flagged as special is left for the template to write.
    """
    call_markers = [marker for marker in _CALL_MARKERS if marker not in control.special]
    for marker in (THINK, END_THINK, *call_markers):
        text = text.replace(marker, MARK + marker)
    return control.without_stray_marks(text)


def _render_every_turn(template: ChatTemplate, turns: list[Turn], variables: Mapping[str, Any]) -> str:
    """Render the turns. Text that the template would drop is moved to where it is written, or else refused."""
    dropped = template.dropped_turns(turns, variables)
    if not dropped:
        return template.render(turns, variables)
    if not template.writes_users_text:
        raise BrokenTemplateError("it leaves out the user's text")

    refusal = ValueError(
        f"The backbone's chat template would drop the text of message {dropped[0] + 1}, whose role is "
        f"{turns[dropped[0]].get('role')!r}. Move that text to another message, or leave it out."
    )
    moved = rehome(turns, dropped)
    try:
        still_dropped = template.dropped_turns(moved, variables)
    except ValueError as error:
        raise refusal from error
    if still_dropped:
        raise refusal
    return template.render(moved, variables)
