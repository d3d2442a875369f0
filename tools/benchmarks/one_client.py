"""How much of generate()'s speed one streaming client keeps, in each protocol that holds a conversation."""

import re
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from ..chat import Messages
from .server_process import stream_events

GENERATE = "generate()"
ROUTES = ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat")

PAUSE_SECONDS = 0.05
"""After an answer, the engine's threads spin for a moment. The next contender, in another process, waits that out."""

Speeds = dict[str, float]
"""The tokens a second of generate(), and of each route."""

_NEW_TOKENS = re.compile(r'"(?:completion_tokens|output_tokens|eval_count)":(\d+)')


def speeds_in_turns(
    generate: Callable[[Messages], int], port: int, conversations: list[Messages], max_new_tokens: int
) -> Speeds:
    """Time `generate` and each route. The first conversation only warms them up.

    All answer one conversation before any answers the next, so that a slow spell of the machine falls on all of them.
    """
    lineup = deque([GENERATE, *ROUTES])
    tokens: Counter[str] = Counter()
    seconds = dict.fromkeys(lineup, 0.0)
    for turn, messages in enumerate(conversations):
        for name in lineup:
            time.sleep(PAUSE_SECONDS)
            started = time.perf_counter()
            length = generate(messages) if name == GENERATE else chat(port, name, messages, max_new_tokens)
            if turn:
                seconds[name] += time.perf_counter() - started
                tokens[name] += length
        lineup.rotate(-1)  # Each takes its turn at going first.
    return {name: tokens[name] / seconds[name] for name in seconds}


def chat(port: int, route: str, messages: Messages, max_new_tokens: int) -> int:
    """Read one greedy answer to its end, and return its length in tokens as the server counts it."""
    # Each route has a scope of its own, so that it never drafts from the same answer on another route.
    request = _request(route, messages, max_new_tokens) | {"stream": True, "cache_salt": route}
    events = list(stream_events(port, route, request))
    counts = _NEW_TOKENS.findall("".join(events[-2:]))  # In Anthropic's protocol, one event follows the usage.
    if not counts:
        raise RuntimeError(f"The server's answer ends without its usage: {''.join(events)[-500:]}")
    return int(counts[-1])


def _request(route: str, messages: Messages, max_new_tokens: int) -> dict[str, Any]:
    if route == "/api/chat":
        return {"messages": messages, "options": {"num_predict": max_new_tokens, "temperature": 0}}
    if route == "/v1/responses":
        return {"input": messages, "max_output_tokens": max_new_tokens, "temperature": 0}
    request = {"messages": messages, "max_tokens": max_new_tokens, "temperature": 0}
    return request if route == "/v1/messages" else request | {"stream_options": {"include_usage": True}}
