"""Turns a conversation with tools into a prompt, through a chat template that may know nothing of tools."""

import inspect
from collections.abc import Sequence
from typing import Any

from ...engine.prompts.chat_template import BrokenTemplateError
from ...engine.prompts.control_tokens import trusted
from ...engine.prompts.conversation import prompt_ids
from ..chat import Messages, user
from .calls.base import Syntax, ToolCall, to_json
from .calls.json_syntax import JsonSyntax
from .calls.python_syntax import PythonSyntax
from .errors import ApiError, blaming
from .request import Conversation, Function, Image, PastCall, Turn
from .spelling import END_THINK, THINK, Spelling

_PROBE = "zq_probe"
"""A word that no template holds. If it shows in a prompt, the template has written what it was given."""

_INSTRUCTIONS = "You can call these functions:\n{tools}\n\nTo call one, answer in this form:\n{example}"
_TOKENS_OF_A_MARKER = 16  # A marker and the whitespace after it take no more.


class Template:
    """The backbone's chat template. What it would drop of tools, calls and results is written into the turns' text.

    In such text only the server's own markers are `trusted`, so that the client's words stay words.
    """

    def __init__(self, tokenizer: Any, spelling: Spelling) -> None:
        self.tokenizer = tokenizer
        self.markers = spelling.markers
        self.syntax: Syntax = PythonSyntax() if PythonSyntax.opening in spelling.markers else JsonSyntax()
        self.reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages", "conversations"}
        self.mentions_thinking = THINK in str(tokenizer.chat_template)
        self.lists_tools = self._probe_tool_list()
        self.writes_calls = self.lists_tools and _PROBE in self._probe_call(_PROBE, result="")
        self.has_tool_role = self.lists_tools and _PROBE in self._probe_call("f", result=_PROBE)

    def _probe(self, messages: Messages, **variables: Any) -> str:
        """The prompt as text. It is empty if the template refuses the messages, which is an answer too."""
        try:
            return self.tokenizer.decode(prompt_ids(self.tokenizer, messages, variables=variables))
        except BrokenTemplateError:
            raise
        except (ValueError, TypeError):
            return ""

    def _probe_tool_list(self) -> bool:
        """Whether the template lists the tools, and teaches no other syntax than the one that the server reads."""
        function = Function(_PROBE, description="", parameters={"type": "object", "properties": {}})
        prompt = self._probe(user("?"), tools=[_tool_entry(function)])
        same_syntax = isinstance(self.syntax, PythonSyntax) or self.syntax.opening in prompt
        return _PROBE in prompt and same_syntax

    def _probe_call(self, name: str, result: str) -> str:
        call = {"role": "assistant", "content": "", "tool_calls": [_call_entry(PastCall("call", ToolCall(name, {})))]}
        return self._probe([*user("?"), call, {"role": "tool", "tool_call_id": "call", "content": result}])

    def prompt(self, conversation: Conversation) -> list[int]:
        variables = dict(conversation.variables)
        reserved = sorted(variables.keys() & self.reserved)
        if reserved:
            raise ApiError(f"chat_template_kwargs can't set {reserved[0]}. Leave it out.", "chat_template_kwargs")
        tools = [_tool_entry(function) for function in conversation.functions]
        with blaming("messages"):
            messages = [self._message(turn) for turn in conversation.turns]
            if tools and self.lists_tools:
                variables["tools"] = tools
            elif tools:
                messages = self._with_instructions(messages, tools)
            return prompt_ids(self.tokenizer, messages, variables=variables)

    def thinking(self, prompt: list[int]) -> bool | None:
        """True if the prompt leaves the reasoning open, False if it has closed it, and None if it does neither."""
        ending = self.tokenizer.decode(prompt[-_TOKENS_OF_A_MARKER:]).rstrip()
        if ending.endswith(THINK):
            return True
        if ending.endswith(END_THINK):
            return False
        return None

    def _message(self, turn: Turn) -> dict[str, Any]:
        """A turn as templates expect it."""
        if isinstance(turn.content, list) and turn.role != "user":
            raise ValueError("Only a user's turn may have images. Move them there.")
        if turn.calls and turn.role != "assistant":
            raise ValueError("Only an assistant's turn may have tool_calls. Move them there.")
        if turn.role == "tool" and not self.has_tool_role:
            result = f"{trusted('<tool_response>')}\n{turn.content}\n{trusted('</tool_response>')}"
            return {"role": "user", "content": result}

        message = _without_nones(
            role=turn.role,
            content=turn.content if isinstance(turn.content, str) else [_part_entry(part) for part in turn.content],
            name=turn.name,
            reasoning_content=turn.reasoning,
            tool_call_id=turn.call_id,
        )
        if turn.calls and self.writes_calls:
            message["tool_calls"] = [_call_entry(past) for past in turn.calls]
        elif turn.calls:
            message["content"] += self._write_calls([past.call for past in turn.calls])
        return message

    def _write_calls(self, calls: Sequence[ToolCall]) -> str:
        opening = trusted(self.syntax.opening)
        closing = trusted(self.syntax.closing)
        written = [opening + self._escape_markers(text) + closing for text in self.syntax.write(calls)]
        return (self.syntax.separator or "").join(written)

    def _escape_markers(self, calls_text: str) -> str:
        """A marker in an assistant's turn counts as the model's own, so one in an argument gets a JSON escape."""
        for marker in self.markers:
            calls_text = calls_text.replace(marker, marker.replace("<", "\\u003c"))
        return calls_text

    def _with_instructions(self, messages: Messages, tools: list[dict[str, Any]]) -> Messages:
        """Add the list of tools, and how to call them, to the system prompt."""
        instructions = _INSTRUCTIONS.format(
            tools="\n".join(to_json(tool["function"]) for tool in tools),
            example=self._write_calls([ToolCall("name", {"key": "value"})]),
        )
        first, *others = messages
        if first["role"] != "system":
            return [{"role": "system", "content": instructions}, *messages]
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *others]


def _without_nones(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _tool_entry(function: Function) -> dict[str, Any]:
    return {"type": "function", "function": _without_nones(**vars(function))}


def _call_entry(past: PastCall) -> dict[str, Any]:
    return {"id": past.id, "type": "function", "function": past.call._asdict()}


def _part_entry(part: str | Image) -> dict[str, str]:
    return {"type": "image"} if isinstance(part, Image) else {"type": "text", "text": part}
