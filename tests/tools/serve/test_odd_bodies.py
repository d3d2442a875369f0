"""A body with any value in any place is answered or refused, and never fails the server."""

import copy
import random

import pytest
from servers import serve

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
FUNCTION = {"name": "f", "description": "Does it.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
TEXT = {"type": "text", "text": "Hi"}
USER = {"role": "user", "content": "Hi"}
CALLING = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}
MESSAGES = [USER, CALLING, {"role": "tool", "content": "2"}, {"role": "assistant", "content": "It is"}]
BLOCKS = [{"type": "thinking", "thinking": "Hm."}, TEXT, {"type": "tool_use", "id": "1", "name": "f", "input": {}}]
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [TEXT], "is_error": True}
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
    {"type": "reasoning", "summary": [TEXT]},
    {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "2"},
]
OPTIONS = {"num_predict": 2, "stop": ["x"], "seed": 1, "temperature": 1, "repeat_penalty": 1.1, "repeat_last_n": 4}
BODIES = {
    "/v1/chat/completions": {"messages": MESSAGES, "tools": TOOLS, "continue_final_message": True, "stream": False},
    "/v1/completions": {"prompt": [[5, 6]], "echo": True, "logprobs": 1, "max_tokens": 2, "n": 2, "stream": False},
    "/v1/responses": {
        "input": ITEMS,
        "tools": [{"type": "function", **FUNCTION}],
        "tool_choice": {"type": "function", "name": "f"},
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
        "stream": False,
    },
    "/v1/messages": {
        "system": [TEXT],
        "messages": [USER, {"role": "assistant", "content": BLOCKS}, {"role": "user", "content": [RESULT, TEXT]}],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "auto"},
        "max_tokens": 2,
        "stream": False,
    },
    "/api/chat": {"messages": MESSAGES, "tools": TOOLS, "think": True, "options": OPTIONS},
    "/api/generate": {"prompt": "Hi", "system": "Be brief.", "format": SCHEMA, "images": [], "options": OPTIONS},
}
ODD_VALUES = [None, True, 0, -1, 2**70, 1.5, "", "x", "assistant", [], [[]], [None], ["x"], {}, {"type": []}, [{}]]


def places(value):
    """Each container within a JSON value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.fixture(scope="module")
def served(shared_model):
    with serve(shared_model("lfm2"), max_new_tokens=2) as served:
        yield served


@pytest.mark.parametrize("route", BODIES)
def test_no_body_fails_the_server(served, caplog, route):
    rng = random.Random(route)
    assert served.http.post(route, json=BODIES[route]).status_code == 200
    for _ in range(60):
        body = copy.deepcopy(BODIES[route])
        container, key = rng.choice(list(places(body)))
        container[key] = rng.choice(ODD_VALUES)
        assert served.http.post(route, json=body).status_code in (200, 400), body
    assert "Traceback" not in caplog.text
