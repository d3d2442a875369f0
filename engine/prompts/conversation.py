"""The ids of a conversation. Only the chat template writes control tokens, and no message's text is lost."""

import secrets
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

    The template also gets `variables`, such as `tools`. `no_think` sets `enable_thinking=False`. If the template knows
    of reasoning, and leaves the model free to reason all the same, the prompt then ends with an empty <think> section.
    """
    if not tokenizer.chat_template:
        return _plain_ids(tokenizer, messages)
    template = template_of(tokenizer, (variables or {}).get("tools"))
    return template.control_tokens.encode(_prompt_text(template, messages, no_think, variables))


def continuation_ids(
    tokenizer: Any, messages: Sequence[Turn], no_think: bool = False, *, variables: Mapping[str, Any] | None = None
) -> list[int]:
    """Return the ids after which the assistant goes on with the last message, which is its own. See `prompt_ids`."""
    *earlier, last = messages
    reasoning = unfinished_reasoning(last)
    if reasoning is None and not text_of(last):
        return prompt_ids(tokenizer, earlier, no_think, variables=variables)
    if not tokenizer.chat_template:
        return _plain_ids(tokenizer, messages)

    template = template_of(tokenizer, (variables or {}).get("tools"))
    control = template.control_tokens
    if reasoning is not None:
        text = _prompt_text(template, earlier, False, {**(variables or {}), "enable_thinking": True})
        if not text.rstrip().endswith(control.mark(THINK)):
            text += control.mark(THINK)
        return control.encode(text + reasoning)

    # The template writes the whole turn, and the prompt is cut where the turn's text ends.
    end = str(secrets.randbits(64))
    text = _prompt_text(template, [*earlier, last | {"content": text_of(last) + end}], no_think, variables)
    return control.encode(text.partition(end)[0])


def unfinished_reasoning(turn: Turn) -> str | None:
    """Return the reasoning of an assistant's turn that has not got beyond it. Any other turn has none."""
    text = text_of(turn)
    if text.lstrip().startswith(THINK) and END_THINK not in text:
        return text.lstrip().removeprefix(THINK)
    return None if text else turn.get("reasoning_content") or None


def _plain_ids(tokenizer: Any, messages: Sequence[Turn]) -> list[int]:
    return control_tokens_of(tokenizer).encode("\n\n".join(map(text_of, messages)), add_special_tokens=True)


def _prompt_text(
    template: ChatTemplate, messages: Sequence[Turn], no_think: bool, variables: Mapping[str, Any] | None
) -> str:
    """Return the prompt as text, with a mark before each control token."""
    check_length(sum(len(text_of(turn)) for turn in messages))
    variables = dict(variables or {})
    if no_think:
        variables["enable_thinking"] = False
    control = template.control_tokens
    text = _render_every_turn(template, [_mark_turn(turn, control) for turn in messages], variables)
    if not no_think or text.rstrip().endswith(control.mark(END_THINK)):
        return text
    if text.rstrip().endswith(control.mark(THINK)):
        return text + trusted(END_THINK) + "\n"
    return text + trusted(THINK + END_THINK) + "\n" if template.mentions(THINK) else text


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
