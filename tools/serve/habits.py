"""What a chat template does with tools. Templates do not declare it, so we find out by having them render a call."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from ...engine.prompts.chat_template import BrokenTemplateError
from ...engine.prompts.conversation import prompt_ids
from ..chat import Messages, user
from .calls.base import Syntax, ToolCall
from .calls.json_syntax import BareJsonSyntax, JsonSyntax, ListedJsonSyntax
from .calls.python_strings import QUOTES
from .calls.python_syntax import PythonSyntax
from .calls.xml_syntax import XmlSyntax
from .request import Function
from .toolset import Toolset

SHORT_ID_LENGTH = 9  # Mistral's templates insist on it.

_JSON = JsonSyntax()
_PYTHON = PythonSyntax()
SYNTAXES = (_PYTHON, XmlSyntax(), _JSON, JsonSyntax(padding=""), ListedJsonSyntax(), BareJsonSyntax())

# No template holds these words. If one shows in a prompt, the template has written what it was given.
_TOOL_NAME = "zq_tool"
_CALLED_NAME = "zq_called"
_TEXT = "zq_text"
_SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
_SHORT_ID = "0" * SHORT_ID_LENGTH


@dataclass(frozen=True)
class Habits:
    """The defaults are those of a template that knows nothing of tools."""

    syntax: Syntax = _JSON
    lists_tools: bool = False
    writes_calls: bool = False
    has_tool_role: bool = False
    takes_several_calls: bool = True  # One turn may hold them.
    takes_text_arguments: bool = False  # It writes arguments that are text, and no mapping.
    needs_short_ids: bool = False
    unescaped_quote: str | None = None  # It puts a string between a pair of these, and escapes nothing.


def tool_entry(function: Function) -> dict[str, Any]:
    fields = {"name": function.name, "description": function.description, "parameters": function.parameters}
    return {"type": "function", "function": {name: value for name, value in fields.items() if value is not None}}


def call_entry(call_id: str | None, name: str, arguments: dict[str, Any] | str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def find_habits(tokenizer: Any, markers: Container[str]) -> Habits:
    """`markers` are those that have a token of their own. They decide the syntax if the template shows none."""
    with_call = _render_calls(tokenizer, {"text": _TEXT})
    shown_syntax = _syntax_in(with_call)
    syntax = shown_syntax or (_PYTHON if _PYTHON.opening in markers else _JSON)
    with_tools = _render(tokenizer, user("?"))
    # A template that lists the tools may also teach a syntax which the server can't read.
    teaches_no_other = shown_syntax or syntax is _PYTHON or syntax.opening in with_tools
    if not (shown_syntax or (_TOOL_NAME in with_tools and teaches_no_other)):
        return Habits(syntax)

    writes_calls = _CALLED_NAME in with_call
    with_backslash = _render_calls(tokenizer, {"text": f"{_TEXT}\\"})
    unescaped_quotes = [quote for quote in QUOTES if f"={quote}{_TEXT}\\{quote})" in with_backslash]
    return Habits(
        syntax,
        lists_tools=_TOOL_NAME in with_tools,
        writes_calls=writes_calls,
        has_tool_role=_TEXT in _render_calls(tokenizer, {}, result=_TEXT),
        takes_several_calls=not writes_calls or bool(_render_calls(tokenizer, {}, count=2)),
        takes_text_arguments=writes_calls and _TEXT in _render_calls(tokenizer, _TEXT),
        needs_short_ids=writes_calls and not _render_calls(tokenizer, {}, call_id="call"),
        unescaped_quote=unescaped_quotes[0] if unescaped_quotes else None,
    )


def _syntax_in(prompt: str) -> Syntax | None:
    """The syntax whose grammar takes the sample call as the prompt has it, and which reads it back the same."""
    before_argument = prompt.rpartition(_TEXT)[0]
    for syntax in SYNTAXES:
        start = before_argument.rfind(syntax.opening)
        tools = Toolset(syntax, {_CALLED_NAME: _SCHEMA})
        if start >= 0 and tools.leading_calls(prompt[start:]).calls == [ToolCall(_CALLED_NAME, {"text": _TEXT})]:
            return syntax
    return None


def _render_calls(
    tokenizer: Any, arguments: dict[str, Any] | str, result: str = "", count: int = 1, call_id: str = _SHORT_ID
) -> str:
    calling = {"role": "assistant", "content": "", "tool_calls": [call_entry(call_id, _CALLED_NAME, arguments)] * count}
    return _render(tokenizer, [*user("?"), calling, {"role": "tool", "tool_call_id": call_id, "content": result}])


def _render(tokenizer: Any, messages: Messages) -> str:
    """The prompt as text. It is empty if the template refuses the messages, which is an answer too."""
    tools = [tool_entry(Function(_TOOL_NAME, description="", parameters=_SCHEMA))]
    try:
        ids = prompt_ids(tokenizer, messages, variables={"tools": tools})
    except BrokenTemplateError:
        raise
    except (ValueError, TypeError):
        return ""
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)
