"""What an answer may be when its request has a schema or tools: reasoning, and then free text, JSON or calls."""

import copy
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

import torch
from torch import Tensor

from ...engine.structure.base import Guide
from ...engine.structure.grammar import Grammar
from ...engine.structure.guides import SchemaGuide
from .calls.base import ToolCall
from .errors import ApiError
from .spelling import END_THINK, THINK, Spelling
from .toolset import Toolset

ALLOWANCE = 2.0
"""Seconds of CPU that an answer's grammar may take from the rounds, which all requests share."""

ALLOWANCE_PER_TOKEN = 0.025
"""Seconds that each token of the answer adds to its allowance."""

_EOS_LENGTH = 1
_MAX_GAP = 4  # So many bytes of whitespace may stand between two calls.

Step = tuple[list[int], list[int]]
"""What `Guide.advance` returns: the picked token if it is kept, and the forced tokens that follow."""


class _Phase(Enum):
    CHOICE = auto()  # The next token decides what follows.
    THINKING = auto()
    TEXT = auto()
    JSON = auto()
    CALL = auto()
    AFTER_CALL = auto()


class _Meter:
    """Counts down the CPU time that one answer's grammars may still take."""

    def __init__(self) -> None:
        self.seconds_left = ALLOWANCE

    @contextmanager
    def running(self) -> Iterator[None]:
        started = time.thread_time()
        yield
        self.seconds_left -= time.thread_time() - started


class ReplyGuide(Guide):
    """Leads an answer through its phases, and holds its JSON and its calls to their grammars.

    The markers between the phases may be special tokens, which a grammar can't name, so this class watches for them
    and forces them itself. `thinking` is as for a `Reader`, and `may_think` lets an answer that must be JSON or a
    call reason first. Making a guide compiles its grammars, which is slow, so do it outside the rounds.
    """

    def __init__(
        self,
        spelling: Spelling,
        json: SchemaGuide | None,
        tools: Toolset | None,
        room: int,
        thinking: bool | None = None,
        may_think: bool = False,
    ) -> None:
        self.spelling = spelling
        self.eos = spelling.eos
        self.json = json
        self.json_start = json.start(room) if json else []
        self.tools = tools
        if tools:
            self.new_call = Grammar(spelling.vocabulary, tools.grammar.source, is_json=False)  # Each call gets a copy.
            self.new_call.scanner = copy.copy(tools.grammar.scanner)
            self.call_start = self.new_call.start(room)
            self.opening = spelling.encode(tools.syntax.opening)
            self.closing = spelling.encode(tools.syntax.closing)
        self.think_token = spelling.markers.get(THINK) if may_think else None  # It is None once it can't be picked.
        self.end_think = spelling.encode(END_THINK)

        self.phase = _Phase.THINKING if thinking else _Phase.TEXT
        self.has_thought = thinking is not None
        self.free_text = b""  # This is what the reasoning, the free text or the gap after a call has come to so far.
        self.call: Grammar | None = None
        self.call_texts: tuple[bytes, ...] = ()  # Each stood between a finished pair of markers.
        self.meter = _Meter()
        self.tentative = False  # The guide follows a draft.
        self.ran_out = False  # The token budget, and not the model, has ended a phase.

    @property
    def bound(self) -> bool:
        """Whether the answer must be JSON or a call, and can't be free text."""
        return bool(self.json or (self.tools and self.tools.required))

    @property
    def calls(self) -> list[ToolCall]:
        if not self.tools:
            return []
        return [call for text in self.call_texts for call in self.tools.read(text.decode())]

    def start(self, room: int) -> list[int]:
        self.meter = _Meter()  # Each sequence has its own, which its drafts share.
        return [] if self.phase is _Phase.THINKING else self._begin_answer()

    def forbidden(self) -> Tensor | None:
        with self.meter.running():
            if self.phase is _Phase.JSON and self.json:
                return self.json.forbidden()
            if self.phase is _Phase.CALL and self.call:
                return self.call.forbidden()
            if self.phase is _Phase.CHOICE:
                return self._forbidden_choices()
            return self._mask(list(self.eos)) if self.bound and not self.call_texts else None

    def advance(self, token: int, room: int | None) -> Step:
        if room is not None:
            self._check_allowance()
        with self.meter.running():
            if self.phase is _Phase.JSON:
                return self._advance_json(token, room)
            if self.phase is _Phase.CALL:
                return self._advance_call(token, room)
            if self.phase is _Phase.CHOICE:
                return self._advance_choice(token, room)
            if self.phase is _Phase.AFTER_CALL:
                return self._advance_gap(token, room)
            if self.bound and room is not None and room <= len(self.end_think) + self._shortest_answer():
                return [], self._cut_reasoning()
            return self._advance_text(token)

    def _check_allowance(self) -> None:
        self.meter.seconds_left += ALLOWANCE_PER_TOKEN
        if self.meter.seconds_left < 0:
            message = "The schema takes too long to follow. Simplify it, or offer fewer tools."
            raise ApiError(message, "tools" if self.tools else "response_format", code="schema_too_costly")

    def _shortest_answer(self) -> int:
        """The tokens of the shortest JSON or call that the grammar has found, with the EOS."""
        if self.json:
            return len(self.json_start) + len(self.json.grammar.closing or ()) + _EOS_LENGTH
        return self._shortest_call()

    def _shortest_call(self) -> int:
        tokens = self.opening + self.call_start + (self.new_call.closing or []) + self.closing
        return len(tokens) + _EOS_LENGTH

    def _mask(self, tokens: list[int]) -> Tensor:
        mask = torch.zeros(self.spelling.vocabulary.size, dtype=torch.bool, device="cpu")
        mask[tokens] = True
        return mask

    # Each method that begins or ends a phase returns the tokens that this forces.

    def _cut_reasoning(self) -> list[int]:
        """End the reasoning now, since the answer would not fit after any more of it."""
        self.ran_out = True
        self.think_token = None
        return self.end_think + self._begin_answer()

    def _begin_answer(self) -> list[int]:
        """Begin what follows the reasoning."""
        self.free_text = b""
        if not self.bound:
            self.phase = _Phase.TEXT
            return []
        if self.think_token is not None or (self.json and self.tools):
            self.phase = _Phase.CHOICE
            return []
        return self._begin_json() if self.json else self.opening + self._begin_call()

    def _advance_text(self, token: int) -> Step:
        """Take a token of the reasoning or of free text, and watch for the marker that ends it."""
        if token in self.eos:
            self.done = True
            return [token], []
        token_start = len(self.free_text)
        self.free_text += self.spelling.bytes[token]
        if not self.has_thought and self.free_text.lstrip().startswith(THINK.encode()):
            self._begin_thinking()
        marker_end = self._find_marker_end(token_start)
        if marker_end is None:
            return [token], []
        picked, forced = self._up_to(marker_end, token)
        self.think_token = None
        return picked, forced + (self._begin_answer() if self.phase is _Phase.THINKING else self._begin_call())

    def _find_marker_end(self, token_start: int) -> int | None:
        """Where in the free text the marker ends that the latest token has completed, if it has completed one."""
        syntax = self.tools.syntax if self.tools and self.phase is not _Phase.THINKING else None
        marker = (syntax.opening if syntax else END_THINK).encode()
        start = self.free_text.find(marker, max(0, token_start - len(marker) + 1))
        if start < 0 or (syntax and not syntax.has_marker and self.free_text[:start].strip()):
            return None
        return start + len(marker)

    def _up_to(self, marker_end: int, token: int) -> Step:
        """The latest token may reach past the marker, where a grammar may not want it. Then only its start is kept."""
        if marker_end == len(self.free_text):
            return [token], []
        token_start = len(self.free_text) - len(self.spelling.bytes[token])
        return [], self.spelling.encode(self.free_text[token_start:marker_end].decode(errors="ignore"))

    def _begin_thinking(self) -> None:
        self.phase = _Phase.THINKING
        self.has_thought = True

    def _advance_gap(self, token: int, room: int | None) -> Step:
        """Take a token after a call. The model picks freely, and the answer ends unless it opens another call.

        If the other tokens were masked instead, a model that wanted to talk could be pushed into a needless call.
        """
        assert self.tools
        if token in self.eos:
            self.done = True
            return [token], []
        token_start = len(self.free_text)
        self.free_text += self.spelling.bytes[token]
        opening = self.tools.syntax.opening.encode()
        written = self.free_text.lstrip()
        is_short_gap = len(self.free_text) - len(written) <= _MAX_GAP
        if not (self.spelling.bytes[token] and is_short_gap and opening.startswith(written[: len(opening)])):
            return self._end()
        marker_end = self._find_marker_end(token_start)
        if marker_end is None:
            return [token], []
        if room is not None and room < self._shortest_call():
            self.ran_out = True
            return self._end()
        picked, forced = self._up_to(marker_end, token)
        return picked, forced + self._begin_call()

    def _end(self) -> Step:
        self.done = True
        return [], [self.eos[0]]

    def _forbidden_choices(self) -> Tensor:
        """Forbid all but the first tokens of what may follow: reasoning, a call or JSON."""
        allowed = self.opening[:1] if self.tools else []
        allowed += self.json_start[:1]
        if self.think_token is not None:
            allowed.append(self.think_token)
        forbidden = ~self._mask(allowed)
        if self.json and not self.json_start:  # The JSON may start in several ways.
            forbidden &= self.json.forbidden()
        return forbidden

    def _advance_choice(self, token: int, room: int | None) -> Step:
        opens_reasoning = token == self.think_token
        self.think_token = None
        if opens_reasoning:
            self._begin_thinking()
            return [token], []
        if self.tools and token == self.opening[0]:
            return [token], self.opening[1:] + self._begin_call()
        json_start = self._begin_json()
        if json_start:
            return [token], json_start[1:]
        return self._advance_json(token, room)

    def _begin_json(self) -> list[int]:
        assert self.json
        self.phase = _Phase.JSON
        self.done = self.json.done
        return self.json_start

    def _advance_json(self, token: int, room: int | None) -> Step:
        assert self.json
        step = self.json.advance(token, room)
        self.done = self.json.done
        return step

    def _begin_call(self) -> list[int]:
        self.phase = _Phase.CALL
        self.call = self.new_call.copy()
        self.call.tentative = self.tentative
        return self.call_start + self._close_call_if_complete()

    def _advance_call(self, token: int, room: int | None) -> Step:
        assert self.call
        call_room = None if room is None else room - len(self.closing) - _EOS_LENGTH
        picked, forced = self.call.advance(token, call_room)
        return picked, forced + self._close_call_if_complete()

    def _close_call_if_complete(self) -> list[int]:
        assert self.tools and self.call and self.call.scanner
        if not (self.call.complete or self.call.exhausted):
            return []
        self.call_texts += (self.call.scanner.text.removeprefix(self.tools.grammar.scanner.text),)
        self.ran_out = self.ran_out or self.call.steered
        self.call = None
        self.phase = _Phase.AFTER_CALL
        self.free_text = b""
        may_open_another = self.tools.parallel and self.tools.syntax.separator is not None
        self.done = self.ran_out or not may_open_another
        return [*self.closing, self.eos[0]] if self.done else self.closing

    def copy(self) -> "ReplyGuide":
        other = copy.copy(self)
        other.json = self.json.copy() if self.json else None
        other.call = self.call.copy() if self.call else None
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
        return not self.tools or all(map(self.tools.is_valid, self.calls))

    @property
    def steered(self) -> bool:
        return self.ran_out or bool(self.phase is _Phase.JSON and self.json and self.json.steered)

    def names(self) -> set[str]:
        return set()

    @property
    def paused(self) -> bool:
        return False
