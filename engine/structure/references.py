"""The graph of a narrowed schema's `$ref`s. llguidance follows it by recursion and copying, with no limit of its own.

A `$ref` is "in place" if it applies to the same value as the node that holds it, and not to a property or an item.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from .document import Document, children, subschemas
from .nodes import Node, definition_index

MAX_CHAIN = 1_000  # llguidance needs up to 4 KB of stack for each level
MAX_IN_PLACE = 100  # `$ref`s in a row for one value: jsonschema needs several Python frames for each
MAX_EXPANDED = 200_000

Graph = dict[int, set[int]]  # maps each definition's index to the indices that it refers to


def references(node: Node) -> set[int]:
    """Return the indices of the definitions that a node, or anything inside it, refers to."""
    return {definition_index(part) for part in subschemas(node) if "$ref" in part}


def check_references(document: Document, definitions: list[Node]) -> None:
    """Refuse a schema whose references would overflow llguidance's stack or memory."""
    _check_depth(document, definitions)
    _check_references_in_place(document, definitions)
    _check_expansion(document, definitions)


def _check_depth(document: Document, definitions: list[Node]) -> None:
    graph = {index: references(node) for index, node in enumerate(definitions)}
    sorter = TopologicalSorter(graph)
    with suppress(CycleError):  # the sorter still gives all the definitions that lead to no cycle
        sorter.prepare()
    depths: dict[int, int] = {}
    while ready := sorter.get_ready():
        for index in ready:
            deepest_target = max((depths[target] for target in graph[index]), default=0)
            depths[index] = _height(definitions[index]) + deepest_target
        sorter.done(*ready)
    # A chain may pass once through each definition that leads to a cycle, and then go on into the others.
    cyclic_depth = sum(_height(definitions[index]) for index in graph if index not in depths)
    if cyclic_depth + max(depths.values(), default=0) > MAX_CHAIN:
        reason = f"it may nest more than {MAX_CHAIN:,} levels deep through $ref"
        raise document.refusal(document.root, None, reason, "Use fewer definitions that refer to one another")


def _height(node: Any) -> int:
    return 1 + max(map(_height, children(node)), default=0)


def _check_references_in_place(document: Document, definitions: list[Node]) -> None:
    graph = {index: set(_in_place(node)) for index, node in enumerate(definitions)}
    reason = "its $ref leads back to it for the same value"
    order = _targets_first(document, definitions, graph, reason, "Refer to it only from a property or an item")
    chain_lengths: dict[int, int] = {}
    for index in order:
        chain_lengths[index] = max((1 + chain_lengths[target] for target in graph[index]), default=0)
        if chain_lengths[index] > MAX_IN_PLACE:
            reason = f"it leads through over {MAX_IN_PLACE} $refs in a row"
            raise document.refusal(definitions[index].source, None, reason, "Refer to the last one directly")


def _in_place(node: Any) -> Iterator[int]:
    """Yield the definitions that apply to the node's own value."""
    if "$ref" in node:
        yield definition_index(node)
    if "anyOf" in node or "allOf" in node:
        for child in children(node):
            yield from _in_place(child)


def _copied(node: Any, is_combined: bool) -> Iterator[int]:
    """Yield the definitions that llguidance copies into the node: those in place, and those under an `allOf`."""
    if "$ref" in node and is_combined:
        yield definition_index(node)
    for child in children(node):
        yield from _copied(child, _combines_children(node, is_combined))


def _combines_children(node: Any, is_combined: bool) -> bool:
    return "allOf" in node or (is_combined and "anyOf" in node)


def _targets_first(document: Document, definitions: list[Node], graph: Graph, reason: str, cure: str) -> list[int]:
    """Order the definitions so that each comes after those it refers to. Refuse a cycle, with `reason` and `cure`."""
    try:
        return list(TopologicalSorter(graph).static_order())
    except CycleError as error:
        cycle = error.args[1]
        raise document.refusal(definitions[cycle[0]].source, None, reason, cure) from error


class _Expansion(NamedTuple):
    """The size of a node once each `allOf` in it is multiplied out over the alternatives of its terms."""

    alternatives: int
    parts: int


def _check_expansion(document: Document, definitions: list[Node]) -> None:
    graph = {index: set(_copied(node, is_combined=True)) for index, node in enumerate(definitions)}
    reason = "a $ref back to it is combined with other keywords"
    expansions: dict[int, _Expansion] = {}
    total_parts = 0
    for index in _targets_first(document, definitions, graph, reason, "Let that $ref stand alone"):
        expansions[index] = _expand(definitions[index], expansions, is_combined=True)
        total_parts += expansions[index].parts
        if total_parts > MAX_EXPANDED:
            reason = f"its combinations expand to over {MAX_EXPANDED:,} parts"
            raise document.refusal(definitions[index].source, None, reason, "Use fewer keywords beside $ref and anyOf")


def _expand(node: Any, expansions: dict[int, _Expansion], is_combined: bool) -> _Expansion:
    if "$ref" in node:
        return expansions[definition_index(node)] if is_combined else _Expansion(1, 1)
    inner = [_expand(child, expansions, _combines_children(node, is_combined)) for child in children(node)]
    if "allOf" in node:
        alternatives = math.prod(term.alternatives for term in inner)
        parts = 1 + sum(alternatives // term.alternatives * term.parts for term in inner)
        return _Expansion(min(alternatives, MAX_EXPANDED), min(parts, MAX_EXPANDED + 1))
    alternatives = max(1, sum(branch.alternatives for branch in inner)) if "anyOf" in node else 1
    listed = len(node.get("enum", ())) + len(node.get("required", ()))
    return _Expansion(alternatives, 1 + listed + sum(child.parts for child in inner))


def prune_endless(document: Document, definitions: list[Node]) -> None:
    """Cut each `$ref` to a definition that no finite value fits. A model that entered it could never leave."""
    finite = _finite_definitions(definitions)
    all_references: list[Any] = [part for node in definitions for part in subschemas(node) if "$ref" in part]
    endless = [reference for reference in all_references if definition_index(reference) not in finite]
    every_index = set(range(len(definitions)))
    if 0 not in finite and _can_end(definitions[0], every_index):  # so a reference is what keeps the root from ending
        reason = "it is required, and leads to a schema that requires itself or allows nothing"
        raise document.refusal(endless[0].source, "$ref", reason, "Make it optional, or allow null")
    for reference in endless:
        reference.clear()
        reference["enum"] = []


def _finite_definitions(definitions: list[Node]) -> set[int]:
    """Return the indices of the definitions that some value of finite depth may fit."""
    referrers = defaultdict(set)
    for index, node in enumerate(definitions):
        for target in references(node):
            referrers[target].add(index)
    finite: set[int] = set()
    candidates = set(range(len(definitions)))
    while candidates:
        newly_finite = {index for index in candidates - finite if _can_end(definitions[index], finite)}
        finite |= newly_finite
        candidates = {referrer for index in newly_finite for referrer in referrers[index]}
    return finite


def _can_end(node: Any, finite: set[int]) -> bool:
    """Whether a value of finite depth may fit the node, given the definitions that are known to have one."""
    if isinstance(node, bool):
        return node
    if "$ref" in node:
        return definition_index(node) in finite
    if "anyOf" in node:
        return any(_can_end(branch, finite) for branch in node["anyOf"])
    if "allOf" in node:
        return all(_can_end(term, finite) for term in node["allOf"])
    type_names = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    for type_name in type_names:
        if all(_can_end(child, finite) for child in _unavoidable_children(node, type_name)):
            return True
    return False


def _unavoidable_children(node: Any, type_name: Any) -> list[Any]:
    """Return the schemas of the properties or items that every value of this type must have."""
    if type_name == "object":
        undeclared = "patternProperties" in node or node.get("additionalProperties", True)
        return [node.get("properties", {}).get(key, undeclared) for key in node.get("required", ())]
    if type_name != "array":
        return []
    if isinstance(node.get("items"), list):  # drafts before 2020 write the first items so
        item_schemas = [*node["items"], node.get("additionalItems", True)]
    else:
        item_schemas = [*node.get("prefixItems", []), node.get("items", True)]
    return item_schemas[: node.get("minItems", 0)]
