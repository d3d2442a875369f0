"""Tool calls as JSON objects, each on a line of its own between its markers.

<tool_call>
{"name": "weather", "arguments": {"city": "Paris"}}
</tool_call>
"""

import json
from collections.abc import Sequence

from .base import Schemas, Syntax, ToolCall, compiled_schema, to_json


class JsonSyntax(Syntax):
    opening = "<tool_call>"
    closing = "</tool_call>"
    separator = "\n"

    def grammar(self, schemas: Schemas, parallel: bool) -> str:
        alternatives = []
        rules = []
        for number, (name, schema) in enumerate(schemas.items()):
            before_arguments = f'{to_json(name)}, "arguments": '
            alternatives.append(f"{to_json(before_arguments)} arguments{number}")
            rules.append(f"arguments{number}: %json {to_json(compiled_schema(schema))}")
        return "\n".join([r'start: "\n{\"name\": " call "}\n"', f"call: {' | '.join(alternatives)}", *rules])

    def read(self, text: str) -> list[ToolCall]:
        return [ToolCall(**json.loads(text))]

    def write(self, calls: Sequence[ToolCall]) -> list[str]:
        return [f"\n{to_json(call._asdict())}\n" for call in calls]
