"""The nodes of a narrowed schema, which is a list of definitions that refer to each other by index."""

from typing import Any

from .document import Part

_REFERENCE_PREFIX = "#/$defs/"


class Node(dict[str, Any]):
    """A node holds one `$ref`, one `anyOf`, one `allOf`, or else any keywords that describe the value itself.

    For error messages it remembers its `source`, the part of the author's schema that it stands for. `cause` is the
    source's keyword, if the whole node comes from one.
    """

    def __init__(self, source: Part, keywords: Part, cause: str | None = None) -> None:
        super().__init__(keywords)
        self.source = source
        self.cause = cause


def reference_to(index: int, source: Part) -> Node:
    return Node(source, {"$ref": f"{_REFERENCE_PREFIX}{index}"})


def definition_index(reference: Part) -> int:
    """Return the index of the definition that a node's `$ref` names."""
    return int(reference["$ref"].removeprefix(_REFERENCE_PREFIX))
