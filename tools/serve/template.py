"""A conversation with tools, through a chat template that may know nothing of them."""

import inspect
import json
from typing import Any

from ..chat import prompt_ids, user
from .calls.syntax import JsonSyntax, PythonSyntax, Syntax, ToolCall
from .errors import ApiError, blaming
from .protocols.openai.requests import ChatRequest, Message, PastCall
from .spelling import END_THINK, THINK, Spelling

_PROBE = "zq_probe"
_INSTRUCTIONS = "You can call these functions:\n{tools}\n\nTo call one, answer in this form:\n{example}"


class Template:
    """What the backbone's template would drop is written into the turns' text."""

    def __init__(self, tokenizer: Any, spelling: Spelling) -> None:
        self.tokenizer = tokenizer
        self.syntax: Syntax = PythonSyntax() if PythonSyntax.opening in spelling.markers else JsonSyntax()
        self.reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages", "conversations"}
        function = {"name": _PROBE, "description": "", "parameters": {"type": "object", "properties": {}}}
        listed = self._probe(user("?"), tools=[{"type": "function", "function": function}])
        # A template that teaches another syntax than the one we read is not given the tools.
        same_syntax = isinstance(self.syntax, PythonSyntax) or self.syntax.opening in listed
        self.lists_tools = _PROBE in listed and same_syntax
        call = {"id": "call", "type": "function", "function": {"name": _PROBE, "arguments": {}}}
        turns = [*user("?"), {"role": "assistant", "content": "", "tool_calls": [call]}]
        answered = self._probe([*turns, {"role": "tool", "tool_call_id": "call", "content": _PROBE.upper()}])
        self.writes_calls = self.lists_tools and _PROBE in answered
        self.has_tool_role = self.lists_tools and _PROBE.upper() in answered

    def _probe(self, turns: list[Any], **variables: Any) -> str:
        """The prompt as text. Empty if the template refuses it, which is an answer too."""
        try:
            return self.tokenizer.decode(prompt_ids(self.tokenizer, turns, variables=variables))
        except (ValueError, TypeError):
            return ""

    def prompt(self, request: ChatRequest) -> list[int]:
        variables = dict(request.chat_template_kwargs)
        if taken := sorted(variables.keys() & self.reserved):
            raise ApiError(f"chat_template_kwargs can't set {taken[0]}. Leave it out.", "chat_template_kwargs")
        tools = [tool.model_dump(exclude_none=True) for tool in request.tools]
        with blaming("messages"):
            turns = [self._turn(message) for message in request.messages]
            if tools and self.lists_tools:
                variables["tools"] = tools
            elif tools:
                turns = self._instructed(turns, tools)
            return prompt_ids(self.tokenizer, turns, variables=variables)

    def thinking(self, prompt: list[int]) -> bool | None:
        """Whether the prompt leaves the reasoning open, or has closed it. None if it does neither."""
        end = self.tokenizer.decode(prompt[-16:]).rstrip()
        return True if end.endswith(THINK) else False if end.endswith(END_THINK) else None

    def _turn(self, message: Message) -> dict[str, Any]:
        turn = message.model_dump(exclude_none=True, exclude={"tool_calls"})
        if isinstance(message.content, list):
            if message.role != "user" or message.tool_calls:
                raise ValueError("Only a user's turn, without tool_calls, may have images. Move them there.")
            turn["content"] = [{"type": "image"} if "url" in part else part for part in message.content]
        if message.role == "developer":
            turn["role"] = "system"
        if message.role == "tool" and not self.has_tool_role:
            return {"role": "user", "content": f"<tool_response>\n{message.content}\n</tool_response>"}
        calls = [(past.id, _read_call(past)) for past in message.tool_calls or ()]
        if calls and self.writes_calls:
            turn["tool_calls"] = [{"id": name, "type": "function", "function": call._asdict()} for name, call in calls]
        elif calls:
            turn["content"] += self.syntax.write([call for _, call in calls])
        return turn

    def _instructed(self, turns: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        text = _INSTRUCTIONS.format(tools=listed, example=self.syntax.write([ToolCall("name", {"key": "value"})]))
        if turns[0]["role"] != "system":
            return [{"role": "system", "content": text}, *turns]
        return [turns[0] | {"content": f"{turns[0]['content']}\n\n{text}"}, *turns[1:]]


def _read_call(past: PastCall) -> ToolCall:
    try:
        arguments = json.loads(past.function.arguments or "{}")
    except ValueError as error:
        raise ValueError(f"The arguments of the call of {past.function.name} are not JSON: {error}.") from error
    if not isinstance(arguments, dict):
        raise ValueError(f"The arguments of the call of {past.function.name} must be a JSON object.")
    return ToolCall(past.function.name, arguments)
