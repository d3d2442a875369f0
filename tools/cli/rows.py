"""An answer as a work folder keeps it, and the line of output that it becomes."""

import json
from typing import Any, NamedTuple

from ..chat import Messages
from ..fields import fold
from ..records import FIELDS, Record

# A field of the input with one of these names would hide the answer's own, or change how `train` reads the row.
_RESERVED = {*FIELDS, "index", "parsed", "steered"}


class Answer(NamedTuple):
    """The answer to one record."""

    response: str
    finished: bool
    steered: bool | None  # whether the token budget closed its JSON; None if the work folder did not record that

    def stored(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def load(cls, stored: Any, structured: bool) -> "Answer":
        """Undo `stored`. Raises ValueError for a damaged answer. A `structured` answer must also be JSON."""
        fields = json.loads(stored) if isinstance(stored, str) else None
        if not isinstance(fields, dict):
            raise ValueError("an answer is not a JSON object in a string")
        for name, kind in (("response", str), ("finished", bool), ("steered", bool | None)):
            if not isinstance(fields.get(name), kind):
                raise ValueError(f"an answer's field {name!r} is missing or of the wrong type")
        answer = cls(fields["response"], fields["finished"], fields.get("steered"))
        if structured:
            answer.parsed()
        return answer

    def parsed(self) -> Any:
        return json.loads(self.response) if self.finished else None


def output_line(index: int, record: Record, chat: Messages, answer: Answer, structured: bool) -> str:
    """Return the line of JSON for a record that was asked as `chat`. `train --prompts` can read it."""
    row = {"index": index, **_without_reserved_names(record.others)}
    if len(chat) == 1:
        row["prompt"] = chat[0]["content"]
    else:
        row["messages"] = chat
    row |= {"response": answer.response, "finished": answer.finished}
    if structured:
        row |= {"parsed": answer.parsed(), "steered": answer.steered}
    # Half of a surrogate pair has no UTF-8 encoding, and Python's escape for it is also JSON's.
    return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace").decode() + "\n"


def _without_reserved_names(fields: dict[str, Any]) -> dict[str, Any]:
    """Put "original_" before a reserved name, as many times as it takes to make it unique."""
    renamed = {}
    for name, value in fields.items():
        if fold(name) in _RESERVED:
            while name in fields or name in renamed:
                name = f"original_{name}"
        renamed[name] = value
    return renamed
