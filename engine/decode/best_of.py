"""Best-of-N: ranking candidates without knowing the right answer."""

import ast
import math
import re
import statistics
import warnings
from collections.abc import Callable

from .repetition import is_healthy
from .sequence import Sequence

# Each of these penalties outweighs all that ranks below it.
CUT_OFF_PENALTY = 1000.0
REPETITION_PENALTY = 100.0
LEAST_LIKELIHOOD = 1 - REPETITION_PENALTY

POINTS_FOR_PARSING = 1.0
POINTS_FOR_A_FUNCTION = 1.0
POINTS_FOR_A_BODY = 1.0
POINTS_FOR_THE_NAME = 2.0

_FENCED_CODE = re.compile(r"```[^\n`]*\n(.*?)(?:```|\Z)", re.DOTALL)

_WAYS_TO_NAME_A_FUNCTION = (
    r"\bfunction\s+(?:called|named)\s+[`'\"]?([A-Za-z_]\w*)",
    r"\bfunction\s+[`'\"]([A-Za-z_]\w*)",
    r"\bdef\s+([A-Za-z_]\w*)\s*\(",
    r"\bfunction\s+([A-Za-z_]\w*)\(",
    r"\bassert\s+([A-Za-z_]\w*)\(",
    r"`([A-Za-z_]\w*)\(",
)


def score(sequence: Sequence, text: str) -> float:
    """A candidate's rank under its options' `scorer`. Higher is better."""
    scorer = sequence.options.scorer
    if scorer is None:
        return default_score(sequence)
    if scorer == "python":
        scorer = python_scorer(requested_function(sequence.options.tokenizer.decode(sequence.ids)))
    value = scorer(text)
    if not hasattr(value, "__float__") or math.isnan(value):
        raise ValueError(f"scorer must return a number for each candidate, not {value!r}.")
    return float(value)


def default_score(sequence: Sequence) -> float:
    """Finished answers rank before those cut off, then healthy before repetitive, then by mean log-probability."""
    value = max(statistics.fmean(sequence.logprobs or [0.0]), LEAST_LIKELIHOOD)
    if sequence.finish != "stop":
        value -= CUT_OFF_PENALTY
    if not is_healthy(sequence.tokens):
        value -= REPETITION_PENALTY
    return value


def requested_function(prompt: str) -> str | None:
    """The name of the function that a prompt asks for. Of several that are named in one way, that is the last."""
    for pattern in _WAYS_TO_NAME_A_FUNCTION:
        names = re.findall(pattern, prompt)
        if names:
            return names[-1]
    return None


def python_scorer(name: str | None = None) -> Callable[[str], float]:
    """A scorer that parses an answer's Python, and never runs it. It wants a function called `name`, with a body."""

    def score_answer(text: str) -> float:
        blocks = _FENCED_CODE.findall(text) or [text]
        return max(_score_code(code, name) for code in blocks)

    return score_answer


def _score_code(code: str, name: str | None) -> float:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they would be about the candidate's escape sequences, not the user's
            module = ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # all are ways of saying "not Python"
        return 0.0
    if not module.body:
        return 0.0
    functions = [node for node in ast.walk(module) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    return POINTS_FOR_PARSING + max((_score_function(function, name) for function in functions), default=0.0)


def _score_function(function: ast.FunctionDef | ast.AsyncFunctionDef, name: str | None) -> float:
    points = POINTS_FOR_A_FUNCTION
    if any(_does_something(statement) for statement in function.body):
        points += POINTS_FOR_A_BODY
    if function.name == name:
        points += POINTS_FOR_THE_NAME
    return points


def _does_something(statement: ast.stmt) -> bool:
    """A docstring, `...` and `pass` do not."""
    is_constant = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return not is_constant and not isinstance(statement, ast.Pass)
