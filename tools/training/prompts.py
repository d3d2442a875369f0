"""Prompts for the backbone to answer when the user has too few: questions that it writes, and tasks on its answers."""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from ...engine.prompts.conversation import END_THINK, THINK, prompt_ids
from ..chat import Messages, user

OPENERS = (
    *("What", "How", "Why", "Explain", "Describe", "Compare", "List", "Can you", "Imagine you are", "Pretend to be"),
    *("Write a", "Write a short story", "Write an email", "Write a Python function", "Solve", "Rewrite", "Give me"),
    *("Compose a", "Draft a", "Write a poem", "Suggest", "Act as", "Which", "If", "I have", "Edit this paragraph:"),
    *("Implement a", "Write a JavaScript", "Write a SQL query", "Discuss", "Explique", "¿Qué", "Warum", "Perché"),
)
"""The first words of the questions that the backbone writes."""
_LANGUAGES = ("French", "German", "Spanish", "Italian", "Portuguese")
_SUMMARY_REQUESTS = (
    "Summarize: {}",
    "Summarize this text in a few sentences.\n\n{}",
    "{}\n\nWhat are the main points?",
    "Write a short summary of the following article:\n\n{}",
    "Extract the key facts from this passage:\n\n{}",
)
_FOLLOW_UPS = (
    *("Can you say that more briefly?", "Why?", "Give me an example.", "Explain it to a child."),
    *("Please check that again.", "Turn that into a list.", "What else should I know?", "Continue."),
)
_CODE_REQUESTS = ("Complete this function:\n\n{}", "Finish the Python code:\n\n{}", "Implement the following.\n\n{}")
_JSON_REQUESTS = (
    "Write a JSON object that follows this schema:\n{}",
    "Here is a JSON schema: {}\nReply with example data.",
    "Produce sample JSON for the schema {}",
)
_COMMON_KEYS = ("name", "id", "title", "date", "price", "url", "status", "items", "email", "location", "count")
_SCALAR_TYPES = ("string", "string", "string", "string", "integer", "number", "boolean")
_DEEPEST_SCHEMA = 2


class Task(NamedTuple):
    """A conversation for the backbone to answer."""

    messages: Messages
    opening: str = ""  # the answer's first words, where the task is about what follows them
    images: tuple[Path, ...] = ()  # shown before the user's first words
    no_think: bool = False  # whether the backbone is to answer without thinking first


class Exchange(NamedTuple):
    question: str
    answer: str

    def turns(self) -> Messages:
        return [*user(self.question), {"role": "assistant", "content": self.answer}]


def unfinished_question(tokenizer: Any, opener: str) -> list[int]:
    """Return a prompt that stops after the user's first words. An instruction-tuned model finishes the question."""
    if not tokenizer.chat_template:
        return tokenizer.encode((tokenizer.bos_token or "") + opener, add_special_tokens=False)
    ids = prompt_ids(tokenizer, user(opener))
    other_ids = prompt_ids(tokenizer, user("0"))
    # What the template writes after the user's words is what two different prompts end with.
    while ids[-1] == other_ids.pop():
        ids.pop()
    return ids


def without_thinking(answer: str) -> str:
    """Return what an answer says after its thinking. If the token limit came first, the thoughts must serve."""
    thoughts, _, reply = answer.partition(END_THINK)
    return reply.strip() or thoughts.removeprefix(THINK).strip()


def derived_tasks(exchanges: Sequence[Exchange], count: int, rng: Random) -> list[Task]:
    """Build the tasks that short questions never lead to: summaries, code stubs, JSON, translations and later turns."""
    if not exchanges:
        return []
    return [_BUILDERS[number % len(_BUILDERS)](exchanges, rng) for number in range(count)]


def _prose(exchanges: Sequence[Exchange], rng: Random, counts: Sequence[int]) -> str:
    """Join answers with little code or arithmetic into a paragraph. How many is drawn from `counts`."""
    answers = [exchange.answer for exchange in rng.choices(exchanges, k=8)]
    answers.sort(key=lambda answer: len(re.findall(r"[`=$*]", answer)))
    paragraph = " ".join(_whole_sentences(answer) for answer in answers[: rng.choice(counts)])
    return " ".join(paragraph.split())


def _whole_sentences(answer: str) -> str:
    """Drop the last of several sentences, which the token limit may have cut short."""
    return answer[: answer.rfind(". ") + 1] or answer


def _summary(exchanges: Sequence[Exchange], rng: Random, counts: Sequence[int] = (1, 1, 2)) -> Task:
    text = _prose(exchanges, rng, counts)
    return Task(user(rng.choice(_SUMMARY_REQUESTS).format(text)))


def _translation(exchanges: Sequence[Exchange], rng: Random) -> Task:
    sentences = _prose(exchanges, rng, counts=[1]).split(". ")[:3]
    return Task(user(f"Translate into {rng.choice(_LANGUAGES)}: {'. '.join(sentences)}"))


def _short_exchange(exchanges: Sequence[Exchange], rng: Random, tries: int) -> Exchange:
    return min(rng.choices(exchanges, k=tries), key=lambda exchange: len(exchange.answer))


def _follow_up(exchanges: Sequence[Exchange], rng: Random) -> Task:
    earlier = _short_exchange(exchanges, rng, tries=2)
    return Task(earlier.turns() + user(rng.choice(_FOLLOW_UPS)))


def _conversation(exchanges: Sequence[Exchange], rng: Random) -> Task:
    """Ask three questions, with a change of subject after the first."""
    earlier = _short_exchange(exchanges, rng, tries=3)
    return Task(earlier.turns() + _follow_up(exchanges, rng).messages)


def _code(exchanges: Sequence[Exchange], rng: Random) -> Task:
    """Ask for the body of a function that the backbone once wrote, or for a follow-up if none turns up."""
    for question, answer in rng.choices(exchanges, k=50):
        signature = re.search(r"^def (\w+)\((\w[\w, ]*)\):", answer, re.MULTILINE)
        if signature:
            imports = "from typing import List\n\n\n" if rng.random() < 0.3 else ""
            stub = f"{imports}{signature[0]}\n{_docstring(question, signature[1])}"
            return Task(user(rng.choice(_CODE_REQUESTS).format(stub)))
    return _follow_up(exchanges, rng)


def _docstring(question: str, function: str) -> str:
    """Turn the request for a function into its docstring, and the request's assertions into examples."""
    purpose = re.sub(r"^Write an? (\w+ )?function (to|that) ", "", question.split("\n")[0])
    lines = ['"""' + purpose[:1].upper() + purpose[1:]]
    for arguments, result in re.findall(r"assert \w+(\(.*\)) *== *(.+)", question):
        lines += [f">>> {function}{arguments}", result]
    lines.append('"""')
    return "".join(f"    {line}\n" for line in lines)


def _json(exchanges: Sequence[Exchange], rng: Random) -> Task:
    """Ask for data under a random schema, whose keys are nouns from earlier answers."""
    text = " ".join(exchange.answer for exchange in rng.choices(exchanges, k=3))
    words = [*re.findall(r"\b(?:the|a|of) ([a-z]{4,12})\b", text), *_COMMON_KEYS]
    schema = _random_schema(words, rng, depth=0)
    first_key = next(iter(schema["properties"]))
    # The opening keeps the answer on one line, as a grammar would.
    return Task(user(rng.choice(_JSON_REQUESTS).format(json.dumps(schema))), opening=f'{{"{first_key}":')


def _random_schema(words: list[str], rng: Random, depth: int) -> dict[str, Any]:
    types = (*_SCALAR_TYPES, "array", "object") if depth < _DEEPEST_SCHEMA else _SCALAR_TYPES
    schema: dict[str, Any] = {"type": rng.choice(types) if depth else "object"}
    if schema["type"] == "array":
        schema["items"] = _random_schema(words, rng, depth + 1)
    elif schema["type"] == "object":
        keys = [_random_key(words, rng) for _ in range(rng.randint(2, 4))]
        schema["properties"] = {key: _random_schema(words, rng, depth + 1) for key in keys}
        schema["required"] = keys[: rng.randint(1, 4)]
    elif rng.random() < 0.5:
        schema["description"] = "The {} of the {}".format(*rng.sample(words, 2))
    return schema


def _random_key(words: list[str], rng: Random) -> str:
    word_count = rng.choice((1, 1, 2))
    return "_".join(rng.sample(words, word_count))


_BUILDERS: tuple[Callable[[Sequence[Exchange], Random], Task], ...] = (
    _summary,
    _code,
    _follow_up,
    _json,
    partial(_summary, counts=(3, 4)),
    _code,
    _translation,
    _summary,
    _code,
    _conversation,
)
"""The kinds of derived task take turns in this order."""
