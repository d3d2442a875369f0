"""What an answer may be when it has a schema or tools: reasoning, then free text, JSON or calls."""

import copy
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from ...engine.structure.grammar import Grammar
from ...engine.structure.guides import Guide, SchemaGuide
from ...engine.structure.schemas import schema_faults
from .calls.syntax import Schemas, Syntax, ToolCall
from .errors import ApiError
from .spelling import END_THINK, THINK, Spelling

ALLOWANCE, ALLOWANCE_PER_TOKEN = 2.0, 0.025
"""Seconds of CPU that a grammar may take from the rounds, which all requests share."""


@dataclass(frozen=True)
class Tools:
    syntax: Syntax
    schemas: Schemas
    required: bool
    several: bool


class _Phase(Enum):
    CHOICE = auto()  # the next token decides what follows
    THINKING = auto()
    TEXT = auto()
    JSON = auto()
    CALL = auto()


class _Meter:
    def __init__(self) -> None:
        self.left = ALLOWANCE

    @contextmanager
    def running(self) -> Iterator[None]:
        started = time.thread_time()
        yield
        self.left -= time.thread_time() - started


class ReplyGuide(Guide):
    """Markers may be special tokens, which a grammar can't name, so they are watched for and forced out here.

    `thinking` says that the prompt has opened the reasoning, and `may_think` that the answer's first token may.
    Making one compiles the grammars and finds their first closings, which is slow: do it outside the rounds.
    """

    def __init__(
        self,
        spelling: Spelling,
        json: SchemaGuide | None,
        tools: Tools | None,
        room: int,
        thinking: bool = False,
        may_think: bool = False,
    ) -> None:
        self.spelling, self.json, self.tools, self.eos = spelling, json, tools, spelling.eos
        self.think = spelling.markers.get(THINK) if may_think else None
        self.phase, self.thought = _Phase.THINKING if thinking else _Phase.TEXT, thinking
        self.json_start = json.start(room) if json else []
        if tools:
            self.fresh = Grammar(spelling.vocabulary, tools.syntax.grammar(tools.schemas, tools.several), is_json=True)
            self.call_start = self.fresh.start(room)
            self.opening, self.closing = spelling.encode(tools.syntax.opening), spelling.encode(tools.syntax.closing)
        self.end_think = spelling.encode(END_THINK)
        self.call: Grammar | None = None
        self.written: tuple[bytes, ...] = ()  # between each finished pair of markers
        self.text = b""  # of this phase, if it is free
        self.meter, self.tentative, self.ran_out = _Meter(), False, False

    @property
    def bound(self) -> bool:
        """The answer can't be free text."""
        return bool(self.json or (self.tools and self.tools.required))

    @property
    def calls(self) -> list[ToolCall]:
        return [call for text in self.written for call in self.tools.syntax.read(text.decode())] if self.tools else []

    def start(self, room: int) -> list[int]:
        self.meter = _Meter()  # one for each sequence, which its drafts share
        return [] if self.phase is _Phase.THINKING else self._answer()

    def forbidden(self) -> Tensor | None:
        with self.meter.running():
            if self.phase is _Phase.JSON and self.json:
                return self.json.forbidden()
            if self.phase is _Phase.CALL and self.call:
                return self.call.forbidden()
            if self.phase is _Phase.CHOICE:
                return self._choices()
            return self._mask(list(self.eos)) if self.bound else None

    def advance(self, token: int, room: int | None) -> tuple[list[int], list[int]]:
        if room is not None:
            self.meter.left += ALLOWANCE_PER_TOKEN
            if self.meter.left < 0:
                message = "The schema takes too long to follow. Simplify it, or offer fewer tools."
                raise ApiError(message, "tools" if self.tools else "response_format", code="schema_too_costly")
        with self.meter.running():
            if self.phase is _Phase.JSON:
                return self._in_json(token, room)
            if self.phase is _Phase.CALL and self.call:
                picked, forced = self.call.advance(token, None if room is None else room - len(self.closing) - 1)
                return picked, forced + self._after_call()
            if self.phase is _Phase.CHOICE:
                return self._choose(token, room)
            if self.bound and room is not None and room <= len(self.end_think) + self._shortest_answer():
                self.ran_out, self.think = True, None
                return [], self.end_think + self._answer()
            return self._in_text(token)

    def _shortest_answer(self) -> int:
        """In tokens, with the EOS, as far as the grammar has found one."""
        if self.json:
            return len(self.json_start) + len(self.json.grammar.closing or ()) + 1
        return self._shortest_call()

    def _shortest_call(self) -> int:
        return len(self._next_opening() + self.call_start + (self.fresh.closing or []) + self.closing) + 1

    def _mask(self, tokens: list[int]) -> Tensor:
        mask = torch.zeros(self.spelling.vocabulary.size, dtype=torch.bool, device="cpu")
        mask[tokens] = True
        return mask

    def _answer(self) -> list[int]:
        """Begin what follows the reasoning. Returns what that forces, as the other steps do."""
        self.text = b""
        if not self.bound:
            self.phase = _Phase.TEXT
        elif self.think is not None or (self.json and self.tools):
            self.phase = _Phase.CHOICE
        else:
            return self._begin_json() if self.json else self.opening + self._begin_call()
        return []

    def _in_text(self, token: int) -> tuple[list[int], list[int]]:
        if token in self.eos:
            self.done = True
            return [token], []
        before, self.text = len(self.text), self.text + self.spelling.bytes[token]
        if not self.thought and self.text.lstrip().startswith(THINK.encode()):
            self.phase, self.thought = _Phase.THINKING, True
        marker = self.tools.syntax.opening if self.tools and self.phase is _Phase.TEXT else END_THINK
        at = self.text.find(marker.encode(), max(0, before - len(marker)))
        if at < 0:
            return [token], []
        picked, forced = [token], []
        if at + len(marker) < len(self.text):  # the token reaches past the marker, where a grammar may not want it
            picked, forced = [], self.spelling.encode(self.text[before : at + len(marker)].decode(errors="ignore"))
        self.think = None
        return picked, forced + (self._answer() if self.phase is _Phase.THINKING else self._begin_call())

    def _next_opening(self) -> list[int]:
        separator = self.tools.syntax.separator if self.tools and self.written else None
        return (self.spelling.encode(separator) if separator else []) + self.opening

    def _choices(self) -> Tensor:
        allowed = self._next_opening()[:1] if self.tools else []
        if self.written:
            return ~self._mask([*allowed, *self.eos])
        forbidden = ~self._mask([*allowed, *self.json_start[:1], *([] if self.think is None else [self.think])])
        return forbidden & self.json.forbidden() if self.json and not self.json_start else forbidden

    def _choose(self, token: int, room: int | None) -> tuple[list[int], list[int]]:
        think, self.think = self.think, None
        if token == think:
            self.phase, self.thought = _Phase.THINKING, True
            return [token], []
        if self.tools and token == (opening := self._next_opening())[0]:
            if self.written and room is not None and room < self._shortest_call():
                self.done = self.ran_out = True
                return [], [self.eos[0]]
            return [token], opening[1:] + self._begin_call()
        if self.written or not self.json:
            self.done = True
            return [token], []
        start = self._begin_json()
        return ([token], start[1:]) if start else self._in_json(token, room)

    def _begin_json(self) -> list[int]:
        assert self.json
        self.phase, self.done = _Phase.JSON, self.json.done
        return self.json_start

    def _in_json(self, token: int, room: int | None) -> tuple[list[int], list[int]]:
        assert self.json
        added = self.json.advance(token, room)
        self.done = self.json.done
        return added

    def _begin_call(self) -> list[int]:
        self.phase, self.call = _Phase.CALL, self.fresh.copy()
        self.call.tentative = self.tentative
        return self.call_start + self._after_call()

    def _after_call(self) -> list[int]:
        assert self.tools and self.call and self.call.scanner
        if not (self.call.complete or self.call.exhausted):
            return []
        self.written += (self.call.scanner.text,)
        self.phase, self.ran_out, self.call = _Phase.CHOICE, self.ran_out or self.call.steered, None
        self.done = self.ran_out or not (self.tools.several and self.tools.syntax.separator)
        return [*self.closing, self.eos[0]] if self.done else self.closing

    def copy(self) -> "ReplyGuide":
        other = copy.copy(self)
        other.json, other.call = self.json and self.json.copy(), self.call and self.call.copy()
        return other

    def for_draft(self) -> "ReplyGuide":
        with self.meter.running():
            other = self.copy()
        other.tentative = True
        if other.json:
            other.json.grammar.tentative = True
        if other.call:
            other.call.tentative = True
        return other

    def is_valid(self) -> bool:
        if self.phase is _Phase.JSON and self.json:
            return self.json.is_valid()
        schemas = self.tools.schemas if self.tools else {}
        return not any(schema_faults(call.arguments, schemas[call.name]) for call in self.calls)

    @property
    def steered(self) -> bool:
        return self.ran_out or bool(self.phase is _Phase.JSON and self.json and self.json.steered)

    def names(self) -> set[str]:
        return set()

    @property
    def paused(self) -> bool:
        return False
