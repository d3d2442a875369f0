"""A seeded mix of requests in all protocols at once, of which a tenth leave early or are malformed."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import pytest
from clients import CLIENTS, REFUSALS, Question
from helpers import run
from servers import ENDLESS, chat_ids, openai, text_of

SCHEMA = {"type": "array", "items": {"type": "integer"}, "maxItems": 3}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": SCHEMA}}}}]
# What a request asks for, and the same in generate()'s terms, where it has any.
KINDS = [
    ({}, {}),
    ({"logprobs": True}, {}),
    ({"temperature": 0.8, "seed": 3, "n": 2}, {"temperature": 0.8, "seed": 3}),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, {"json_schema": SCHEMA}),
    ({"tools": TOOLS, "tool_choice": "required", "max_tokens": 70}, None),
    ({"frequency_penalty": 1.0, "stop": "e"}, None),
]


# Every other request goes through one of the `CLIENTS`, and asks for one of these.
QUESTIONS = [
    ({}, {}),
    ({"sampling": {"temperature": 0.8, "seed": 3}}, {"temperature": 0.8, "seed": 3}),
    ({"schema": SCHEMA}, {"json_schema": SCHEMA}),
    ({"tools": {"f": {"type": "object", "properties": {"a": SCHEMA}}}}, None),
]


class Request(NamedTuple):
    messages: list
    options: dict
    local: dict | None
    count: int
    fate: str
    client: type | None


def make_requests(count, seed):
    rng = random.Random(seed)
    requests = []
    for _ in range(count):
        system = {"role": "system", "content": f"Rule {rng.randrange(6)}. " * rng.choice([1, 30])}
        messages = [system, {"role": "user", "content": str(rng.randrange(10**6))}]
        fate = rng.choices(["whole", "streamed", "dropped", "malformed"], [9, 9, 1, 1])[0]
        client = rng.choice(CLIENTS) if rng.random() < 0.5 else None
        options, local = rng.choice(QUESTIONS if client else KINDS)
        requests.append(Request(messages, options, local, rng.randrange(8, 24), fate, client))
    return requests


def ask(served, request):
    """The first answer's text and arguments, or None for a request that must get none."""
    messages, options, _, count, fate, client = request
    if client and fate != "dropped":
        return ask_client(client(served), request)
    options = {"max_tokens": count} | options
    if fate == "dropped":
        route = client.route if client else "/v1/chat/completions"
        bodies = {
            "/v1/responses": {"input": messages, "max_output_tokens": 900, **ENDLESS},
            "/api/chat": {"messages": messages, "options": {"num_predict": 900, **ENDLESS}},
        }
        body = bodies.get(route, {"messages": messages, "max_tokens": 900, **ENDLESS})
        with served.post(route, body | {"stream": True}) as connection:
            connection.recv(count % 2)  # half of them wait for the first byte
        return None
    if fate == "malformed":
        try:
            return served.chat(messages, **options | {"top_p": 2})
        except openai.BadRequestError:
            return None
    if fate == "whole":
        parts = [served.chat(messages, **options).choices[0].message]
    else:
        chunks = served.chat(messages, stream=True, **options)
        parts = [one.delta for chunk in chunks for one in chunk.choices if one.index == 0]
    calls = [call.function.arguments for part in parts for call in part.tool_calls or ()]
    return "".join(part.content or "" for part in parts), calls


def ask_client(client, request):
    system, text = (message["content"] for message in request.messages)
    question = Question(text, system, max_tokens=request.count, stream=request.fate == "streamed", **request.options)
    if request.fate == "malformed":
        with pytest.raises(REFUSALS, match="top_p"):
            client.ask(replace(question, sampling={"top_p": 2}))
        return None
    answer = client.ask(question)
    return answer.content, answer.calls


def alone(served, model, tok, request):
    messages, _, local, count, fate, _ = request
    if fate in ("dropped", "malformed"):
        return None
    if local is None:
        return ask(served, request)
    prompt = chat_ids(tok, messages)
    return text_of(tok, run(model, prompt, max_new_tokens=count, **local).sequences[0, len(prompt) :]), []


def ask_together(served, requests, clients=12):
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(lambda request: ask(served, request), requests))
