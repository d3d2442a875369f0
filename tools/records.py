"""Reading files of prompts and of training text as conversations, in the layouts that people keep them in."""

import json
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..engine.prompts.text import check_length, check_text
from . import cells
from .chat import Messages
from .fields import check_once, fold, listed
from .formats import JsonReader, read_items
from .template import PromptTemplate

MAX_RECORDS = 1_000_000
_TURN_LIST_FIELDS = ("messages", "conversations")
_PROMPT_FIELDS = (*_TURN_LIST_FIELDS, "instruction", "prompt")
_ANSWER_FIELDS = ("response", "output", "completion")
_IMAGE_FIELDS = ("image", "images")
FIELDS = (*_PROMPT_FIELDS, *_ANSWER_FIELDS, "input", "system", "finished")
"""These fields shape a record's conversation."""
_USED_FIELDS = (*FIELDS, "category", "role", "content", "from", "value")
_LLAVA_IMAGE_MARK = "<image>"
_MEND = ". Mend or remove the record."
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_ROLES = {
    "human": "user",
    "user": "user",
    "gpt": "assistant",
    "assistant": "assistant",
    "system": "system",
    "tool": "tool",
}


@dataclass(frozen=True)
class Record:
    """One conversation from a file."""

    messages: Messages
    where: str  # the file and the line, for messages
    finished: bool = True  # False if the last answer was cut off, so that no EOS belongs after it
    category: str = "all"
    others: dict[str, Any] = field(default_factory=dict)  # the fields outside the question, as the file spells them
    images: tuple[Path, ...] = ()

    @property
    def answered(self) -> bool:
        return self.messages[-1]["role"] == "assistant"

    @property
    def question(self) -> Messages:
        """The conversation without its last answer."""
        return self.messages[:-1] if self.answered else self.messages

    @property
    def names_images(self) -> bool:
        return any(fold(name) in _IMAGE_FIELDS and value for name, value in self.others.items())

    def with_images(self, folder: Path) -> "Record":
        """Return the record with the image files that it names, whose paths start in `folder`.

        LLaVA's layout marks the place of an image in the user's text, and those marks are dropped.
        """
        if not self.names_images:
            return self
        with _located(self.where, _MEND):
            files = _image_files(self.others, folder)
        return replace(self, messages=[_without_image_marks(turn) for turn in self.messages], images=files)

    def blamed(self) -> AbstractContextManager[None]:
        """Return a context in which a ValueError gains this record's file and line."""
        return _located(self.where)

    def check_fits(self, tokens: int, context: int | None) -> None:
        if context and tokens > context:
            raise ValueError(f"{self.where}: {tokens} tokens exceed the context of {context}. Shorten it.")


def read_records(
    path: Path, template: PromptTemplate | None = None, split_rows: cells.RowSplitter = cells.split_rows
) -> list[Record]:
    """Read all records of a file. A `template` builds each prompt from any fields."""
    prompt_fields = template.names if template else _PROMPT_FIELDS
    used = {*template.names, "system"} if template else _USED_FIELDS
    records: list[Record] = []
    for line, item in read_items(path, prompt_fields, used, split_rows):
        if len(records) == MAX_RECORDS:
            raise ValueError(f"{path} holds more than the limit of {MAX_RECORDS:,} records. Split it.")
        where = f"{path}, line {line}"
        with _located(where, _MEND):
            records.append(_record(_as_object(item), where, template, used))
    if not records:
        raise ValueError(f"{path} holds no prompts. Add at least one.")
    return records


@contextmanager
def _located(where: str, cure: str = "") -> Iterator[None]:
    """Put `where` before the message of a ValueError, and `cure` after one that is not yet a whole sentence."""
    try:
        yield
    except ValueError as error:
        message = str(error)
        if not message.endswith("."):
            message += cure
        raise ValueError(f"{where}: {message}") from error


def _as_object(item: Any) -> dict[str, Any]:
    if isinstance(item, str):
        return {"prompt": item}
    if isinstance(item, list):
        return {"messages": item}
    if not isinstance(item, dict):
        raise ValueError("a record must be an object or a string")
    return item


def _record(item: dict[str, Any], where: str, template: PromptTemplate | None, used: Collection[str]) -> Record:
    fields = {name: value for name, value in _folded(item, used).items() if value not in (None, "")}
    category = str(fields.get("category", "all"))
    if template:
        # Under a template all fields are only data, except a system message that the template does not use.
        question_fields = ["system"] if fields.get("system") and "system" not in template.names else []
        fields = {name: fields[name] for name in question_fields}
        fields["prompt"] = template.fill(item)
    else:
        question_fields = _question_fields(fields, item)
    others = {name: value for name, value in item.items() if fold(name) not in question_fields}
    return Record(_messages(fields), where, _is_finished(fields), category, others)


def _folded(item: dict[str, Any], used: Collection[str] = _USED_FIELDS) -> dict[str, Any]:
    check_once(map(fold, item), used)
    return {fold(name): value for name, value in item.items()}


def _only_field(fields: dict[str, Any], names: tuple[str, ...]) -> str | None:
    """Return the one of `names` that the record has, if it has any."""
    present = [name for name in names if name in fields]
    if len(present) > 1:
        raise ValueError(f"it has both {present[0]!r} and {present[1]!r}, and only one can be meant")
    return present[0] if present else None


def _question_fields(fields: dict[str, Any], item: dict[str, Any]) -> list[str]:
    """Return the names of the fields that the record's question is made of."""
    prompt_field = _only_field(fields, _PROMPT_FIELDS)
    if prompt_field is None:
        raise ValueError(
            f"it has no prompt: fill in one of {', '.join(_PROMPT_FIELDS)}, or build it from its fields "
            f"({listed(item)}) with generate's --prompt-template"
        )
    if _holds_turns(fields, prompt_field):
        return ["system", prompt_field]
    return ["system", prompt_field, "input"]


def _holds_turns(fields: dict[str, Any], prompt_field: str) -> bool:
    return prompt_field in _TURN_LIST_FIELDS or isinstance(fields[prompt_field], list)


def _is_finished(fields: dict[str, Any]) -> bool:
    spelling = str(fields.get("finished", True)).strip().lower()
    if spelling not in _BOOLEANS:
        raise ValueError(f"finished must be true or false, not {listed([spelling])}")
    return _BOOLEANS[spelling]


def _messages(fields: dict[str, Any]) -> Messages:
    turns = [("system", fields.get("system", "")), *_prompt_turns(fields)]
    answer_field = _only_field(fields, _ANSWER_FIELDS)
    if answer_field:
        turns.append(("assistant", fields[answer_field]))

    messages = []
    for spelling, content in turns:
        role = _ROLES.get(fold(str(spelling)))
        if role is None:
            raise ValueError(f"the role {listed([str(spelling)])} is not one of {', '.join(_ROLES)}")
        if role == "system" and content == "":
            continue
        messages.append({"role": role, "content": _text(content, f"the {role}'s turn")})
    if not any(message["role"] == "user" for message in messages):
        raise ValueError("it has no user's turn")
    check_length(sum(len(message["content"]) for message in messages))
    return messages


def _prompt_turns(fields: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Return the role and the content of each turn in the record's prompt field, as the file has them."""
    name = next(name for name in _PROMPT_FIELDS if name in fields)
    if not _holds_turns(fields, name):
        parts = [_text(fields[part], part) for part in (name, "input") if part in fields]
        return [("user", "\n\n".join(parts))]

    turns = fields[name]
    if isinstance(turns, str):  # A table's cell holds the turns as JSON.
        text = turns.strip()
        turns, end = JsonReader(_USED_FIELDS).read(text)
        if end < len(text):
            raise ValueError(f"{name} has more after its list of turns")
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError(f"{name} must be a list of turns")
    return [_role_and_content(_folded(turn)) for turn in turns]


def _role_and_content(turn: dict[str, Any]) -> tuple[Any, Any]:
    """ShareGPT's layout calls them "from" and "value"."""
    return turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))


def _text(value: Any, name: str) -> str:
    """Return the text of a string, a number, or a list of parts that each have a "text"."""
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        texts: list[Any] = [_folded(part).get("text") for part in value]
        if all(isinstance(text, str) for text in texts):
            value = "".join(texts)
    if isinstance(value, int | float) and not isinstance(value, bool):
        value = json.dumps(value)
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{name} must be text, and not empty")
    return check_text(value)


def _image_files(others: dict[str, Any], folder: Path) -> tuple[Path, ...]:
    fields = {name: value for name, value in _folded(others, _IMAGE_FIELDS).items() if value}
    value = fields[str(_only_field(fields, _IMAGE_FIELDS))]
    names = value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) for name in names):
        raise ValueError("its image must be a file's path, or a list of them")
    files = tuple(folder / name.strip().replace("\\", "/") for name in names)
    for file in files:
        if not file.is_file():
            raise ValueError(f"its image {file} is not a file")
    return files


def _without_image_marks(turn: dict[str, str]) -> dict[str, str]:
    if turn["role"] != "user":
        return turn
    return turn | {"content": turn["content"].replace(_LLAVA_IMAGE_MARK, "").strip()}
