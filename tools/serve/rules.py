"""What holds for every answer of a request: its schema, its tools, its reasoning and its stop strings."""

from dataclasses import dataclass, field
from typing import Any

from ...engine.structure.guides import SchemaGuide
from ...engine.structure.schemas import read_schema
from .errors import ApiError, blaming
from .guide import ReplyGuide
from .reader import Reader
from .request import Conversation
from .spelling import THINK, Spelling
from .template import Template
from .toolset import Toolset, schema_size, select_tools


@dataclass(frozen=True)
class Rules:
    """The defaults are those of a raw prompt, whose answer is only text or JSON."""

    schema: dict[str, Any] | None
    stops: list[str]
    tools: Toolset | None = None
    thinking: bool | None = False  # See `Reader`.
    may_think: bool = False  # The answer may reason first, even if it must be JSON or a call.
    starts_text: bool = False  # The answer is a text of its own, and does not continue its prompt's.
    barred: str | None = None  # This marker would open a call, which the answer may not make.
    banned_tokens: list[int] = field(default_factory=list)

    @property
    def schema_bytes(self) -> int:
        format_bytes = 0 if self.schema is None else schema_size(self.schema)
        tool_bytes = schema_size(self.tools.schemas) if self.tools else 0
        return format_bytes + tool_bytes

    def guide(self, spelling: Spelling, room: int) -> ReplyGuide | None:
        """A guide for answers of up to `room` tokens, if they need one. Making it is slow."""
        if self.schema is None and not self.tools:
            return None
        json = None
        if self.schema is not None:
            with blaming("response_format"):
                json = SchemaGuide(read_schema(self.schema), spelling.tokenizer, spelling.eos, spelling.vocabulary.size)
        with blaming("tools" if self.tools else "response_format"):
            return ReplyGuide(spelling, json, self.tools, room, self.thinking, self.may_think)

    def reader(self) -> Reader:
        bound = self.schema is not None or bool(self.tools and self.tools.required)
        return Reader(
            self.stops, self.thinking, bound=bound, tools=self.tools, barred=self.barred, starts_text=self.starts_text
        )


def chat_rules(
    template: Template, conversation: Conversation, prompt: list[int], schema: dict[str, Any] | None, stops: list[str]
) -> Rules:
    """The rules for the answers to a conversation, which the template has made this prompt of."""
    syntax = template.syntax
    tools = select_tools(conversation, syntax)
    if tools and tools.required:
        schema = None
        stops = []
    thinking = template.thinking(prompt, conversation)
    continues_content = conversation.continues and bool(conversation.turns[-1].content) and not thinking
    if continues_content and schema is not None:
        message = "A schema can't be applied to a turn that is continued. Leave out the schema, or the last turn."
        raise ApiError(message, "response_format")

    must_not_call = conversation.forbids_calls and syntax.has_marker
    banned = [syntax.opening] if must_not_call else []
    if template.asks_for_thinking(conversation) is False:
        banned.append(THINK)
    return Rules(
        schema,
        stops,
        tools,
        # A new answer may open its reasoning even after a prompt that has closed one.
        thinking=False if continues_content else thinking or None,
        may_think=template.mentions_thinking and thinking is None,
        starts_text=not conversation.continues,
        barred=syntax.opening if must_not_call and schema is None else None,
        banned_tokens=[template.markers[marker] for marker in banned if marker in template.markers],
    )
