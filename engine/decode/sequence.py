"""One request, and the text that it has so far: what may come next, and when it ends."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.batch import MASK, upload
from ..model.cache import SequenceCache
from ..structure.guides import Guide
from .options import Options
from .repetition import overused, penalise, repeated_ngrams
from .sampling import Pick, Sampler, read_picks


class Record(NamedTuple):
    """What one token was picked from, each [vocabulary]. None where it was not asked for, or nothing was picked."""

    logits: Tensor | None = None
    scores: Tensor | None = None


@dataclass(eq=False)
class Sequence:
    prompt: list[int]  # ids, and the names of `embeddings`
    options: Options
    sampler: Sampler = field(default_factory=Sampler)
    guide: Guide | None = None
    shown_prompt: list[int] | None = None  # as the caller's processors expect it, if that differs: padded
    embeddings: Mapping[int, Tensor] = field(default_factory=dict)
    started: float = field(default_factory=time.perf_counter)  # `max_time` counts from here
    cache: SequenceCache | None = None  # before it runs: one to take a prefix from; after: what it has read
    reused: int = 0  # tokens that its slot started with
    tokens: list[int] = field(default_factory=list)  # settled: they can no longer change
    fixed: set[int] = field(default_factory=set)  # where in `tokens` the guide forced one
    logprobs: list[float] = field(default_factory=list)  # of the picked tokens, kept only for best_of
    records: list[Record] = field(default_factory=list)  # one for each token, under `options.records`
    forced_tokens: list[int] = field(
        default_factory=list
    )  # forced tokens that wait to be settled until they have logits
    finish: str | None = None
    error: Exception | None = None

    def __post_init__(self) -> None:
        # The prompt as text: embeddings count as the padding token.
        self.ids = [token if token >= 0 else self.options.padding for token in self.prompt]
        self.shown = self.ids if self.shown_prompt is None else self.shown_prompt
        if self.guide:
            self._extend([], self.guide.start(self.room))

    @property
    def live(self) -> bool:
        return not self.finish and not (self.guide and self.guide.paused)

    @property
    def room(self) -> int:
        return self.options.max_new_tokens - len(self.tokens)

    @property
    def steered(self) -> bool:
        return bool(self.guide and self.guide.steered)

    @property
    def overdue(self) -> bool:
        return self.options.max_time is not None and time.perf_counter() > self.started + self.options.max_time

    def context(self, count: int | None = None) -> list[int]:
        """What the backbone reads: the prompt, and the window's share of the first `count` tokens."""
        return self.prompt + last(self.tokens[:count], self.options.prefix_window)

    def fork(self, sampler: Sampler) -> "Sequence":
        other = copy(self)
        other.sampler, other.guide = sampler, self.guide.copy() if self.guide else None
        other.tokens, other.fixed, other.logprobs = list(self.tokens), set(self.fixed), list(self.logprobs)
        other.records, other.forced_tokens = list(self.records), list(self.forced_tokens)
        return other

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """What goes wrong in here ends this sequence alone. The scheduler's caller finds it in `error`."""
        try:
            yield
        except Exception as error:
            self.finish, self.error = "error", error

    def take(self, pick: Pick) -> int:
        """The token of a pick that is used."""
        if self.options.best_of:
            self.logprobs.append(pick.logprob)
        return pick.token

    def accept(self, token: int) -> list[int]:
        """Settle the model's pick. Returns what that added: a guide may replace the pick, and force more."""
        picked, forced = self.guide.advance(token, self.room) if self.guide else ([token], [])
        before = len(self.tokens)
        self._extend(picked, forced)
        return self.tokens[before:]

    def advance(self, logits: Tensor) -> list[int]:
        """Settle what follows from the next token's logits [1, vocabulary]. Returns what that added."""
        o, before, scores = self.options, len(self.tokens), None
        if self.forced_tokens:
            self._force()
        else:
            scores = self.process_logits(logits, self.tokens, [MASK], [0])
            ((pick,),) = read_picks([self.picks(logits, scores, [before])])
            self.accept(self.take(pick))
        if o.records and len(self.tokens) > before:
            shown = self.sampler.warp(scores)[0].clone() if o.output_scores and scores is not None else None
            self.records.append(Record(logits[0].clone() if o.output_logits else None, shown))
        return self.tokens[before:]

    def _extend(self, picked: list[int], forced: list[int]) -> None:
        self.forced_tokens = list(forced)
        for token in picked:
            self._append(token)
        while self.forced_tokens and not (self.finish or self.options.records):
            self._force()

    def _force(self) -> None:
        self.fixed.add(len(self.tokens))
        self._append(self.forced_tokens.pop(0))

    def _append(self, token: int) -> None:
        self.tokens.append(token)
        # Under a guide, only its own last token ends the text: fixed text may hold an EOS id.
        if self.guide.done and not self.forced_tokens if self.guide else token in self.options.eos_token_id:
            self.finish = "stop" if not self.guide or self.guide.is_valid() else "invalid"
        elif self._completes_stop_string():
            self.cut(len(self.tokens))
        elif not self.room:
            self.finish = "length"

    def _completes_stop_string(self) -> bool:
        """As in transformers, the string may begin in the prompt, and must end in the last token."""
        strings, tokenizer = self.options.stop_strings, self.options.tokenizer
        if not strings:
            return False
        reach = max(len(string.encode()) for string in strings) + 1  # a token has at least one byte
        recent = (self.ids[-reach:] + self.tokens[-reach:])[-reach:]
        before, after = (tokenizer.decode(part, clean_up_tokenization_spaces=False) for part in (recent[:-1], recent))
        return any(after.rfind(string) > before.rfind(string) for string in strings)

    def cut(self, length: int) -> None:
        """End here at the caller's wish. Unfinished structure must not pass as complete."""
        if self.finish not in ("stop", "invalid") or length < len(self.tokens):
            self.finish = "length" if self.guide else "stop"
        del self.tokens[length:], self.records[length:]

    @property
    def needs_host(self) -> bool:
        """Whether each token must be known before the next can be picked: a guide, or a caller's code, has state."""
        return bool(self.guide or self.options.logits_processor or self.options.early_processors)

    @property
    def depends_on_text(self) -> bool:
        """Whether `process_logits` differs from one place to the next."""
        o = self.options
        limits = o.no_repeat_ngram_size or o.max_repeat or o.repetition_penalty != 1
        return bool(limits or self.needs_host or len(self.tokens) < o.min_new_tokens)

    @property
    def takes_the_best(self) -> bool:
        """Whether an exact method needs nothing of the logits but where the largest is."""
        o = self.options
        return not (self.sampler.temperature or self.depends_on_text or o.suppress_tokens or o.best_of or o.records)

    def picks(self, logits: Tensor, scores: Tensor, draws: list[int]) -> Tensor:
        o = self.options
        return self.sampler.picks(logits, scores, draws, bool(o.best_of), None if o.exact else o.confidence)

    def repeats(self, tokens: list[int], canvas: list[int], slot: int) -> set[int]:
        """What the repetition limits ban from an open slot of a canvas that follows the output `tokens`."""
        o, banned = self.options, set()
        position = len(tokens) + slot
        if o.no_repeat_ngram_size:
            text = self.ids + tokens + canvas
            banned |= repeated_ngrams(text, len(self.ids) + position, o.no_repeat_ngram_size, o.repetition_window)
        if o.max_repeat:
            banned |= overused(tokens + canvas, position, o.max_repeat, o.repetition_window, self.fixed)
        return banned.difference(o.eos_token_id)

    def process_logits(
        self, logits: Tensor, tokens: list[int], canvas: list[int], slots: list[int], since: int | None = None
    ) -> Tensor:
        """Apply penalties and bans to the logits [len(slots), vocabulary] of open slots, in a copy.

        `canvas` follows the output `tokens`. Its block began at token number `since`, if before it. A guide constrains
        slot 0.
        """
        o = self.options
        suppressed = list(o.suppress_tokens)
        if not o.exact and o.pad_token_id is not None and o.pad_token_id not in o.eos_token_id:
            suppressed.append(o.pad_token_id)
        if not self.depends_on_text:
            return logits.index_fill(1, upload(suppressed, logits.device), -math.inf) if suppressed else logits
        scores = logits.clone()
        for processor in o.early_processors:
            for row, slot in zip(scores, slots, strict=True):
                row.copy_(processor(self._shown(tokens, canvas[:slot], row.device), row[None])[0])
        if o.repetition_penalty != 1:
            since = len(tokens) if since is None else since
            history = last(self.prompt + last(tokens[:since], o.prefix_window), o.prefix_window) + tokens[since:]
            penalise(
                scores, last(history, o.repetition_window) + canvas, o.repetition_penalty, o.repetition_penalty_cap
            )
        _ban(scores, suppressed)
        for row, slot in zip(scores, slots, strict=True):
            self._process_slot(row, tokens, canvas, slot)
        return scores

    def _process_slot(self, scores: Tensor, tokens: list[int], canvas: list[int], slot: int) -> None:
        o = self.options
        if len(tokens) + slot < o.min_new_tokens:
            _ban(scores, list(o.eos_token_id))
        if self.guide and slot == 0 and (forbidden := self.guide.forbidden()) is not None:
            scores.masked_fill_(forbidden.to(scores.device), -math.inf)
        if banned := list(self.repeats(tokens, canvas, slot)):
            before = scores.clone() if self.guide else None
            _ban(scores, banned)
            if before is not None:  # if the structure leaves no other choice, validity wins
                scores.copy_(torch.where(scores.max() == -math.inf, before, scores))
        for processor in o.logits_processor:
            scores.copy_(processor(self._shown(tokens, canvas[:slot], scores.device), scores[None])[0])

    def _shown(self, tokens: list[int], canvas: list[int], device: torch.device) -> Tensor:
        known = [self.options.padding if token == MASK else token for token in canvas]
        return upload([self.shown + tokens + known], device)


def _ban(scores: Tensor, tokens: list[int]) -> None:
    if tokens:
        scores.index_fill_(-1, upload(tokens, scores.device), -math.inf)


def last(tokens: list[int], count: int | None) -> list[int]:
    """The last `count` tokens: none for 0, all for None."""
    return tokens if count is None else tokens[max(0, len(tokens) - count) :]
