"""Compiling a schema's document to a grammar, or finding the keyword that stands in the way."""

import time
from typing import Any, NamedTuple

from .document import Document, children
from .matchers import byte_tokenizer, complaint, json_grammar, make_matcher
from .narrowing import Narrowing
from .nodes import Node, definition_index
from .references import check_references, prune_endless, references

BLAME_CPU_SECONDS = 2
_SIGNS_OF_TOO_LARGE = ("schema too large", "grammar.symbols.len()", "grammar size")
_BLAMED_LAST = ("type", "required", "properties", "items")  # removing one of these also hides faults in the others


class _Compiled(NamedTuple):
    grammar: str
    complaint: str  # empty if llguidance accepts the grammar


class _Fault(NamedTuple):
    """A node that llguidance refuses, and its reason."""

    node: Node
    reason: str


def compile_document(document: Document) -> str:
    """Return llguidance's grammar for a schema, or raise a ValueError that names the keyword at fault."""
    definitions = Narrowing(document).definitions
    check_references(document, definitions)
    prune_endless(document, definitions)
    root = definitions[0]
    grammar, reason = _compile(standalone(root, definitions))
    if any(sign in reason for sign in _SIGNS_OF_TOO_LARGE):
        raise document.refusal(document.root, None, "its grammar is too large for llguidance", "Simplify it")
    if reason:
        blame = _Blame(definitions)
        fault = blame.innermost(_Fault(root, reason))
        raise document.refusal(fault.node.source, blame.keyword(fault), fault.reason)
    return grammar


def standalone(node: Any, definitions: list[Node] | dict[int, Node]) -> dict[str, Any]:
    """Return a narrowed node together with the definitions that it needs, directly or through others."""
    needed = list(references(node))
    seen = set(needed)
    for index in needed:  # the list grows meanwhile
        unseen = references(definitions[index]) - seen
        seen |= unseen
        needed += unseen
    return {**node, "$defs": {str(index): definitions[index] for index in needed}}


def _compile(schema: dict[str, Any]) -> _Compiled:
    try:
        grammar = json_grammar(schema)
    except ValueError as error:  # llguidance's JSON reader has narrower limits than Python's
        return _Compiled("", str(error))
    return _Compiled(grammar, complaint(make_matcher(byte_tokenizer(), grammar)))


def _is_contradiction(reason: str) -> bool:
    return reason.startswith("Unsatisfiable")


class _Blame:
    """llguidance does not say where a schema fails. This finds out by compiling its parts, for a limited time."""

    def __init__(self, definitions: list[Node]) -> None:
        self._definitions = definitions
        self._deadline = time.thread_time() + BLAME_CPU_SECONDS
        self._visited: set[int] = set()

    def innermost(self, fault: _Fault) -> _Fault:
        """Walk down to the innermost node that fails by itself for the same reason."""
        while True:
            inner = self._in_a_child(fault)
            if inner is None:
                return fault
            fault = inner

    def keyword(self, fault: _Fault) -> str | None:
        """Return the author's keyword without which the complaint changes, if there is one."""
        node = fault.node
        if node.cause:
            return node.cause
        authors_keywords = [keyword for keyword in node if keyword in node.source]
        for suspect in sorted(authors_keywords, key=lambda keyword: keyword in _BLAMED_LAST):
            without_suspect = {keyword: setting for keyword, setting in node.items() if keyword != suspect}
            reason = self._complaint(without_suspect)
            if reason is not None and reason != fault.reason:
                return suspect
        return None

    def _complaint(self, node: Any) -> str | None:
        """Return llguidance's complaint about a node by itself, or None once the time is up."""
        if time.thread_time() >= self._deadline:
            return None
        return _compile(standalone(node, self._definitions)).complaint

    def _suspects(self, fault: _Fault) -> list[Any]:
        node = fault.node
        if "$ref" in node:
            return [self._definitions[definition_index(node)]]
        if _is_contradiction(fault.reason) and "properties" in node:
            # An optional key that allows nothing does no harm, because it is simply left out.
            return [node["properties"].get(key) for key in node.get("required", ())]
        return list(children(node))

    def _in_a_child(self, fault: _Fault) -> _Fault | None:
        self._visited.add(id(fault.node))
        for child in self._suspects(fault):
            if not isinstance(child, Node) or id(child) in self._visited:
                continue
            reason = self._complaint(child)
            if reason and (reason == fault.reason or (_is_contradiction(reason) and _is_contradiction(fault.reason))):
                return _Fault(child, reason)
        return None
