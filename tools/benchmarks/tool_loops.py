"""Play agents' tasks against an OpenAI-compatible server on loopback, and count those that it finishes correctly.

python -m diffusion_lfm.tools.benchmarks.tool_loops --port 8000
"""

import http.client
import json
import re
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from .server_process import HOST, TIMEOUT_SECONDS
from .tool_tasks import TASK_SETS, Call, Json, Task, TaskSet

SYSTEM_PROMPT = "You are a helpful assistant. Keep your answers to one short sentence."
OPTIONS = {"temperature": 0, "max_tokens": 96, "chat_template_kwargs": {"enable_thinking": False}}

Ask = Callable[[list[Json], list[Json]], Json]
"""Takes the messages and the tools, and gives the server's first choice."""


class Outcome(NamedTuple):
    is_correct: bool
    detail: str  # This is the final answer, or the call that ended the task.


def play(ask: Ask, tools: list[Json], task: Task) -> Outcome:
    """A task is correct if the model makes each needed call once and no other, and ends with the expected words."""
    messages = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": task.request}]
    needed = list(task.calls)
    choice = ask(messages, tools)
    while choice["message"].get("tool_calls"):
        messages.append(choice["message"])
        for made in choice["message"]["tool_calls"]:
            call = next((call for call in needed if _is_same_call(made["function"], call)), None)
            if call is None:
                return Outcome(False, f"a wrong or repeated call: {made['function']}")
            needed.remove(call)
            messages.append({"role": "tool", "tool_call_id": made["id"], "content": json.dumps(call.result)})
        choice = ask(messages, tools)

    answer = choice["message"].get("content") or ""
    has_words = all(re.search(rf"\b{re.escape(word)}\b", answer, re.IGNORECASE) for word in task.answer)
    is_prose = "{" not in answer  # A call that comes back as text is no answer, though it may have the words.
    return Outcome(has_words and is_prose and not needed and choice["finish_reason"] == "stop", repr(answer))


def _is_same_call(function: Json, call: Call) -> bool:
    try:
        arguments = json.loads(function["arguments"])
    except ValueError:  # The server has cut the call short.
        return False
    return function["name"] == call.name and _ignoring_case(arguments) == _ignoring_case(call.arguments)


def _ignoring_case(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _ignoring_case(argument) for name, argument in value.items()}
    return value.lower() if isinstance(value, str) else value


def ask_server(port: int, messages: list[Json], tools: list[Json]) -> Json:
    body = json.dumps({"model": "any", "messages": messages, "tools": tools, **OPTIONS})
    with closing(http.client.HTTPConnection(HOST, port, timeout=TIMEOUT_SECONDS)) as connection:
        connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        text = response.read().decode()
    if response.status != http.client.OK:
        raise RuntimeError(f"The server answered with the status {response.status}: {text}")
    return json.loads(text)["choices"][0]


def report(ask: Ask, task_sets: Sequence[TaskSet]) -> None:
    """Print each task's outcome as it comes, and then the counts."""
    played: Counter[int] = Counter()  # Both count tasks by the number of calls that they need.
    correct: Counter[int] = Counter()
    for tools, tasks in task_sets:
        for task in tasks:
            outcome = play(ask, tools, task)
            print("right" if outcome.is_correct else "WRONG", task.request, "->", outcome.detail, flush=True)
            played[len(task.calls)] += 1
            if outcome.is_correct:
                correct[len(task.calls)] += 1
    for calls in sorted(played):
        print(f"With {calls} calls: {correct[calls]} of {played[calls]}")
    print(f"Finished correctly: {correct.total()} of {played.total()}")


def main() -> None:
    parser = ArgumentParser(description="Count the tool-calling tasks that a running server finishes correctly.")
    parser.add_argument("--port", type=int, default=8000, help=f"the server's port on {HOST} (default: 8000)")
    port = parser.parse_args().port
    try:
        report(partial(ask_server, port), TASK_SETS)
    except ConnectionRefusedError:
        parser.error(f"No server listens on {HOST}:{port}. Start one, or give its --port.")


if __name__ == "__main__":
    main()
