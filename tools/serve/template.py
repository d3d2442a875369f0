"""Turns a conversation with tools into a prompt, through a chat template that may know nothing of tools."""

import copy
import hashlib
import inspect
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from ...engine.prompts.control_tokens import trusted
from ...engine.prompts.conversation import continuation_ids, prompt_ids, unfinished_reasoning
from ...engine.structure.values import to_json
from ..chat import Messages
from .calls.base import Syntax, ToolCall, WrittenCall
from .calls.python_strings import escaped_if_needed
from .calls.python_syntax import PythonSyntax, are_keywords
from .errors import ApiError, blaming
from .habits import SHORT_ID_LENGTH, Habits, call_entry, find_habits, tool_entry
from .request import Conversation, Image, PastCall, Turn
from .spelling import END_THINK, THINK, Spelling

_INSTRUCTIONS = (
    "You can call these functions:\n{tools}\n\nTo call one, answer in this form:\n{example}\n"
    "If you can answer from your own knowledge, as with greetings, general facts and arithmetic, "
    "just answer in plain words."
)
_AFTER_RESULTS = "If that is all you need, tell me the answer now in a plain sentence."
_TOKENS_OF_A_MARKER = 16  # A marker and the whitespace after it take no more.


class Template:
    """The backbone's chat template. What it would drop of tools, calls and results is written into the turns' text.

    In such text only the server's own markers are `trusted`, so that the client's words stay words.
    """

    def __init__(self, tokenizer: Any, spelling: Spelling) -> None:
        self.tokenizer = tokenizer
        self.markers = spelling.markers
        self.habits = find_habits(tokenizer, spelling.markers)
        self.reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages", "conversations"}
        self.mentions_thinking = THINK in str(tokenizer.chat_template)

    @property
    def syntax(self) -> Syntax:
        return self.habits.syntax

    def beside_schema(self, schema: dict[str, Any] | None) -> "Template":
        """The template for an answer with this schema. A call without markers could not be told from such JSON."""
        if schema is None or self.syntax.has_marker:
            return self
        other = copy.copy(self)
        other.habits = Habits()
        return other

    def prompt(self, conversation: Conversation) -> list[int]:
        variables = dict(conversation.variables)
        reserved = sorted(variables.keys() & self.reserved)
        if reserved:
            raise ApiError(f"chat_template_kwargs can't set {reserved[0]}. Leave it out.", "chat_template_kwargs")
        thinking = self.asks_for_thinking(conversation)
        if thinking:
            variables.setdefault("enable_thinking", True)
        # A model that is shown tools which it may not call tends to write the call out all the same.
        functions = () if conversation.tool_choice.mode == "none" else conversation.functions
        tools = [tool_entry(function) for function in functions]
        with blaming("messages"):
            if conversation.continues and conversation.turns[-1].calls:
                raise ValueError("A turn with tool calls can't be continued. Add the calls' results.")
            messages = self._messages(conversation.turns)
            if tools and self.habits.lists_tools:
                variables["tools"] = tools
            elif tools:
                messages = self._with_instructions(messages, tools)
            make_ids = continuation_ids if conversation.continues else prompt_ids
            return make_ids(self.tokenizer, messages, no_think=thinking is False, variables=variables)

    def asks_for_thinking(self, conversation: Conversation) -> bool | None:
        """Whether the request turns reasoning on or off. The template's own variable comes first."""
        variable = conversation.variables.get("enable_thinking")
        return conversation.thinking if variable is None else bool(variable)

    def thinking(self, prompt: list[int], conversation: Conversation) -> bool | None:
        """True if the prompt leaves the reasoning open, False if it has closed it, and None if it does neither."""
        if conversation.continues:
            last_message = self._message(conversation.turns[-1])
            if unfinished_reasoning(last_message) is not None:
                return True
            if last_message["content"]:
                return False
        ending = self.tokenizer.decode(prompt[-_TOKENS_OF_A_MARKER:]).rstrip()
        if ending.endswith(THINK):
            return True
        if ending.endswith(END_THINK):
            return False
        return None

    def _messages(self, turns: Sequence[Turn]) -> Messages:
        messages = []
        for turn in turns:
            if isinstance(turn.content, list) and turn.role != "user":
                raise ValueError("Only a user's turn may have images. Move them there.")
            if turn.calls and turn.role != "assistant":
                raise ValueError("Only an assistant's turn may have tool_calls. Move them there.")
        for is_result, run in groupby(turns, lambda turn: turn.role == "tool"):
            if is_result and not self.habits.has_tool_role:
                messages.append(_results_message(list(run)))
            else:
                messages += [self._message(part) for turn in run for part in self._split_calls(turn)]
        return messages

    def _split_calls(self, turn: Turn) -> list[Turn]:
        """Some templates take only one call in a turn."""
        if self.habits.takes_several_calls or len(turn.calls) < 2:
            return [turn]
        first, *others = turn.calls
        return [replace(turn, calls=[first]), *(Turn("assistant", "", calls=[past]) for past in others)]

    def _message(self, turn: Turn) -> dict[str, Any]:
        """A turn as templates expect it."""
        fields = {
            "role": turn.role,
            "content": turn.content if isinstance(turn.content, str) else [_part_entry(part) for part in turn.content],
            "name": turn.name,
            "reasoning_content": turn.reasoning,
            "thinking": turn.reasoning,  # Some of Liquid's templates know it only by this name.
            "tool_call_id": self._call_id(turn.call_id) if turn.role == "tool" else None,
        }
        message: dict[str, Any] = {name: value for name, value in fields.items() if value is not None}
        if turn.calls and all(map(self._template_can_write, turn.calls)):
            message["tool_calls"] = [self._call_entry(past) for past in turn.calls]
        elif turn.calls:
            message["content"] += self._write_calls(turn.calls)
        return message

    def _template_can_write(self, past: PastCall) -> bool:
        if past.raw_arguments is not None:
            return self.habits.takes_text_arguments
        if isinstance(self.syntax, PythonSyntax) and not are_keywords(past.call.arguments):
            return False
        return self.habits.writes_calls

    def _call_id(self, call_id: str | None) -> str | None:
        if not self.habits.needs_short_ids:
            return call_id
        if call_id and len(call_id) == SHORT_ID_LENGTH and call_id.isascii() and call_id.isalnum():
            return call_id
        return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:SHORT_ID_LENGTH]

    def _call_entry(self, past: PastCall) -> dict[str, Any]:
        name, arguments = past.call
        if past.raw_arguments is not None:
            return call_entry(self._call_id(past.id), name, past.raw_arguments)
        quote = self.habits.unescaped_quote
        if quote:
            texts = {key: escaped_if_needed(value, quote) for key, value in arguments.items() if isinstance(value, str)}
            arguments = arguments | texts
        return call_entry(self._call_id(past.id), name, arguments)

    def _write_calls(self, calls: Sequence[PastCall]) -> str:
        opening = trusted(self.syntax.opening)
        closing = trusted(self.syntax.closing)
        texts = self.syntax.write([self._written(past) for past in calls])
        return (self.syntax.separator or "").join(opening + self._escape_markers(text) + closing for text in texts)

    def _written(self, past: PastCall) -> WrittenCall:
        if past.raw_arguments is not None:
            return WrittenCall(past.call.name, past.raw_arguments)
        return WrittenCall(past.call.name, self.syntax.write_arguments(past.call.arguments))

    def _escape_markers(self, calls_text: str) -> str:
        """A marker in an assistant's turn counts as the model's own, so one in an argument gets a JSON escape."""
        for marker in self.markers:
            calls_text = calls_text.replace(marker, marker.replace("<", "\\u003c"))
        return calls_text

    def _with_instructions(self, messages: Messages, tools: list[dict[str, Any]]) -> Messages:
        """Add the list of tools, and how to call them, to the system prompt."""
        instructions = _INSTRUCTIONS.format(
            tools="\n".join(to_json(tool["function"]) for tool in tools),
            example=self._write_calls([PastCall(None, ToolCall("name", {"key": "value"}))]),
        )
        first, *others = messages
        if first["role"] != "system":
            return [{"role": "system", "content": instructions}, *messages]
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *others]


def _results_message(results: list[Turn]) -> dict[str, Any]:
    """The user's turn that brings tools' results. Without its last sentence, a small model calls again and again."""
    blocks = [f"{trusted('<tool_response>')}\n{turn.content}\n{trusted('</tool_response>')}" for turn in results]
    return {"role": "user", "content": "\n".join([*blocks, _AFTER_RESULTS])}


def _part_entry(part: str | Image) -> dict[str, str]:
    return {"type": "image"} if isinstance(part, Image) else {"type": "text", "text": part}
