"""One request, and the text that it has so far: what may come next, and when it ends."""

import math
import time
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.batch import MASK, upload
from ..model.cache import SequenceCache
from ..structure.base import Guide
from .options import Options
from .processors import Text, apply_biases, apply_penalties, banned_tokens, last, suppress_tokens
from .sampling import Pick, Sampler

SCRATCH_SLOTS = 32
"""The KV slots to expect beyond a sequence's last token, for drafts."""


class Record(NamedTuple):
    """What one token was picked from, each [vocabulary]. A field is None if it was not asked for, or there is none."""

    logits: Tensor | None = None
    scores: Tensor | None = None


@dataclass(eq=False)
class Sequence:
    """A prompt and its answer. A token of the answer is settled once it can no longer change.

    Sequences of different scopes share nothing: neither cached prefixes nor what the drafter has learnt. Within a scope
    other than None, a prefix is reused only in whole messages, or in whole blocks of 64 tokens.
    """

    prompt: list[int]  # ids, and the names of `embeddings`
    options: Options
    sampler: Sampler = field(default_factory=Sampler)
    guide: Guide | None = None
    shown_prompt: list[int] | None = None  # the padded prompt, which the caller's processors expect
    embeddings: Mapping[int, Tensor] = field(default_factory=dict)
    started: float = field(default_factory=time.perf_counter)  # `max_time` counts from here
    cache: SequenceCache | None = None  # before it runs, one to take a prefix from; then, what it has read
    scope: Hashable = None
    message_ends: Collection[int] = ()  # the prompt's lengths at which a message ends, with its terminator

    reused: int = 0  # the tokens of the prompt that did not have to be read
    tokens: list[int] = field(default_factory=list)  # the settled tokens of the answer
    forced_positions: set[int] = field(default_factory=set)  # where in `tokens` the guide left no choice
    forced_tokens: list[int] = field(default_factory=list)  # those that are settled only once their logits are recorded
    logprobs: list[float] = field(default_factory=list)  # of the picked tokens, kept only for best_of
    records: list[Record] = field(default_factory=list)  # one for each token, under `options.records`
    finish: str | None = None  # the reason why it has ended
    error: Exception | None = None

    def __post_init__(self) -> None:
        padding = self.options.padding
        self.ids = [token if token >= 0 else padding for token in self.prompt]  # an embedding counts as padding
        self.shown = self.ids if self.shown_prompt is None else self.shown_prompt
        if self.guide:
            self._extend([], self.guide.start(self.room))

    @property
    def live(self) -> bool:
        """Whether it wants another token. A guide pauses it where rollouts fork."""
        return not self.finish and not (self.guide and self.guide.paused)

    @property
    def room(self) -> int:
        """How many more tokens the answer may have."""
        return self.options.max_new_tokens - len(self.tokens)

    @property
    def steered(self) -> bool:
        """Whether its structure was closed early to fit `max_new_tokens`."""
        return bool(self.guide and self.guide.steered)

    @property
    def overdue(self) -> bool:
        return self.options.max_time is not None and time.perf_counter() > self.started + self.options.max_time

    @property
    def longest_context(self) -> int:
        """The most tokens that the backbone will have to hold for it."""
        options = self.options
        if options.prefix_window is None:
            return len(self.prompt) + options.max_new_tokens
        return len(self.prompt) + min(options.max_new_tokens, options.prefix_window + options.block_size)

    def slots_to_draft(self, context_length: int) -> int:
        """The KV slots that it needs under a budget, to hold a context of this length and make a draft after it."""
        return min(context_length + self.options.budgeted_block_size, self.longest_context) + SCRATCH_SLOTS

    def context(self, count: int | None = None) -> list[int]:
        """What the backbone reads: the prompt, and what `prefix_window` keeps of the first `count` tokens."""
        return self.prompt + last(self.tokens[:count], self.options.prefix_window)

    def fork(self, sampler: Sampler) -> "Sequence":
        """A copy that goes its own way from here."""
        branch = copy(self)
        branch.sampler = sampler
        branch.guide = self.guide.copy() if self.guide else None
        branch.tokens = list(self.tokens)
        branch.forced_positions = set(self.forced_positions)
        branch.forced_tokens = list(self.forced_tokens)
        branch.logprobs = list(self.logprobs)
        branch.records = list(self.records)
        return branch

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """What goes wrong in here ends this sequence alone. The scheduler's caller finds it in `error`."""
        try:
            yield
        except Exception as error:
            self.finish = "error"
            self.error = error

    # Settling tokens

    def take(self, pick: Pick) -> int:
        """The token of a pick that is used. Its log-probability is noted if best_of needs it."""
        if self.options.best_of:
            self.logprobs.append(pick.logprob)
        return pick.token

    def accept(self, token: int) -> list[int]:
        """Settle the model's pick. Returns the tokens that this added: a guide may replace the pick, and force more."""
        length = len(self.tokens)
        if self.guide:
            self._extend(*self.guide.advance(token, self.room))
        else:
            self._append(token)
        return self.tokens[length:]

    def advance(self, logits: Tensor) -> list[int]:
        """Settle what follows from the next token's logits [1, vocabulary]. Returns the tokens that this added."""
        length = len(self.tokens)
        scores = None
        if self.forced_tokens:
            self._settle_forced_token()
        else:
            scores = self.process_logits(logits, self.tokens, [MASK], [0])
            pick = self.sampler.pick(logits, scores, length, bool(self.options.best_of))
            self.accept(self.take(pick))
        if self.options.records and len(self.tokens) > length:
            self._record(logits, scores)
        return self.tokens[length:]

    def _record(self, logits: Tensor, scores: Tensor | None) -> None:
        kept_logits = logits[0].clone() if self.options.output_logits else None
        kept_scores = None
        if self.options.output_scores and scores is not None:
            kept_scores = self.sampler.reported_scores(scores)[0].clone()
        self.records.append(Record(kept_logits, kept_scores))

    def _extend(self, picked: list[int], forced: list[int]) -> None:
        self.forced_tokens = list(forced)
        for token in picked:
            self._append(token)
        while self.forced_tokens and not (self.finish or self.options.records):
            self._settle_forced_token()

    def _settle_forced_token(self) -> None:
        self.forced_positions.add(len(self.tokens))
        self._append(self.forced_tokens.pop(0))

    def _append(self, token: int) -> None:
        self.tokens.append(token)
        # Under a guide, only its own last token ends the text, since fixed text may hold an EOS id.
        if self.guide and self.guide.done and not self.forced_tokens:
            self.finish = "stop" if self.guide.is_valid() else "invalid"
        elif not self.guide and token in self.options.eos_token_id:
            self.finish = "stop"
        elif self.options.stop_strings and self._completes_stop_string():
            self.cut(len(self.tokens))
        elif not self.room:
            self.finish = "length"

    def _completes_stop_string(self) -> bool:
        """As in transformers, the string may begin in the prompt, and must end in the last token."""
        strings = self.options.stop_strings
        reach = max(len(string.encode()) for string in strings) + 1  # a token has at least one byte
        recent = (self.ids[-reach:] + self.tokens[-reach:])[-reach:]
        before = self.options.tokenizer.decode(recent[:-1], clean_up_tokenization_spaces=False)
        after = self.options.tokenizer.decode(recent, clean_up_tokenization_spaces=False)
        return any(after.rfind(string) > before.rfind(string) for string in strings)

    def cut(self, length: int) -> None:
        """End after `length` tokens, at the caller's wish. Unfinished structure must not pass as complete."""
        if self.finish not in ("stop", "invalid") or length < len(self.tokens):
            self.finish = "length" if self.guide else "stop"
        del self.tokens[length:]
        del self.records[length:]

    # Picking tokens

    @property
    def needs_host(self) -> bool:
        """Whether each token must be known before the next is picked, because a guide or a caller's code has state."""
        return bool(self.guide or self.options.logits_processor or self.options.early_processors)

    @property
    def depends_on_text(self) -> bool:
        """Whether `process_logits` differs from one position to the next."""
        options = self.options
        return options.sampling.depends_on_text or self.needs_host or len(self.tokens) < options.min_new_tokens

    @property
    def takes_the_best(self) -> bool:
        """Whether an exact method needs nothing of the logits but where the largest is."""
        options = self.options
        if self.sampler.temperature or options.best_of or options.records:
            return False
        return options.sampling.keeps_the_best and not self.depends_on_text

    def picks(self, logits: Tensor, scores: Tensor, draws: list[int]) -> Tensor:
        """`Sampler.picks`, with the columns that this sequence's options need."""
        measure = None if self.options.exact else self.options.confidence
        return self.sampler.picks(logits, scores, draws, bool(self.options.best_of), measure)

    def banned_repeats(self, answer: list[int], canvas: list[int], position: int) -> set[int]:
        """What the repetition limits ban from an open position of a canvas that follows `answer`. An EOS is exempt."""
        sampling = self.options.sampling
        if not sampling.bans:
            return set()
        return banned_tokens(sampling, self._text(answer, canvas), position).difference(self.options.eos_token_id)

    def _text(self, answer: list[int], canvas: list[int], block_start: int | None = None) -> Text:
        start = len(answer) if block_start is None else block_start
        return Text(self.prompt, self.ids, answer, canvas, self.forced_positions, start, self.options.prefix_window)

    def process_logits(
        self, logits: Tensor, answer: list[int], canvas: list[int], positions: list[int], block_start: int | None = None
    ) -> Tensor:
        """The scores that tokens are picked by: the logits after penalties and bans. The logits stay as they are.

        The logits [len(positions), vocabulary] are for open `positions` of a `canvas` that follows `answer`. A guide
        constrains position 0. If the canvas's block began before the answer's end, `block_start` says where.
        """
        options = self.options
        sampling = options.sampling
        bans_padding = not options.exact and options.pad_token_id not in (None, *options.eos_token_id)
        depends_on_text = self.depends_on_text
        if not (depends_on_text or sampling.biases or bans_padding):
            return logits
        scores = logits.clone()
        for processor in options.early_processors:
            for row, position in zip(scores, positions, strict=True):
                row.copy_(processor(self._shown_ids(answer, canvas[:position], row.device), row[None])[0])
        if sampling.penalties:
            apply_penalties(scores, sampling, self._text(answer, canvas, block_start))
        apply_biases(scores, sampling)
        if bans_padding:
            suppress_tokens(scores, [options.padding])
        if depends_on_text:
            for row, position in zip(scores, positions, strict=True):
                self._process_position(row, answer, canvas, position)
        return scores

    def _process_position(self, scores: Tensor, answer: list[int], canvas: list[int], position: int) -> None:
        options = self.options
        if len(answer) + position < options.min_new_tokens:
            suppress_tokens(scores, options.eos_token_id)
        forbidden = self.guide.forbidden() if self.guide and position == 0 else None
        if forbidden is not None:
            scores.masked_fill_(forbidden.to(scores.device), -math.inf)
        repeats = self.banned_repeats(answer, canvas, position)
        if repeats and self.guide:
            # If the structure leaves no other choice, validity wins over the repetition limits.
            with_repeats = scores.clone()
            suppress_tokens(scores, repeats)
            scores.copy_(torch.where(scores.max() == -math.inf, with_repeats, scores))
        else:
            suppress_tokens(scores, repeats)
        for processor in options.logits_processor:
            scores.copy_(processor(self._shown_ids(answer, canvas[:position], scores.device), scores[None])[0])

    def _shown_ids(self, answer: list[int], canvas: list[int], device: torch.device) -> Tensor:
        """The `input_ids` that a logits processor gets. Open positions appear as padding."""
        filled = [self.options.padding if token == MASK else token for token in canvas]
        return upload([self.shown + answer + filled], device)
