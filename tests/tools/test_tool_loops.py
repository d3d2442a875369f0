"""The runner counts a task only if its calls and its answer are right."""

import json
from collections import Counter

import pytest
from diffusion_lfm.tools.benchmarks.tool_loops import play
from diffusion_lfm.tools.benchmarks.tool_tasks import TASK_SETS, Call, Task

PARIS = Call("weather", {"city": "Paris"}, {"celsius": 18})
LIMA = Call("weather", {"city": "Lima"}, {"celsius": 21})
TASK = Task("How warm are Paris and Lima?", [PARIS, LIMA], ["18", "21"])


def calling(*cities):
    functions = [{"name": "weather", "arguments": json.dumps({"city": city})} for city in cities]
    return {"message": {"tool_calls": [{"id": "a", "function": function} for function in functions]}}


def saying(text, finish_reason="stop"):
    return {"message": {"content": text}, "finish_reason": finish_reason}


@pytest.mark.parametrize(
    ("choices", "is_correct"),
    [
        ([calling("lima", "Paris"), saying("18 and 21.")], True),
        ([calling("Paris"), calling("Lima"), saying("18 and 21.")], True),
        ([calling("Paris"), calling("Paris")], False),
        ([calling("Paris"), saying("18 and 21.")], False),
        ([calling("Paris", "Lima"), saying("180 and 21.")], False),
        ([calling("Paris", "Lima"), saying('{"celsius": [18, 21]}')], False),
        ([calling("Paris", "Lima"), saying("18 and 21", "length")], False),
    ],
)
def test_scoring(choices, is_correct):
    remaining = iter(choices)
    assert play(lambda messages, tools: next(remaining), [], TASK).is_correct == is_correct


def test_ten_tasks_of_each_kind():
    assert Counter(len(task.calls) for _, tasks in TASK_SETS for task in tasks) == {0: 10, 1: 10, 2: 10}
