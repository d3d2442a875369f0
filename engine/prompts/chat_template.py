"""A backbone's chat template, rewritten to mark the control tokens that it writes.

Templates differ in what they read and write, and they do not declare it. We find out by rendering sample
conversations, once for each template.
"""

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

from jinja2 import Environment, TemplateError, TemplateSyntaxError

from .control_tokens import MARK, ControlTokens, any_of, secret_mark
from .turns import Turn, map_text, with_parts, with_string

# Some templates build a token from pieces, as in '<|' + role + '|>'. This mark stands before the first piece.
_PIECE_MARK = secret_mark()
# This word shows where a text went. It is made of digits, which no filter or quoting changes.
_TRACER = str(10**18 + secrets.randbelow(10**18))
_RENDERING_ERRORS = (TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError)

_SYSTEM, _USER, _ASSISTANT = ({"role": role, "content": "Hello"} for role in ("system", "user", "assistant"))
_CALL_ID = "call00001"  # Mistral's templates insist on nine characters
_CALL = {"id": _CALL_ID, "type": "function", "function": {"name": "f", "arguments": {"x": "y"}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "tool_call_id": _CALL_ID, "content": "Hello"}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "Hello"}}}
_TOOL = {"type": "function", "function": {"name": "f", "description": "Hello", "parameters": _PARAMETERS}}
_SAMPLE_BY_ROLE: dict[str, list[Turn]] = {
    "user": [_USER],
    "system": [_SYSTEM, _USER],
    "assistant": [_USER, _ASSISTANT, _USER],
    "tool": [_USER, _CALLING, _RESULT],
}
_IMAGE_SAMPLE: list[Turn] = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hello"}]}]
_SAMPLE_VARIABLES: tuple[dict[str, Any], ...] = ({}, {"tools": [_TOOL], "enable_thinking": False})

ContentForm = Callable[[Turn], Turn]


class BrokenTemplateError(ValueError):
    """The fault is in the backbone's chat template, and no other conversation would do better."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"The backbone's chat template is broken or cut short: {cause}. Download the model again, or mend its "
            "chat_template.jinja (or the chat_template in its tokenizer_config.json)."
        )


class ChatTemplate:
    """One Jinja template of one tokenizer. Get it from `template_of`, which remembers what was found out."""

    def __init__(self, tokenizer: Any, source: str) -> None:
        self.tokenizer = tokenizer
        self._source = source
        self._token_variables: dict[str, str] = {}  # bos_token and the like
        self._built_token_start = re.compile("(?!)")
        self._forms = {role: self._readable_forms(role) for role in _SAMPLE_BY_ROLE}
        self.control_tokens = ControlTokens(tokenizer, self._render_samples())
        self._mark_source(source)

    def render(self, turns: Sequence[Turn], variables: Mapping[str, Any]) -> str:
        """Return the prompt as text, with a mark before each control token that the template wrote."""
        turns = [self._in_readable_form(turn) for turn in turns]
        try:
            return self._render(turns, variables)
        except _RENDERING_ERRORS as error:
            cause = str(error).replace(MARK, "").replace(_PIECE_MARK, "")
            is_deliberate = type(error) is TemplateError  # the template called raise_exception()
            if not is_deliberate and not self.writes_users_text:
                raise BrokenTemplateError(f"it fails on any message ({cause})") from error
            raise ValueError(f"The backbone's chat template refuses these turns ({cause}). Change them.") from error

    def mentions(self, text: str) -> bool:
        return text in self._source

    @property
    def writes_users_text(self) -> bool:
        return bool(self._forms["user"])

    def dropped_turns(self, turns: Sequence[Turn], variables: Mapping[str, Any]) -> list[int]:
        """Return the indices of the turns that have text which the template leaves out of the prompt."""
        turn_of_text: list[int] = []

        def trace(turn_index: int, text: str) -> str:
            if not text.strip():
                return text
            turn_of_text.append(turn_index)
            return f"{text}{_TRACER}{len(turn_of_text) - 1}."

        traced = [map_text(turn, partial(trace, index)) for index, turn in enumerate(turns)]
        written = set(map(int, re.findall(rf"{_TRACER}(\d+)\.", self.render(traced, variables))))
        return sorted({turn_index for number, turn_index in enumerate(turn_of_text) if number not in written})

    @cached_property
    def turn_endings(self) -> dict[int, list[int]]:
        """Map each control token that ends a message to the ids of the white space that the template adds to it."""
        endings = {}
        ending = re.compile(self.control_tokens.marked_token.pattern + r"(\s*)")
        for role in ("system", "assistant"):
            traced = [self._in_readable_form(turn | {"content": _TRACER}) for turn in _SAMPLE_BY_ROLE[role]]
            for between_messages in self._try(traced, {}).split(_TRACER)[1:-1]:
                match = ending.search(between_messages)
                if match:
                    token_id = self.tokenizer.convert_tokens_to_ids(match[1])
                    ids = self.control_tokens.encode(match[0])
                    endings[token_id] = ids[1:] if ids[0] == token_id else []
        return endings

    def _render(self, turns: Sequence[Turn], variables: Mapping[str, Any]) -> str:
        text = self.tokenizer.apply_chat_template(
            list(turns),
            chat_template=self._source,
            add_generation_prompt=True,
            tokenize=False,
            **{**self._token_variables, **variables},
        )
        text = text.replace(json.dumps(MARK).strip('"'), MARK)  # tojson(ensure_ascii=true) escapes a mark
        return self._built_token_start.sub(MARK, text).replace(_PIECE_MARK, "")

    def _try(self, turns: Sequence[Turn], variables: Mapping[str, Any]) -> str:
        """Render a sample. A template may well refuse one, and then it writes nothing."""
        try:
            return self._render(turns, variables)
        except TemplateSyntaxError as error:
            raise BrokenTemplateError(f"line {error.lineno}: {str(error.message).rstrip('.')}") from error
        except _RENDERING_ERRORS:
            return ""

    def _readable_forms(self, role: str) -> list[ContentForm]:
        """Find the forms of content, a string or a list of parts, in which the template reads this role's text."""
        sample = _SAMPLE_BY_ROLE[role]

        def reads(form: ContentForm, form_of_others: ContentForm) -> bool:
            turns = [
                form(turn | {"content": _TRACER}) if turn["role"] == role else form_of_others(turn) for turn in sample
            ]
            text = self._try(turns, {})
            prints_the_list = re.search(rf"""text['"]: ['"]{_TRACER}""", text)
            return _TRACER in text and not prints_the_list

        forms: list[ContentForm] = [with_string, with_parts]
        return [form for form in forms if any(reads(form, form_of_others) for form_of_others in forms)]

    def _in_readable_form(self, turn: Turn) -> Turn:
        content = turn.get("content")
        if not isinstance(content, str | list):
            return turn
        readable = self._forms.get(turn.get("role", "")) or self._forms["user"]
        current = with_string if isinstance(content, str) else with_parts
        return readable[0](turn) if readable and current not in readable else turn

    def _render_samples(self) -> str:
        conversations = [list(map(self._in_readable_form, sample)) for sample in _SAMPLE_BY_ROLE.values()]
        conversations.append(_IMAGE_SAMPLE)
        return "\n".join(self._try(turns, variables) for turns in conversations for variables in _SAMPLE_VARIABLES)

    def _mark_source(self, source: str) -> None:
        """From here on, the template marks the control tokens that it spells out, or builds from pieces."""
        control = self.control_tokens
        self._source = _map_literals(source, control.mark)
        self._token_variables = {
            name: control.mark(value)
            for name, value in self.tokenizer.special_tokens_map.items()
            if isinstance(value, str)
        }
        samples = self._render_samples()
        built = [token for token in control.spellings.values() if samples.count(token) > samples.count(MARK + token)]
        if not built:
            return
        # A first piece has a built token's first two characters, or is its first character at the end of a literal.
        first_two = any_of({token[:2] for token in built})
        first = any_of({token[0] for token in built})
        first_piece = re.compile(rf"(?<!{MARK})(?={first_two}|(?:{first})\Z)")
        self._source = _map_literals(self._source, lambda literal: first_piece.sub(_PIECE_MARK, literal))
        self._built_token_start = re.compile(f"{_PIECE_MARK}(?={any_of(built)})")


def _map_literals(source: str, change: Callable[[str], str]) -> str:
    """Apply `change` to a template's fixed text and to its string literals, and leave its code alone."""
    environment = Environment(keep_trailing_newline=True)
    pieces = []
    for _, kind, piece in environment.lex(source):
        if kind == "data":
            pieces.append(change(piece))
        elif kind == "string":
            literal = piece[1:-1].encode("ascii", "backslashreplace").decode("unicode-escape")  # as Jinja reads it
            pieces.append(repr(change(literal)))
        elif piece.startswith(("{%-", "{{-", "{#-")):
            pieces.append(" " + piece)  # the lexer drops the space before such a tag, which may follow a brace
        else:
            pieces.append(piece)
    return "".join(pieces)


def template_of(tokenizer: Any, tools: Any = None) -> ChatTemplate:
    """Return the tokenizer's chat template. Some tokenizers have another one for conversations with `tools`."""
    source = tokenizer.get_chat_template(None, tools)
    return _remembered_template(tokenizer, source, _token_settings(tokenizer))


def control_tokens_of(tokenizer: Any) -> ControlTokens:
    if tokenizer.chat_template:
        return template_of(tokenizer).control_tokens
    return _remembered_control_tokens(tokenizer, _token_settings(tokenizer))


def _token_settings(tokenizer: Any) -> tuple[int, str]:
    """This is part of a cache's key, so that a tokenizer which has been given new tokens is looked at again."""
    return len(tokenizer.added_tokens_decoder), str(tokenizer.special_tokens_map)


@lru_cache(maxsize=8)
def _remembered_template(tokenizer: Any, source: str, token_settings: tuple[int, str]) -> ChatTemplate:
    return ChatTemplate(tokenizer, source)


@lru_cache(maxsize=8)
def _remembered_control_tokens(tokenizer: Any, token_settings: tuple[int, str]) -> ControlTokens:
    return ControlTokens(tokenizer)
